/* Requests to a web server, and the Hugging Face Hub's ways of refusing them.
 *
 * Each call blocks, and tries again after a failure that may pass. The user's token goes only to the Hub.
 * libcurl follows the usual proxy variables by itself. */
#pragma once

#include <curl/curl.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* One connection that is used again and again. Zero it before the first request. */
typedef struct {
    CURL *curl;
    char *token;                /* NULL if the user has none. */
    struct curl_slist *headers; /* of the last response */
} Http;

void http_close(Http *http);

bool http_is_url(const char *text);

typedef struct {
    char text[1024];
} Endpoint;

/* The Hub's address, which ends with a slash. Only it gets the token. */
Endpoint http_hub_endpoint(void);

/* Gives the whole body, followed by a zero, and the URL of the next page or NULL. The caller frees both. */
int http_get_page(Http *http, const char *url, char **ret_body, char **ret_next);

/* The start of a remote file, as far as it has been fetched. */
typedef struct {
    Http *http;
    char *url;              /* The caller allocates it. */
    char *redirect;         /* Where the server last sent the request, or NULL. */
    bool has_signed_ranges; /* Such a place serves only the request that was sent there. */
    char *bytes;
    size_t size, capacity;
    bool has_ended;
} HttpFile;

/* This is a GgufSource, whose `source` is an HttpFile. It fetches little more than it is asked for. */
ssize_t http_file_read(void *source, void *to, size_t size, uint64_t offset);
void http_file_close(HttpFile *file);
