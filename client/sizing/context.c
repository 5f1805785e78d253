#include "client/sizing/context.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "base/text.h"

#define CACHE_TYPES "f32, f16, bf16, q8_0, q4_0, q4_1, iq4_nl, q5_0 or q5_1"
/* A header may claim any size. These are beyond every real model, and keep loops short and sums in range. */
#define MOST_LAYERS 4096
#define MOST_BYTES 0x1p56

/* Every `period` layers, one sees the whole context. */
typedef struct {
    const char *architecture;
    uint32_t period;
    bool is_full_first;
    uint32_t tokens; /* unless the file gives them */
} WindowPattern;

/* llama.cpp knows these by their names, since their files need not say which layers have a window. */
static const WindowPattern known_patterns[] = {
    {"afmoe", 4},   {"cohere2moe", 4, true},   {"exaone-moe", 4, false, 128},
    {"gpt-oss", 2}, {"laguna", 4, true},       {"llama4", 4, false, 8192},
    {"mellum", 4},  {"smallthinker", 4, true},
};

/* These compress their caches or index them in ways of their own, which are not followed here. */
static const char *const irregular[] = {"deepseek4",  "deepseek41", "glm5-next",
                                        "minimax-m3", "qwen4exp",   NULL};
/* Diffusion models compute the whole text at each step. */
static const char *const cacheless[] = {"llada-moe", "rnd1", NULL};

enum { HAS_STATE = 1, HAS_INDEXER = 2 };

int cache_type_parse(const char *name, GgufType *ret) {
    /* These are ggml's numbers of CACHE_TYPES, with the default first. */
    static const uint32_t numbers[] = {1, 0, 30, 8, 2, 3, 20, 6, 7};

    for (size_t i = 0; i < N_ELEMENTS(numbers); i++) {
        *ret = gguf_type(numbers[i]);
        if (!name || strcasecmp(name, ret->name) == 0)
            return 0;
    }
    return fail(EINVAL, "the cache type '%s' is not " CACHE_TYPES, name);
}

static bool is_among(const GgufFile *file, const char *const *architectures) {
    while (*architectures && strcmp(file->architecture, *architectures) != 0)
        architectures++;
    return *architectures;
}

static WindowPattern window_pattern(const GgufFile *file) {
    WindowPattern pattern = {0};

    for (size_t i = 0; i < N_ELEMENTS(known_patterns); i++)
        if (strcmp(file->architecture, known_patterns[i].architecture) == 0)
            pattern = known_patterns[i];
    if (pattern.period && file->values[GGUF_WINDOW_PATTERN])
        pattern.period = (uint32_t)file->values[GGUF_WINDOW_PATTERN];
    if (file->values[GGUF_WINDOW])
        pattern.tokens = (uint32_t)file->values[GGUF_WINDOW];
    return pattern;
}

static bool has_window(const GgufFile *file, const WindowPattern *pattern, size_t layer) {
    if (!pattern->tokens)
        return false;
    if (file->arrays[GGUF_WINDOW_PATTERN].n)
        return gguf_layer_value(file, GGUF_WINDOW_PATTERN, layer);
    return pattern->period && layer % pattern->period != (pattern->is_full_first ? 0 : pattern->period - 1);
}

/* Architectures mark their recurrent layers in several ways, but all give them tensors of these names. */
static void survey_layers(const GgufModel *model, uint8_t features[MOST_LAYERS]) {
    for (const GgufFile *shard = model->shards; shard < model->shards + model->n_shards; shard++)
        for (const GgufTensor *tensor = shard->tensors; tensor < shard->tensors + shard->n_tensors;
             tensor++) {
            char *rest = NULL;
            size_t layer = text_starts_with(tensor->name, "blk.")
                               ? strtoul(tensor->name + strlen("blk."), &rest, 10)
                               : MOST_LAYERS;

            if (layer >= MOST_LAYERS)
                continue;
            if (text_starts_with(rest, ".ssm_") || text_starts_with(rest, ".shortconv."))
                features[layer] |= HAS_STATE;
            if (text_starts_with(rest, ".indexer."))
                features[layer] |= HAS_INDEXER;
        }
}

static double value_or(const GgufFile *file, GgufKey key, double otherwise) {
    return file->values[key] ? (double)file->values[key] : otherwise;
}

static double head_length(const GgufFile *file) {
    return value_or(file, GGUF_EMBEDDING_LENGTH, 0) / value_or(file, GGUF_HEADS, 1);
}

/* A convolution keeps its last inputs, and the recurrence a matrix for each head. All are float32. */
static double state_values(const GgufFile *file) {
    double history = value_or(file, GGUF_SSM_KERNEL, 4) - 1, heads = value_or(file, GGUF_HEADS, 0);
    double inner = value_or(file, GGUF_SSM_INNER, 0), state = value_or(file, GGUF_SSM_STATE, 0);
    double delta = value_or(file, GGUF_KDA_HEAD_LENGTH, 0),
           linear = value_or(file, GGUF_KEY_LENGTH, head_length(file));

    if (file->values[GGUF_SHORT_CONVOLUTION])
        return value_or(file, GGUF_EMBEDDING_LENGTH, 0) * (value_or(file, GGUF_SHORT_CONVOLUTION, 0) - 1);
    if (delta > 0)
        return heads * delta * (3 * history + delta);
    if (inner > 0)
        return history * (inner + 2 * value_or(file, GGUF_SSM_GROUPS, 0) * state) + inner * state;
    return heads * linear * linear;
}

static double bytes_of(double n_values, GgufType type) {
    return n_values * type.block_bytes / type.block_elements;
}

static double token_bytes(const GgufFile *file, const CacheSettings *settings, size_t layer,
                          bool is_windowed) {
    bool has_kv_heads = file->values[GGUF_KV_HEADS] || file->arrays[GGUF_KV_HEADS].n;
    double heads = (double)gguf_layer_value(file, has_kv_heads ? GGUF_KV_HEADS : GGUF_HEADS, layer);
    double key = value_or(file, GGUF_KEY_LENGTH, head_length(file)),
           value = value_or(file, GGUF_VALUE_LENGTH, head_length(file));

    if (is_windowed) {
        key = value_or(file, GGUF_WINDOW_KEY_LENGTH, key);
        value = value_or(file, GGUF_WINDOW_VALUE_LENGTH, value);
    }
    /* Latent attention takes its values from the keys. */
    if (file->values[GGUF_LATENT_KEY_LENGTH])
        value = 0;
    return heads * (bytes_of(key, settings->key_type) + bytes_of(value, settings->value_type));
}

ContextCost context_cost(const GgufModel *model, const CacheSettings *settings) {
    const GgufFile *file = model->shards;
    const uint64_t *values = file->values;
    uint64_t n_layers = is_among(file, cacheless) ? 0 : MIN(values[GGUF_LAYERS], MOST_LAYERS);
    WindowPattern pattern = window_pattern(file);
    uint8_t features[MOST_LAYERS] = {0};
    ContextCost cost = {
        .window_tokens = settings->has_full_windows ? UINT32_MAX : (uint64_t)pattern.tokens + DEFAULT_BATCH,
        .n_sequences = settings->n_sequences,
        .is_rough = is_among(file, irregular),
        .trained_tokens = MIN(values[GGUF_CONTEXT_LENGTH], UINT32_MAX)};

    survey_layers(model, features);
    /* The last layers may be for drafting, or may use an earlier one's cache. */
    n_layers -= MIN(n_layers, values[GGUF_DRAFT_LAYERS] + values[GGUF_SHARED_KV_LAYERS]);
    for (size_t layer = 0; layer < n_layers; layer++) {
        bool is_windowed = has_window(file, &pattern, layer);

        if (features[layer] & HAS_STATE || gguf_layer_value(file, GGUF_RECURRENT_LAYERS, layer))
            cost.state_bytes += state_values(file) * sizeof(float) * (double)settings->n_sequences;
        else
            *(is_windowed ? &cost.window_bytes : &cost.full_bytes) +=
                token_bytes(file, settings, layer, is_windowed);
        if (features[layer] & HAS_INDEXER)
            cost.full_bytes += bytes_of(value_or(file, GGUF_INDEXER_KEY_LENGTH, 0), settings->key_type);
    }
    return cost;
}

uint64_t context_kv_bytes(const ContextCost *cost, uint64_t n_tokens) {
    uint64_t all = align_up(align_up(n_tokens, CONTEXT_STEP) / cost->n_sequences, CONTEXT_STEP);
    uint64_t kept = align_up(MIN(all, cost->window_tokens), CONTEXT_STEP);
    double each = (double)all * cost->full_bytes + (double)kept * cost->window_bytes;

    return (uint64_t)MIN(each * (double)cost->n_sequences, MOST_BYTES);
}

uint64_t context_state_bytes(const ContextCost *cost) {
    return (uint64_t)MIN(cost->state_bytes, MOST_BYTES);
}
