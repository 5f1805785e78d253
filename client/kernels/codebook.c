#include "client/kernels/codebook.h"

#include <math.h>
#include <stdlib.h>

#include "client/kernels/formats.h"

/* The largest codebook, IQ1_S's, fills so many super-blocks. */
#define N_OUTPUTS 64
#define FLOAT16_ONE 0x3C00

typedef struct {
    uint8_t weights[N_OUTPUTS * SUPER_BLOCK];
    float identity[SUPER_BLOCK][SUPER_BLOCK], values[SUPER_BLOCK][N_OUTPUTS];
} Probe;

/* Fills a zeroed super-block with the `n`th stretch of the codebook. Its scales and signs stay 0. */
static void name_entries(WeightType type, size_t n, uint8_t *block) {
    size_t n_entries = type == IQ3_XXS ? SUPER_BLOCK / 4 : SUPER_BLOCK / 8;

    block[1] = FLOAT16_ONE >> 8;
    for (size_t i = 0; i < n_entries; i++) {
        size_t entry = n * n_entries + i, high_bits = entry >> 8 << i % 4 * 3;

        block[2 + (type == IQ2_XXS ? i / 4 * 8 + i % 4 : i)] = (uint8_t)entry;
        if (type == IQ1_S) {
            block[34 + i / 4 * 2] |= (uint8_t)high_bits;
            block[35 + i / 4 * 2] |= (uint8_t)(high_bits >> 8);
        }
    }
}

static bool read_out(Format format, const Reference *reference, Probe *probe, uint8_t *codebook) {
    Product product = {probe->weights, SUPER_BLOCK,        N_OUTPUTS,
                       SUPER_BLOCK,    probe->identity[0], probe->values[0]};

    for (size_t i = 0; i < SUPER_BLOCK; i++)
        probe->identity[i][i] = 1;
    for (size_t n = 0; n < N_OUTPUTS; n++)
        name_entries(format.type, n, probe->weights + n * format.size);
    if (!reference->multiply(reference->userdata, &product))
        return false;
    for (size_t i = 0; i < N_OUTPUTS * SUPER_BLOCK; i++) {
        float value = probe->values[i % SUPER_BLOCK][i / SUPER_BLOCK];
        float quant = roundf(format.type == IQ1_S ? value + (float)format.bias : value / format.unit);

        /* The loops' sums have room for no more than this. */
        if (!(quant >= 0 && quant <= (float)(format.type == IQ1_S ? format.most : format.most - format.bias)))
            return false;
        codebook[i] = (uint8_t)quant;
    }
    return true;
}

uint8_t *codebook_learn(int type, const Reference *reference) {
    Probe *probe = calloc(1, sizeof(*probe));
    uint8_t *codebook = malloc(N_OUTPUTS * SUPER_BLOCK);
    bool is_learnt = probe && codebook && read_out(format_of(type), reference, probe, codebook);

    free(probe);
    if (is_learnt)
        return codebook;
    free(codebook);
    return NULL;
}
