/* The linked ggml's CPU backend, as the kernels' tests and benchmark use it. */
#pragma once

#include <ggml-backend.h>

#include "client/kernels/reference.h"

typedef struct {
    ggml_backend_t backend;
    int type; /* of the weights */
} LiveGgml;

/* `library` is the path of a backend. If it is NULL, the backend must be linked in. */
LiveGgml live_ggml_open(const char *library, int n_threads);
Reference live_ggml_reference(LiveGgml *live);

/* Each token goes to `n_used` of the experts. `product` has a row for each token. */
void live_ggml_multiply(const LiveGgml *live, const Product *product, int n_experts, int n_used,
                        const int32_t *ids);
void live_ggml_on_every_thread(const LiveGgml *live, ggml_custom_op_t function, void *userdata);
