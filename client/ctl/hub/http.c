#include "client/ctl/hub/http.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/error.h"
#include "base/text.h"

#define DEFAULT_ENDPOINT "https://huggingface.co"
#define TIMEOUT_SECONDS 20L
#define MOST_REDIRECTS 10L
#define LARGEST_PAGE (64 * MIB)
/* Each range doubles what has been fetched, within these bounds. */
#define SMALLEST_RANGE (128 * KIB)
#define LARGEST_RANGE (2 * MIB)

enum {
    OK = 200,
    PARTIAL_CONTENT = 206,
    UNAUTHORISED = 401,
    FORBIDDEN = 403,
    NOT_FOUND = 404,
    RANGE_PAST_END = 416,
    TOO_MANY_REQUESTS = 429
};

/* One request, whose body is added to `into` until that has `most` bytes. */
typedef struct {
    HttpFile *into;
    size_t most;
    size_t at; /* the offset in the file of the body's next byte */
    bool has_begun, is_cut_short;
} Transfer;

void http_close(Http *http) {
    curl_easy_cleanup(http->curl);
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

static long status_of(CURL *curl) {
    long status = 0;

    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

/* Returns "" if the last response has no such header. */
static const char *header_of(CURL *curl, const char *name) {
    struct curl_header *header = NULL;

    return curl_easy_header(curl, name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK ? header->value : "";
}

/* A server that ignores the range starts at 0 and would send the whole file. Taking fewer bytes than are
 * offered makes libcurl hang up. */
static size_t take_body(char *data, size_t one, size_t size, void *context) {
    Transfer *transfer = context;
    HttpFile *file = transfer->into;
    long status = status_of(file->http->curl);

    if (!transfer->has_begun && status == PARTIAL_CONTENT) {
        const char *range = header_of(file->http->curl, "Content-Range");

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

static int explain_limit(CURL *curl) {
    const char *reset = strstr(header_of(curl, "RateLimit"), "t=");
    curl_off_t seconds = 0;

    curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &seconds);
    seconds = reset ? strtol(reset + strlen("t="), NULL, 10) : seconds;
    if (seconds > 0)
        return fail(EAGAIN, "too many requests (HTTP 429); try again in %ld s", (long)seconds);
    return fail(EAGAIN, "too many requests (HTTP 429); try again later");
}

static int explain_status(CURL *curl, long status, bool is_hub) {
    bool has_token = variable("HF_TOKEN");

    if (strcmp(header_of(curl, "X-Error-Code"), "GatedRepo") == 0)
        return fail(EACCES, "the repository is gated (HTTP %ld); accept its terms on its page, and %s",
                    status, has_token ? "check that HF_TOKEN is that account's" : "set HF_TOKEN");
    /* The Hub does not tell strangers whether a private repository exists. */
    if (status == UNAUTHORISED && is_hub)
        return fail(EACCES, "not authorised (HTTP 401): the repository is private or does not exist; %s",
                    has_token ? "check its name and HF_TOKEN" : "check its name, or set HF_TOKEN");
    if (status == UNAUTHORISED || status == FORBIDDEN)
        return fail(EACCES, "not authorised (HTTP %ld)", status);
    if (status == NOT_FOUND)
        return fail(ENOENT, "not found (HTTP 404)");
    return status == TOO_MANY_REQUESTS ? explain_limit(curl)
                                       : fail(EIO, "the server answered with HTTP %ld", status);
}

static int open_connection(Http *http) {
    CURL *curl = http->curl = curl_easy_init();

    if (!curl)
        return fail(ENOMEM, "cannot start libcurl");
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "expertctl/" EXPERTD_VERSION);
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, MOST_REDIRECTS);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, TIMEOUT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, TIMEOUT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_body);
    return 0;
}

/* `range` may be NULL. libcurl does not pass the token on when it is redirected to another host. */
static int perform(Transfer *transfer, const char *range) {
    HttpFile *file = transfer->into;
    int r = file->http->curl ? 0 : open_connection(file->http);
    CURL *curl = file->http->curl;
    bool is_hub = text_starts_with(file->url, http_hub_endpoint().text);
    const char *token = is_hub ? variable("HF_TOKEN") : NULL;
    char cause[CURL_ERROR_SIZE] = "";

    if (r < 0)
        return r;
    curl_easy_setopt(curl, CURLOPT_URL, file->url);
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
        return explain_status(curl, status, is_hub);
    if (code == CURLE_OK || transfer->is_cut_short)
        return 0;
    if (code == CURLE_WRITE_ERROR)
        return fail(EPROTO, "the server sent another range than was asked for");
    return fail(ENETUNREACH, "%s%s",
                status ? "" : "the server cannot be reached: ", *cause ? cause : curl_easy_strerror(code));
}

/* The header is like: <URL>; rel="next", <URL>; rel="last" */
static char *next_page(CURL *curl) {
    const char *links = header_of(curl, "Link"), *relation = strstr(links, "rel=\"next\"");
    const char *start = relation ? memrchr(links, '<', (size_t)(relation - links)) : NULL;

    return start ? strndup(start + 1, strcspn(start + 1, ">")) : NULL;
}

int http_get_page(Http *http, const char *url, char **ret_body, char **ret_next) {
    HttpFile page = {http, (char *)url};
    Transfer transfer = {&page, LARGEST_PAGE};
    int r = perform(&transfer, NULL);

    if (r == 0 && (transfer.is_cut_short || !page.size))
        r = fail(EPROTO, "the server's answer is empty or too long");
    *ret_body = page.bytes;
    *ret_next = r == 0 ? next_page(http->curl) : NULL;
    return r;
}

static int fetch_more(HttpFile *file, size_t wanted) {
    size_t before = file->size;
    bool ignores_ranges = before && status_of(file->http->curl) == OK;
    /* A server that ignores ranges sends everything again each time, so it is asked seldom. */
    Transfer transfer = {
        file,
        MAX(wanted, ignores_ranges ? 2 * before : before + MIN(MAX(before, SMALLEST_RANGE), LARGEST_RANGE))};
    char range[48], *reached = NULL;

    snprintf(range, sizeof(range), "%zu-%zu", before, transfer.most - 1);

    int r = perform(&transfer, range);
    file->has_ended = file->size == before;
    /* The Hub counts each request that it redirects against the user's limit. */
    if (r == 0 && curl_easy_getinfo(file->http->curl, CURLINFO_EFFECTIVE_URL, &reached) == CURLE_OK &&
        (reached = strdup(reached))) {
        free(file->url);
        file->url = reached;
    }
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
    free(file->bytes);
}
