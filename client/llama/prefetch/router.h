/* A layer's router: a matrix that scores each expert, and the steps from those scores to the choice. It is
 * read off ggml's graph by following the choice back, to a sort and then to a product, so no architecture is
 * named here. */
#pragma once

#include "client/llama/ggml.h"

/* A router with more steps, or further from its choice, counts as unknown, and its layer is not guessed. */
#define MOST_NODES_FOLLOWED 32
#define MOST_ROUTER_STEPS 6

/* The tensor may be in VRAM, so its bytes come from the model's file, where it has this name. */
typedef struct {
    char name[SHORT_NAME];
    const void *data;
} FileTensor;

typedef struct {
    enum { STEP_BIAS, STEP_SOFTMAX, STEP_SIGMOID, STEP_SOFTPLUS, STEP_SQRT, STEP_BEST_GROUPS } kind;
    FileTensor bias;
    uint32_t n_groups, n_groups_used;
} RouterStep;

typedef struct {
    FileTensor weights;
    int type;
    uint32_t n_inputs, n_experts; /* Both are 0 if there is no router. */
    size_t row_size;
    RouterStep steps[MOST_ROUTER_STEPS]; /* the last first */
    uint32_t n_steps;
} Router;

/* Whether the node is an ARGSORT or a TOP_K, whose indices are distinct. */
bool router_sorts(const Ggml *ggml, const Tensor *node);
/* Returns the router that makes `ids`, without the data of its tensors. */
Router router_find(const Ggml *ggml, const Tensor *ids);

/* Returns a tensor of exactly this size in the model's file, or NULL. */
typedef const void *(*FileLookup)(const void *model, const char *name, size_t size);
bool router_bind(Router *router, FileLookup look_up, const void *model);

/* Turns the products of its weights into scores, and lists the `n` best experts from the best down.
 * Returns how many it listed, which is fewer if scores are NaN or masked. */
uint32_t router_choose(const Router *router, float *scores, uint32_t n, uint32_t *ret);
