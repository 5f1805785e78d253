/* The HTTP interface of a llama-server on this machine, for the saver and for `bench`.
 *
 * The server's own flags and variables give the key, the prefix and TLS. No request goes through a proxy. */
#pragma once

#include <curl/curl.h>
#include <json-c/json.h>
#include <stdio.h>
#include <sys/socket.h>

#include "client/flags/command.h"

enum { LLAMA_HTTP_OK = 200, LLAMA_HTTP_LOADING = 503 };

typedef struct {
    CURLM *multi;
    struct curl_slist *headers;
    bool has_tls;
    Given prefix;
    char base[96];
    char socket[128]; /* empty for TCP */
} LlamaApi;

typedef struct {
    CURL *curl;
    FILE *stream;
    char *text;
    size_t size;
} LlamaCall;

int llama_api_init(LlamaApi *api, const Command *command);
void llama_api_set_address(LlamaApi *api, const struct sockaddr_storage *address);
void llama_api_deinit(LlamaApi *api);

/* For a caller that performs the request itself. Without a `body` it is a GET. NULL when out of memory. */
CURL *llama_api_request(const LlamaApi *api, const char *path, const char *body);

/* These calls never block, and several may be under way. Without a `file` this is a GET. The call must stay
 * where it is until llama_call_end(). */
void llama_call_begin(LlamaApi *api, LlamaCall *call, const char *path, const char *file);
/* Makes progress, and returns whether any call is still under way. */
bool llama_api_is_busy(LlamaApi *api);
/* Gives the answer, which the caller frees. It cancels a call that is under way, and fails with -EAGAIN. */
int llama_call_end(LlamaApi *api, LlamaCall *call, json_object **ret);
