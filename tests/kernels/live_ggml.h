/* The linked ggml's CPU backend, as the kernels' tests and benchmark use it. */
#pragma once

#include <ggml-backend.h>

#include "client/kernels/attention/trial.h"
#include "client/kernels/trial.h"

typedef struct {
    ggml_backend_t backend;
    int type; /* of the weights */
    ggml_backend_set_n_threads_t set_threads;
    void (*quantise_query)(const float *from, void *to, int64_t n);
    bool takes_cells; /* Its attention has an index of cells. */
} LiveGgml;

/* `library` is the path of a backend. If it is NULL, the backend must be linked in. */
LiveGgml live_ggml_open(const char *library, int n_threads);
/* An older ggml lacks the newest types. */
bool live_ggml_has_type(int type);
Reference live_ggml_reference(LiveGgml *live);

/* Each token goes to `n_used` of the experts. `product` has a row for each token. */
void live_ggml_multiply(const LiveGgml *live, const Product *product, int n_experts, int n_used,
                        const int32_t *ids);
/* This is an AttentionReference's function. It leaves the backend with the problem's threads. */
bool live_ggml_attend(void *live, const Attention *problem);
void live_ggml_on_every_thread(const LiveGgml *live, ggml_custom_op_t function, void *userdata);
