/* libexpertd-mx: the MoE blocks of FP8 checkpoints on the CPU, from memory or from expertd's arena.
 * expertd_mx_block() runs a whole block, in float32. The other calls compute DeepSeek's MXFP8 MLP:
 *
 *     y = quantise(activation(x Wg) * (x Wu)) Wd
 *
 * Elements are OCP E4M3 bytes. Scales are E8M0 bytes: s means 2^(s - 127), and 255 NaN. Sums are in float32.
 * H (hidden) and I (intermediate) are multiples of 128, or of 512 in Neuron's layouts. The instruction set
 * and the batch's size may change the last bits of a result; the schedule, the number of threads and the
 * arena never do. expertd-mx(3) gives the layouts.
 *
 * Functions return a negative errno on failure, and expertd_mx_error() then describes the cause. */
#ifndef EXPERTD_MX_H
#define EXPERTD_MX_H

#include <expertd.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

const char *expertd_mx_error(void);

/* The packed input: for each token, H elements and then their scales. */

size_t expertd_mx_row_bytes(size_t hidden);
/* `values` is [n_tokens][hidden], and `packed` has expertd_mx_row_bytes() for each token. */
int expertd_mx_quantize(const float *values, size_t n_tokens, size_t hidden, void *packed);

/* An engine is a set of threads and a path, which is the code for one instruction set. It runs one call at a
 * time, and not across a fork(). */

typedef struct expertd_mx_engine expertd_mx_engine;

typedef enum {
    EXPERTD_MX_BEST_PATH,
    EXPERTD_MX_PORTABLE,
    EXPERTD_MX_AVX2,
    EXPERTD_MX_AVX512
} expertd_mx_path;

typedef enum {
    EXPERTD_MX_BEST_SCHEDULE,
    EXPERTD_MX_HOISTED,  /* weights are decoded once, into the workspace; threads share out the tokens */
    EXPERTD_MX_STREAMED, /* weights are decoded as they are used; threads share out I, and then H */
} expertd_mx_schedule;

/* With `n_threads` 0, one for each processor. -ENOTSUP if this processor lacks the path. */
int expertd_mx_engine_new(unsigned n_threads, expertd_mx_path path, expertd_mx_schedule schedule,
                          expertd_mx_engine **ret);
/* Accepts NULL. */
void expertd_mx_engine_free(expertd_mx_engine *engine);

/* One MLP. */

typedef enum {
    EXPERTD_MX_NATIVE,    /* Neuron's tiles, with a scale byte for each 32 summed elements */
    EXPERTD_MX_COMPACT,   /* the same tiles, with a scale byte for each 128 x 128 block */
    EXPERTD_MX_ROW_MAJOR, /* a checkpoint's [out][in], with any float32 for each 128 x 128 block */
} expertd_mx_layout;

typedef struct {
    const void *elements, *scales;
} expertd_mx_matrix;

typedef struct {
    expertd_mx_layout layout;
    size_t hidden, intermediate;
    expertd_mx_matrix gate, up, down;
} expertd_mx_weights;

typedef enum {
    EXPERTD_MX_SILU,
    EXPERTD_MX_GELU,
    EXPERTD_MX_GELU_TANH,
    EXPERTD_MX_SWISH,
    EXPERTD_MX_RELU
} expertd_mx_activation;
typedef enum { EXPERTD_MX_BF16, EXPERTD_MX_F16, EXPERTD_MX_F32 } expertd_mx_type;

typedef struct {
    size_t n_tokens;   /* B x S */
    const void *input; /* packed */
    size_t row_bytes;  /* of the input; 0 for expertd_mx_row_bytes() */
    expertd_mx_activation activation;
    void *output; /* [n_tokens][hidden] */
    expertd_mx_type output_type;
    /* NULL, or like the output: added in float32 to the rounded result, which is rounded again */
    const void *routed;
    expertd_mx_type routed_type;
    void *workspace; /* of any alignment; nothing else is allocated */
    size_t workspace_bytes;
} expertd_mx_call;

size_t expertd_mx_mlp_workspace(const expertd_mx_engine *engine, size_t n_tokens, size_t hidden,
                                size_t intermediate);
int expertd_mx_mlp(expertd_mx_engine *engine, const expertd_mx_weights *weights, const expertd_mx_call *call);

/* The layers of a checkpoint. If its files change, a call that may have mixed old and new weights starts
 * again. Calls fail with -ESTALE for good once a router or a tensor's place has changed, and with -EAGAIN
 * while the files are never left alone. */

typedef struct expertd_mx_checkpoint expertd_mx_checkpoint;

/* `path` is a folder, its model.safetensors.index.json, or one .safetensors file. */
int expertd_mx_checkpoint_open(const char *path, expertd_mx_checkpoint **ret);
/* Accepts NULL. */
void expertd_mx_checkpoint_close(expertd_mx_checkpoint *checkpoint);
/* For expertd_open(). It belongs to the checkpoint. */
expertd_catalog *expertd_mx_checkpoint_catalog(const expertd_mx_checkpoint *checkpoint);
size_t expertd_mx_checkpoint_hidden(const expertd_mx_checkpoint *checkpoint);
/* A layer's routed experts: 0 if it is dense or absent. The catalog's groups say which layers there are. */
uint32_t expertd_mx_checkpoint_experts(const expertd_mx_checkpoint *checkpoint, uint32_t layer);
/* How many of them a token uses; 0 if config.json does not say. */
uint32_t expertd_mx_checkpoint_top_k(const expertd_mx_checkpoint *checkpoint);

/* Runs a layer's whole block: its router as config.json defines it, the routed experts, and the shared expert
 * or dense MLP. `input` and `output` are [n_tokens][hidden], and may be the same. A call reads each expert
 * once. `model` was opened from the checkpoint's catalog; with NULL, the files are mapped instead.
 *
 * The engine keeps the workspace of the largest batch so far. Call expertd_flush() after each token or batch.
 */
int expertd_mx_block(expertd_mx_engine *engine, const expertd_mx_checkpoint *checkpoint, expertd_model *model,
                     uint32_t layer, size_t n_tokens, const float *input, float *output);

/* Runs the router alone. Both results are [n_tokens][top_k], with each token's best expert first. */
int expertd_mx_route(expertd_mx_engine *engine, const expertd_mx_checkpoint *checkpoint, uint32_t layer,
                     size_t n_tokens, const float *input, uint32_t *ret_experts, float *ret_weights);

/* The rest is for callers that route by themselves. */

typedef struct {
    uint32_t layer;
    uint32_t top_k;          /* 0 for a dense layer */
    const uint32_t *experts; /* [n_tokens][top_k] */
    const float *weights;    /* likewise */
} expertd_mx_routing;

/* 0 if the checkpoint has no such layer. It holds for any choice of experts. */
size_t expertd_mx_layer_workspace(const expertd_mx_engine *engine, const expertd_mx_checkpoint *checkpoint,
                                  uint32_t layer, uint32_t top_k, size_t n_tokens);

/* Runs the routed experts as their weights arrive, and then the shared expert (or the dense MLP), which adds
 * their weighted sum as call->routed would be; that must be NULL. The sum is in float32 and in the order of
 * `experts`, so the order of arrival does not show. `model` is as for expertd_mx_block(). */
int expertd_mx_layer(expertd_mx_engine *engine, const expertd_mx_checkpoint *checkpoint, expertd_model *model,
                     const expertd_mx_routing *routing, const expertd_mx_call *call);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
