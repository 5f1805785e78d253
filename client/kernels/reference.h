/* The implementation whose bits the kernels must give, for one type of weights. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Every matrix is contiguous. */
typedef struct {
    const void *weights;
    size_t n_inputs, n_outputs;
    uint32_t n_rows;
    const float *inputs;
    float *outputs;
} Product;

typedef struct {
    bool (*multiply)(void *userdata, const Product *product);
    void *userdata;
} Reference;
