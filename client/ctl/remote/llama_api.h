/* Calls to a llama-server's HTTP interface, several at once, which never block. */
#pragma once

#include <curl/curl.h>
#include <json-c/json.h>
#include <stdio.h>
#include <sys/socket.h>

#include "client/flags/command.h"

typedef struct {
    CURLM *multi;
    struct curl_slist *headers;
    bool has_tls;
    Given prefix;
    char base[96];
    char socket[128]; /* empty for TCP */
} SlotApi;

typedef struct {
    CURL *curl;
    FILE *stream;
    char *text;
    size_t size;
} SlotCall;

int slot_api_init(SlotApi *api, const Command *command);
void slot_api_set_address(SlotApi *api, const struct sockaddr_storage *address);
void slot_api_deinit(SlotApi *api);

/* Without a `file` this is a GET. The call must stay where it is until slot_call_end(). */
void slot_call_begin(SlotApi *api, SlotCall *call, const char *path, const char *file);
/* Makes progress, and returns whether any call is still under way. */
bool slot_api_is_busy(SlotApi *api);
/* Gives the answer, which the caller frees. It cancels a call that is under way, and fails with -EAGAIN. */
int slot_call_end(SlotApi *api, SlotCall *call, json_object **ret);

/* The headers of a request to llama-server, for curl_slist_free_all(). The key may be empty. */
struct curl_slist *http_server_headers(const char *api_key);
