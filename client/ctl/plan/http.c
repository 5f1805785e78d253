#include "client/ctl/plan/http.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/array.h"
#include "base/config.h"
#include "base/error.h"
#include "base/file.h"
#include "base/text.h"

#define DEFAULT_ENDPOINT "https://huggingface.co"
/* These bound how long a server that is silent, redirects in a circle or keeps failing holds the user up. */
#define TIMEOUT_SECONDS 20L
#define MOST_REDIRECTS 10L
#define MOST_RETRIES 5
#define FIRST_PAUSE_MS 125 /* It doubles, so the retries take four seconds in all. */
/* A longer wait is left to the user, who is told how long it is. */
#define LONGEST_WAIT_SECONDS 30
/* It only keeps an endless answer from filling the memory. */
#define LARGEST_PAGE (16 * MIB)
/* A header's length is known only at its end, so each range doubles what has been fetched. The first bound
 * saves requests, and the second keeps what is fetched past the end small beside a header of some megabytes.
 */
#define SMALLEST_RANGE (128 * KIB)
#define LARGEST_RANGE (2 * MIB)

enum {
    OK = 200,
    PARTIAL_CONTENT = 206,
    UNAUTHORISED = 401,
    FORBIDDEN = 403,
    NOT_FOUND = 404,
    REQUEST_TIMEOUT = 408,
    RANGE_PAST_END = 416,
    TOO_MANY_REQUESTS = 429,
    SERVER_ERROR = 500,
    BAD_GATEWAY = 502,
    GATEWAY_TIMEOUT = 504
};

/* One request, whose body is added to `into` until that has `most` bytes. */
typedef struct {
    HttpFile *into;
    size_t most;
    size_t at; /* the offset in the file of the body's next byte */
    bool has_begun, is_cut_short;
} HttpTransfer;

void http_close(Http *http) {
    curl_easy_cleanup(http->curl);
    curl_slist_free_all(http->headers);
    free(http->token);
}

bool http_is_url(const char *text) {
    return text_starts_with(text, "http://") || text_starts_with(text, "https://");
}

static const char *variable(const char *name) {
    const char *value = getenv(name);

    return value && *value ? value : NULL;
}

Endpoint http_hub_endpoint(void) {
    /* llama.cpp prefers the first of these. */
    const char *given = variable("MODEL_ENDPOINT") ? variable("MODEL_ENDPOINT") : variable("HF_ENDPOINT");
    Endpoint endpoint;

    given = given ? given : DEFAULT_ENDPOINT;
    snprintf(endpoint.text, sizeof(endpoint.text), "%.1000s%s", given, text_ends_with(given, "/") ? "" : "/");
    return endpoint;
}

/* It looks where huggingface_hub does, and so finds what `hf auth login` has saved. */
static char *read_token(void) {
    char path[PATH_MAX] = "", *text = NULL;
    bool is_disabled = false;
    size_t size;

    config_parse_boolean(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN") ? variable("HF_HUB_DISABLE_IMPLICIT_TOKEN")
                                                                   : "0",
                         &is_disabled);
    if (variable("HF_TOKEN_PATH"))
        snprintf(path, sizeof(path), "%s", variable("HF_TOKEN_PATH"));
    else if (variable("HF_HOME"))
        snprintf(path, sizeof(path), "%s/token", variable("HF_HOME"));
    else
        path_of_user("XDG_CACHE_HOME", ".cache", "huggingface/token", path);

    int fd = variable("HF_TOKEN") || is_disabled ? -1 : file_open_regular(path, &size);
    if (fd >= 0) {
        fd_read_text(fd, path, 4 * KIB, NULL, &text);
        close(fd);
    }

    const char *token = variable("HF_TOKEN") ? variable("HF_TOKEN") : text ? text : "";
    token += strspn(token, " \t\r\n");

    char *word = *token ? strndup(token, strcspn(token, " \t\r\n")) : NULL;
    free(text);
    return word;
}

static long status_of(CURL *curl) {
    long status = 0;

    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static size_t take_header(char *line, size_t one, size_t size, void *context) {
    Http *http = context;
    char *text = strndup(line, size);

    /* Each response of a chain of redirections begins with this. */
    if (text && text_starts_with(text, "HTTP/")) {
        curl_slist_free_all(http->headers);
        http->headers = NULL;
    }
    if (text)
        text[strcspn(text, "\r\n")] = '\0';

    struct curl_slist *longer = text ? curl_slist_append(http->headers, text) : NULL;
    http->headers = longer ? longer : http->headers;
    free(text);
    return longer ? size : 0;
}

/* Returns "" if the last response has no such header. libcurl can look them up only since 7.83. */
static const char *header_of(const Http *http, const char *name) {
    size_t n = strlen(name);

    for (const struct curl_slist *header = http->headers; header; header = header->next)
        if (strncasecmp(header->data, name, n) == 0 && header->data[n] == ':')
            return header->data + n + 1 + strspn(header->data + n + 1, " \t");
    return "";
}

/* A server that ignores the range starts at 0 and would send the whole file. Taking fewer bytes than are
 * offered makes libcurl hang up. */
static size_t take_body(char *data, size_t one, size_t size, void *context) {
    HttpTransfer *transfer = context;
    HttpFile *file = transfer->into;
    long status = status_of(file->http->curl);

    if (!transfer->has_begun && status == PARTIAL_CONTENT) {
        const char *range = header_of(file->http, "Content-Range");

        transfer->at = strtoull(range + strcspn(range, "0123456789"), NULL, 10);
    }
    transfer->has_begun = true;
    if ((status != OK && status != PARTIAL_CONTENT) || transfer->at > file->size)
        return 0;

    size_t known = MIN(file->size - transfer->at, size),
           taken = MIN(size - known, transfer->most - file->size);
    if (!RESERVE(file->bytes, file->capacity, file->size + taken + 1))
        return 0;
    memcpy(file->bytes + file->size, data + known, taken);
    file->size += taken;
    file->bytes[file->size] = '\0';
    transfer->at += known + taken;
    transfer->is_cut_short = known + taken < size;
    return known + taken;
}

/* Returns 0 if the server has not said. */
static long seconds_to_wait(const Http *http) {
    const char *reset = strstr(header_of(http, "RateLimit"), "t=");
    curl_off_t seconds = 0;

    curl_easy_getinfo(http->curl, CURLINFO_RETRY_AFTER, &seconds);
    /* The Hub reports its limit with every answer. */
    return reset && status_of(http->curl) == TOO_MANY_REQUESTS ? strtol(reset + strlen("t="), NULL, 10)
                                                               : (long)seconds;
}

static bool is_passing(long status) {
    return status == REQUEST_TIMEOUT || status == TOO_MANY_REQUESTS || status == SERVER_ERROR ||
           (status >= BAD_GATEWAY && status <= GATEWAY_TIMEOUT);
}

static int explain_delay(const Http *http, long status) {
    const char *cause = status == TOO_MANY_REQUESTS ? "too many requests" : "the server is in trouble";

    if (seconds_to_wait(http) > 0)
        return fail(EAGAIN, "%s (HTTP %ld); try again in %ld s", cause, status, seconds_to_wait(http));
    return fail(EAGAIN, "%s (HTTP %ld); try again later", cause, status);
}

static int explain_status(const Http *http, long status, bool is_hub) {
    bool has_token = http->token;

    if (strcmp(header_of(http, "X-Error-Code"), "GatedRepo") == 0)
        return fail(EACCES, "the repository is gated (HTTP %ld); accept its terms on its page, and %s",
                    status,
                    has_token ? "check that HF_TOKEN, or else `hf auth login`, is for that account"
                              : "set HF_TOKEN, or run `hf auth login`");
    /* The Hub does not tell strangers whether a private repository exists. */
    if (status == UNAUTHORISED && is_hub)
        return fail(EACCES, "not authorised (HTTP 401): the repository is private or does not exist; %s",
                    has_token ? "check its name, and HF_TOKEN or `hf auth login`"
                              : "check its name, set HF_TOKEN, or run `hf auth login`");
    if (status == UNAUTHORISED || status == FORBIDDEN)
        return fail(EACCES, "not authorised (HTTP %ld)", status);
    if (status == NOT_FOUND)
        return fail(ENOENT, "not found (HTTP 404)");
    return is_passing(status) ? explain_delay(http, status)
                              : fail(EIO, "the server answered with HTTP %ld", status);
}

/* The tarball's libcurl knows only Debian's place for them. These are Red Hat's and SUSE's. */
static const char *certificates(void) {
    static const char *const places[] = {"/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"};
    const char *file = variable("SSL_CERT_FILE");

    for (size_t i = 0; !file && i < N_ELEMENTS(places); i++)
        file = access(places[i], R_OK) == 0 ? places[i] : NULL;
    return file;
}

static int open_connection(Http *http) {
    CURL *curl = http->curl = curl_easy_init();

    if (!curl)
        return fail(ENOMEM, "cannot start libcurl");
    http->token = read_token();
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "expertctl/" EXPERTD_VERSION);
#if CURL_AT_LEAST_VERSION(7, 85, 0)
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
#else
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS, (long)(CURLPROTO_HTTP | CURLPROTO_HTTPS));
#endif
    if (certificates())
        curl_easy_setopt(curl, CURLOPT_CAINFO, certificates());
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, take_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, http);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, MOST_REDIRECTS);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, TIMEOUT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, TIMEOUT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_body);
    return 0;
}

/* `range` may be NULL. libcurl does not pass the token on when it is redirected to another host. */
static int perform_once(HttpTransfer *transfer, const char *url, const char *range) {
    HttpFile *file = transfer->into;
    int r = file->http->curl ? 0 : open_connection(file->http);
    CURL *curl = file->http->curl;
    bool is_hub = text_starts_with(url, http_hub_endpoint().text);
    const char *token = is_hub ? file->http->token : NULL;
    char cause[CURL_ERROR_SIZE] = "";

    if (r < 0)
        return r;
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_RANGE, range);
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, token ? CURLAUTH_BEARER : CURLAUTH_BASIC);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, token);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, transfer);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, cause);

    CURLcode code = curl_easy_perform(curl);
    long status = status_of(curl);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, NULL);
    if (status == RANGE_PAST_END && range)
        return 0;
    if (status > PARTIAL_CONTENT && (code == CURLE_OK || code == CURLE_WRITE_ERROR))
        return explain_status(file->http, status, is_hub);
    if (code == CURLE_OK || transfer->is_cut_short)
        return 0;
    if (code == CURLE_WRITE_ERROR)
        return fail(EPROTO, "the server sent another range than was asked for");
    /* A connection that breaks off may well work the next time. */
    if (code == CURLE_PARTIAL_FILE || code == CURLE_RECV_ERROR || code == CURLE_SEND_ERROR ||
        code == CURLE_GOT_NOTHING)
        return fail(EAGAIN, "%s", *cause ? cause : curl_easy_strerror(code));
    return fail(ENETUNREACH, "%s%s",
                status ? "" : "the server cannot be reached: ", *cause ? cause : curl_easy_strerror(code));
}

/* libcurl leaves retries to its callers. A busy server or a broken connection gets another try, after the
 * wait that the server asks for, if any. What has arrived is kept, and skipped when it comes again. */
static int perform(HttpTransfer *transfer, const char *url, const char *range) {
    for (int n_retries = 0;; n_retries++) {
        *transfer = (HttpTransfer){transfer->into, transfer->most};

        int r = perform_once(transfer, url, range);
        long asked = r == -EAGAIN ? seconds_to_wait(transfer->into->http) : 0;
        if (r != -EAGAIN || n_retries == MOST_RETRIES || asked > LONGEST_WAIT_SECONDS)
            return r;
        poll(NULL, 0, asked > 0 ? (int)asked * 1000 : FIRST_PAUSE_MS << n_retries);
    }
}

/* The header is like: <URL>; rel="next", <URL>; rel="last" */
static char *next_page(const Http *http) {
    const char *links = header_of(http, "Link"), *relation = strstr(links, "rel=\"next\"");
    const char *start = relation ? memrchr(links, '<', (size_t)(relation - links)) : NULL;

    return start ? strndup(start + 1, strcspn(start + 1, ">")) : NULL;
}

int http_get_page(Http *http, const char *url, char **ret_body, char **ret_next) {
    HttpFile page = {http, (char *)url};
    HttpTransfer transfer = {&page, LARGEST_PAGE};
    int r = perform(&transfer, url, NULL);

    if (r == 0 && (transfer.is_cut_short || !page.size))
        r = fail(EPROTO, "the server's answer is empty or too long");
    *ret_body = page.bytes;
    *ret_next = r == 0 ? next_page(http) : NULL;
    return r;
}

static int fetch_more(HttpFile *file, size_t wanted) {
    size_t before = file->size;
    bool ignores_ranges = before && status_of(file->http->curl) == OK;
    /* A server that ignores ranges sends everything again each time, so it is asked seldom. */
    HttpTransfer transfer = {
        file,
        MAX(wanted, ignores_ranges ? 2 * before : before + MIN(MAX(before, SMALLEST_RANGE), LARGEST_RANGE))};
    char range[48], *reached = NULL;

    snprintf(range, sizeof(range), "%zu-%zu", before, transfer.most - 1);

    /* The Hub counts each request that it redirects against the user's limit, so the place that it named is
     * tried first. That may have expired, or be signed for one range alone. */
    int r = file->redirect ? perform_once(&transfer, file->redirect, range) : -ENOENT;
    if (r < 0) {
        file->has_signed_ranges |= file->redirect && r == -EACCES;
        free(file->redirect);
        file->redirect = NULL;
        r = perform(&transfer, file->url, range);
    }
    file->has_ended = file->size == before;
    if (r == 0 && !file->redirect && !file->has_signed_ranges &&
        curl_easy_getinfo(file->http->curl, CURLINFO_EFFECTIVE_URL, &reached) == CURLE_OK &&
        strcmp(reached, file->url) != 0)
        file->redirect = strdup(reached);
    return r;
}

ssize_t http_file_read(void *source, void *to, size_t size, uint64_t offset) {
    HttpFile *file = source;

    while (file->size < offset + size && !file->has_ended) {
        int r = fetch_more(file, offset + size);

        if (r < 0)
            return r;
    }
    size = MIN(size, file->size - MIN(file->size, offset));
    if (size)
        memcpy(to, file->bytes + offset, size);
    return (ssize_t)size;
}

void http_file_close(HttpFile *file) {
    free(file->url);
    free(file->redirect);
    free(file->bytes);
}
