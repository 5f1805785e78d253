#include "client/kernels/codebook.h"

#include <math.h>
#include <stdlib.h>

#include "client/kernels/path.h"

/* The largest codebook, the IQ1 types', fills so many super-blocks. */
#define N_OUTPUTS 64
#define FLOAT16_ONE 0x3C00

typedef struct {
    uint8_t weights[N_OUTPUTS * SUPER_BLOCK];
    float identity[SUPER_BLOCK][SUPER_BLOCK], values[SUPER_BLOCK][N_OUTPUTS];
} Probe;

/* Returns the place in a super-block, in bits, of the part of its `i`th index that lies above the low byte.
 */
static size_t place_of_high_bits(WeightType type, size_t i) {
    switch (type) {
    case IQ3_S:
        return 8 * (size_t)66 + i;
    case IQ2_S:
        return 8 * (size_t)66 + 2 * i;
    case IQ2_XS:
        return 8 * (3 + 2 * i);
    case IQ1_M:
        return 8 * (size_t)32 + 4 * i;
    default:
        return 8 * (34 + i / 4 * 2) + i % 4 * 3;
    }
}

/* Fills a zeroed super-block with the `n`th stretch of the codebook. Its scales and signs stay 0. */
static void name_entries(Format format, size_t n, uint8_t *block) {
    size_t n_entries = SUPER_BLOCK / (size_t)format.entry_size;

    format_set_d(format, block, FLOAT16_ONE);
    for (size_t i = 0; i < n_entries; i++) {
        size_t entry = (n * n_entries + i) % (size_t)format.n_entries,
               place = place_of_high_bits(format.type, i);
        size_t low = format.type == IQ2_XXS ? i / 4 * 8 + i % 4 : format.type == IQ2_XS ? 2 * i : i;

        block[(format.type == IQ1_M ? 0 : 2) + low] = (uint8_t)entry;
        for (size_t bits = entry >> 8 << place % 8, at = place / 8; bits; bits >>= 8)
            block[at++] |= (uint8_t)bits;
    }
}

/* Returns false if the weights have more levels than a field can name. */
static bool make_codes(Format format, Codebook *codebook) {
    size_t size = (size_t)format.entry_size, bits = (size_t)code_bits(format), n_levels = 0;

    for (size_t i = 0; format.n_entries <= MOST_CODES && i < size * (size_t)format.n_entries; i++) {
        size_t level = 0;

        while (level < n_levels && codebook->levels[level] != codebook->quants[i])
            level++;
        if (level >> bits)
            return false;
        n_levels += level == n_levels;
        codebook->levels[level] = codebook->quants[i];
        codebook->codes[i / size] |= (uint16_t)(level << (i % 2 * 8 + i % size / 2 * bits));
    }
    return true;
}

static bool read_out(Format format, const Reference *reference, Probe *probe, uint8_t *codebook) {
    Product product = {probe->weights, SUPER_BLOCK,        N_OUTPUTS,
                       SUPER_BLOCK,    probe->identity[0], probe->values[0]};

    for (size_t i = 0; i < SUPER_BLOCK; i++)
        probe->identity[i][i] = 1;
    for (size_t n = 0; n < N_OUTPUTS; n++)
        name_entries(format, n, probe->weights + n * format.size);
    if (!reference->multiply(reference->userdata, &product))
        return false;
    for (size_t i = 0; i < N_OUTPUTS * SUPER_BLOCK; i++) {
        float value = probe->values[i % SUPER_BLOCK][i / SUPER_BLOCK];
        float quant = roundf(is_ternary(format) ? value + (float)format.bias : value / format.unit);

        /* The loops' sums have room for no more than this. */
        if (!(quant >= 0 && quant <= (float)(is_ternary(format) ? format.most : format.most - format.bias)))
            return false;
        codebook[i] = (uint8_t)quant;
    }
    return true;
}

Codebook *codebook_learn(int type, const Reference *reference) {
    Probe *probe = calloc(1, sizeof(*probe));
    Codebook *codebook = aligned_alloc(_Alignof(Codebook), sizeof(Codebook));

    if (codebook)
        memset(codebook, 0, sizeof(*codebook));

    bool is_learnt = probe && codebook && read_out(format_of(type), reference, probe, codebook->quants) &&
                     make_codes(format_of(type), codebook);
    free(probe);
    if (is_learnt)
        return codebook;
    free(codebook);
    return NULL;
}
