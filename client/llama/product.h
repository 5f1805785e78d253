/* One paged MUL_MAT_ID, and the steps of its computation that both paths share.
 * Every piece writes only its own outputs and reads none, so it can be done again after a stale slice. */
#pragma once

#include "client/llama/crew.h"
#include "client/llama/session.h"

#define WAVE_SLICES 32

/* One graph's computation. */
typedef struct {
    Runner runner;
    Session *session;
    bool failed;
    char cause[512];

    /* The input that session->converted holds. Gate and up share it. */
    const Tensor *converted_from;
    int converted_type;

    /* The wave: slices that are held now. */
    expertd_slice held[WAVE_SLICES];
    uint32_t n_held;
} Call;

typedef struct {
    Call *call;
    Tensor *node;
    int position; /* in the graph */
    uint32_t group, part;
    uint32_t n_opens; /* how many products, from this one on, share its routing; 0 once that is requested */
    Kernel kernel;

    /* Set by product_begin(). */
    const char *inputs;
    size_t input_size, slot_stride, token_stride;
    uint32_t piece_outputs, pieces_per_slice;

    /* For the decode path. */
    Crew crew;
    enum { PRODUCT_IDLE, PRODUCT_ATTACHED, PRODUCT_CONVERTING, PRODUCT_MULTIPLYING } state;
} Product;

/* Records the first failure of the call, from any thread's error_text(). Returns false. */
bool call_fail(Call *call);

/* Reads the routing and asks for the slices, unless an earlier product has. The ids must be computed. */
bool product_request(Product *product);
/* Also requests. Returns how many rows product_convert() must then do, or -1. */
int product_begin(Product *product);
void product_convert(const Product *product, uint32_t input_row);

/* Releases the last wave and takes the next, of about `most_bytes` of weights and `most_rows` at most.
 * False when the product is done or has failed. */
bool product_next_wave(Product *product, size_t most_bytes, uint32_t most_rows);

/* Computes some outputs for all of the slice's rows, of which there are at most kernel.most_dot_rows. */
void product_dot_piece(const Product *product, const expertd_slice *slice, uint32_t piece);

static inline const char *product_input(const Product *product, uint32_t row) {
    uint32_t n_used = product->call->session->routing.n_used;

    return product->inputs + row / n_used * product->token_stride + row % n_used * product->slot_stride;
}

static inline float *product_output(const Product *product, uint32_t row) {
    uint32_t n_used = product->call->session->routing.n_used;
    const Tensor *node = product->node;

    return (float *)((char *)node->data + row / n_used * node->nb[2] + row % n_used * node->nb[1]);
}
