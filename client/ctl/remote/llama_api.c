#include "client/ctl/remote/llama_api.h"

#include <errno.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>

#include "base/error.h"

int llama_api_init(LlamaApi *api, const Command *command) {
    Given key = command_api_key(command);
    char authorization[sizeof(key.text) + 32];

    /* As a form, which is libcurl's default, a body could have only 8 KiB. */
    *api = (LlamaApi){curl_multi_init(), curl_slist_append(NULL, "Content-Type: application/json"),
                      command_setting(command, "--ssl-key-file", "LLAMA_ARG_SSL_KEY_FILE").is_given,
                      command_setting(command, "--api-prefix", "LLAMA_ARG_API_PREFIX")};
    snprintf(authorization, sizeof(authorization), "Authorization: Bearer %s", key.text);
    if (!api->multi || !api->headers || (*key.text && !curl_slist_append(api->headers, authorization)))
        return fail_no_memory();
    return 0;
}

void llama_api_set_address(LlamaApi *api, const struct sockaddr_storage *address) {
    const struct sockaddr_un *local = (const struct sockaddr_un *)address;
    char host[64] = "localhost", port[8] = "80";
    bool is_v6 = address->ss_family == AF_INET6;

    if (address->ss_family == AF_UNIX)
        snprintf(api->socket, sizeof(api->socket), "%.*s", (int)sizeof(local->sun_path), local->sun_path);
    else
        getnameinfo((const struct sockaddr *)address, sizeof(*address), host, sizeof(host), port,
                    sizeof(port), NI_NUMERICHOST | NI_NUMERICSERV);
    if (flag_is_one_of(host, "0.0.0.0 ::"))
        snprintf(host, sizeof(host), is_v6 ? "::1" : "127.0.0.1");
    snprintf(api->base, sizeof(api->base), is_v6 ? "%s://[%s]:%s" : "%s://%s:%s",
             api->has_tls ? "https" : "http", host, port);
}

void llama_api_deinit(LlamaApi *api) {
    curl_multi_cleanup(api->multi);
    curl_slist_free_all(api->headers);
}

CURL *llama_api_request(const LlamaApi *api, const char *path, const char *body) {
    CURL *curl = curl_easy_init();
    char url[2 * PATH_MAX];

    if (!curl)
        return NULL;
    snprintf(url, sizeof(url), "%s%s%s", api->base, api->prefix.text, path);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_UNIX_SOCKET_PATH, *api->socket ? api->socket : NULL);
    curl_easy_setopt(curl, CURLOPT_PROXY, "");
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, api->headers);
    /* An open connection would hold one of the server's threads, and delay its end. */
    curl_easy_setopt(curl, CURLOPT_FORBID_REUSE, 1L);
    /* The address is that of the server's own socket, whatever name its certificate has. */
    curl_easy_setopt(curl, CURLOPT_SSL_VERIFYPEER, 0L);
    curl_easy_setopt(curl, CURLOPT_SSL_VERIFYHOST, 0L);
    if (body) {
        /* Without the size, libcurl refuses to copy more than 8 MB. */
        curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE, (long)strlen(body));
        curl_easy_setopt(curl, CURLOPT_COPYPOSTFIELDS, body);
    }
    return curl;
}

void llama_call_begin(LlamaApi *api, LlamaCall *call, const char *path, const char *file) {
    char body[NAME_MAX + 32];

    snprintf(body, sizeof(body), "{\"filename\": \"%s\"}", file ? file : "");
    *call = (LlamaCall){llama_api_request(api, path, file ? body : NULL)};
    call->stream = open_memstream(&call->text, &call->size);
    if (!call->curl || !call->stream)
        return;
    curl_easy_setopt(call->curl, CURLOPT_WRITEDATA, call->stream);
    curl_multi_add_handle(api->multi, call->curl);
}

bool llama_api_is_busy(LlamaApi *api) {
    int n_running = 0;

    return curl_multi_perform(api->multi, &n_running) == CURLM_OK && n_running;
}

int llama_call_end(LlamaApi *api, LlamaCall *call, json_object **ret) {
    long status = 0;
    int r = 0;

    curl_easy_getinfo(call->curl, CURLINFO_RESPONSE_CODE, &status);
    curl_multi_remove_handle(api->multi, call->curl);
    curl_easy_cleanup(call->curl);
    if (call->stream)
        fclose(call->stream);
    *ret = call->text ? json_tokener_parse(call->text) : NULL;
    free(call->text);

    const char *message =
        json_object_get_string(json_object_object_get(json_object_object_get(*ret, "error"), "message"));
    if (!status || status == LLAMA_HTTP_LOADING || (status == LLAMA_HTTP_OK && !*ret))
        r = fail(EAGAIN, "llama-server did not answer");
    else if (status != LLAMA_HTTP_OK)
        r = fail(EIO, "llama-server answered with HTTP %ld: %.200s", status, message ? message : "no reason");
    return r;
}
