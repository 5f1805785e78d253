/* The little of ggml's binary interface that paging needs, so that the project builds without ggml.
 * A test compares it with ggml's headers, and ggml.c with the live library. Op numbers and flag bits vary
 * between builds, so they are learnt from the library instead. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { TYPE_F32 = 0, TYPE_Q4_0 = 2, TYPE_Q8_0 = 8, TYPE_I32 = 26 };
enum { STATUS_FAILED = -1, STATUS_SUCCESS = 0 };
enum { OP_NONE = 0 };
enum { DEVICE_CPU = 0, DEVICE_INTEGRATED = 2, DEVICE_ACCELERATOR = 3 };
enum { FLAG_OUTPUT = 2 };
enum { BUFFER_USAGE_COMPUTE = 2 };
enum { SKIPPED_EXPERT = -1 };
enum {
    ATTENTION_QUERIES,
    ATTENTION_KEYS,
    ATTENTION_VALUES,
    ATTENTION_MASK,
    ATTENTION_SINKS,
    ATTENTION_CELLS
};
enum { N_OP_PARAMS = 16 };
enum { MOST_OPS = 256 }; /* ggml has about a hundred. */
/* The room for a tensor's name, in llama.cpp and in KoboldCpp. */
enum { SHORT_NAME = 64, LONG_NAME = 128 };

typedef struct Tensor Tensor;
struct Tensor {
    int type;
    void *buffer;
    int64_t ne[4]; /* elements */
    size_t nb[4];  /* strides in bytes */
    int op;
    int32_t op_params[N_OP_PARAMS];
    int32_t flags;
    Tensor *src[10];
    Tensor *view_src;
    size_t view_offs;
    void *data;
    char name[LONG_NAME];
    char rest[16];
};

/* A library's tensor may end before ours does, so it must not be assigned. The copy has no name. */
static inline Tensor tensor_copy(const Tensor *tensor) {
    Tensor copy = {0};

    memcpy(&copy, tensor, offsetof(Tensor, name));
    return copy;
}

typedef struct {
    int size, n_nodes, n_leafs;
    Tensor **nodes;
    void *others[8];
    uint64_t uid; /* Older builds lack it. Unless it is 0, it promises the same nodes as last time. */
} Graph;

typedef struct {
    void (*from_float)(const float *from, void *to, int64_t n);
    void (*vec_dot)(int n, float *result, size_t, const void *x, size_t, const void *y, size_t, int n_rows);
    int vec_dot_type;
    int64_t nrows;
} CpuTraits;

typedef const CpuTraits *(*TraitsOf)(int type);

/* Whether a library's table has the layout above. Nothing in it may be called otherwise. */
static inline bool cpu_traits_are_known(TraitsOf traits_of) {
    const CpuTraits *floats = traits_of(TYPE_F32), *blocks = traits_of(TYPE_Q4_0);

    return floats->vec_dot_type == TYPE_F32 && floats->nrows == 1 && blocks->vec_dot_type == TYPE_Q8_0 &&
           (blocks->nrows == 1 || blocks->nrows == 2);
}

typedef struct {
    size_t mem_size;
    void *mem_buffer;
    bool no_alloc;
} InitParams;

typedef void (*CustomFunction)(Tensor *node, int thread, int n_threads, void *userdata);

/* The op_params of a custom node. */
typedef struct {
    CustomFunction function;
    int n_tasks;
    void *userdata;
} CustomParams;

#define ALL_THREADS (-1)
