/* A llama-server of this process's own, on a socket that nobody else can reach. It ends when this process
 * does. */
#pragma once

#include <sys/types.h>

#include "client/ctl/remote/llama_api.h"

typedef struct {
    const char *program;
    pid_t pid; /* 0 once it has ended */
    int log, socket;
    LlamaApi api;
} LlamaServer;

/* Returns once the model is loaded. llama_server_stop() is needed after a failure too. */
int llama_server_start(LlamaServer *server, char **command);
void llama_server_stop(LlamaServer *server);

/* Without a `body` this is a GET. It frees the body, and the caller frees the answer. A streamed answer
 * becomes an array of its events, and `on_event` is told how many have come. */
int llama_server_ask(LlamaServer *server, const char *path, json_object *body,
                     void (*on_event)(size_t, void *), void *context, json_object **ret);
