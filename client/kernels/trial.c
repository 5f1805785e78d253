#include "client/kernels/trial.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "client/kernels/formats.h"

/* Every count of rows compares at least so many results. Even the closest two chains differ in one of ten. */
#define LEAST_RESULTS 512
/* ggml changes its chain at 8 rows, so each count is tried until past that. The rest lie just past powers of
 * two, where a loop over blocks of rows goes round again. */
#define EVERY_COUNT_UNTIL 9
#define MOST_ROWS 130
#define MOST_RESULTS (MOST_ROWS * KERNEL_OUTPUTS)

static const uint32_t row_counts[] = {1, 2, 3, 4, 5, 6, 7, 8, EVERY_COUNT_UNTIL, 17, 33, MOST_ROWS};

typedef struct {
    KernelPlan plan;
    const Reference *reference;
    uint64_t random;
    uint8_t *weights, *quantised;
    float *inputs;
    const void *quantised_rows[MOST_ROWS];
    float expected[MOST_RESULTS], got[MOST_RESULTS];
} ChainTrial;

/* Blocks get scales of similar size, so that none drowns the roundings of the others. */
static void limit_scales(Format format, uint8_t *block) {
    if (format.type == MXFP4)
        block[0] = 120 + block[0] % 4;
    else if (format.type == NVFP4 || format.type == F8_E4M3)
        for (size_t i = 0; i < MIN(format.size, 4); i++)
            block[i] &= 0xBF;
    else
        for (size_t at = 0; at <= 2U * format.has_mins; at += 2)
            format_set_d(format, block + at, (format_get_d(format, block + at) & 0x87FF) | 0x2000);
}

void trial_fill_weights(int type, uint64_t *random, uint8_t *weights, size_t size) {
    Format format = format_of(type);

    for (size_t at = 0; at < size; at += sizeof(uint32_t)) {
        uint32_t bytes = trial_random(random);

        memcpy(weights + at, &bytes, sizeof(bytes));
    }
    for (size_t at = 0; at < size; at += format.size)
        limit_scales(format, weights + at);
}

/* A product of two BF16 is exact unless it underflows, so only then does it show whether it was fused. */
static void shrink_first_output(ChainTrial *trial) {
    for (size_t i = 0; i < trial->plan.n_inputs; i++)
        trial->weights[2 * i + 1] &= 0x80;
}

/* Every value lies all but halfway between two quants, where ways of rounding differ. */
static void fill_inputs(ChainTrial *trial, size_t block) {
    for (float *to = trial->inputs; to < trial->inputs + MOST_ROWS * trial->plan.n_inputs; to += block) {
        float most = 0x1p-6F + (float)trial_random(&trial->random) * 0x1p-38F, step = most / 127;

        for (size_t i = 0; i < block; i += 4) {
            uint32_t bytes = trial_random(&trial->random);

            for (size_t k = 0; k < 4; k++)
                to[i + k] = ((float)((bytes >> 8 * k & 255) * 254 >> 8) - 126.5F) * step;
        }
        to[trial_random(&trial->random) % block] = trial_random(&trial->random) % 2 ? most : -most;
    }
}

static void quantise(ChainTrial *trial, uint32_t first_row, uint32_t end_row) {
    for (size_t row = first_row; row < end_row; row++) {
        uint8_t *to = trial->quantised + row * kernel_input_size(&trial->plan);

        kernel_quantise(&trial->plan, trial->inputs + row * trial->plan.n_inputs, to);
        trial->quantised_rows[row] = to;
    }
}

/* Returns those of `chains` that agree with the reference. */
static unsigned compare(ChainTrial *trial, uint32_t n_rows, unsigned chains) {
    size_t n_outputs = align_up(divide_up(LEAST_RESULTS, n_rows), KERNEL_OUTPUTS);
    Product product = {trial->weights, trial->plan.n_inputs, n_outputs,
                       n_rows,         trial->inputs,        trial->expected};
    float *outputs[MOST_ROWS];
    KernelJob job = {trial->weights, 0, n_outputs, n_rows, trial->quantised_rows, outputs};
    KernelPlan plan = trial->plan;
    unsigned agreeing = 0;

    if (!trial->reference->multiply(trial->reference->userdata, &product))
        return 0;
    for (uint32_t row = 0; row < n_rows; row++)
        outputs[row] = trial->got + row * n_outputs;
    for (Chain chain = 0; chain < N_CHAINS; chain++)
        if (chains >> chain & 1 && kernel_has_chain(&plan, chain)) {
            plan.few = plan.many = chain;
            kernel_multiply(&plan, &job);
            if (memcmp((void *)trial->expected, (void *)trial->got, n_rows * n_outputs * sizeof(float)) == 0)
                agreeing |= 1U << chain;
        }
    return agreeing;
}

/* Narrows `chains` over the counts from *next on, for as long as any is left. Returns the first of those. */
static Chain follow(ChainTrial *trial, size_t *next, unsigned chains) {
    Chain chain = CHAIN_NONE;

    for (; *next < N_ELEMENTS(row_counts) && (chains = compare(trial, row_counts[*next], chains)); ++*next)
        chain = (Chain)__builtin_ctz(chains);
    return chain;
}

static void choose_chains(ChainTrial *trial, unsigned chains) {
    KernelPlan *plan = &trial->plan;
    size_t next = 0;

    quantise(trial, 0, 1);
    plan->rounds_less = !compare(trial, 1, chains);
    quantise(trial, 0, MOST_ROWS);
    plan->few = follow(trial, &next, chains);
    if (!plan->few)
        return;
    plan->few_rows = MIN(row_counts[next - 1], EVERY_COUNT_UNTIL);

    Chain many = CHAIN_NONE;
    if (next == N_ELEMENTS(row_counts))
        many = plan->few;
    else if (row_counts[next] <= EVERY_COUNT_UNTIL)
        many = follow(trial, &next, chains);
    plan->many = next == N_ELEMENTS(row_counts) ? many : CHAIN_NONE;
}

/* The IQ1, IQ2 and IQ3 types store indices into tables of quants. The tables are read out of the reference,
 * by multiplying weights that name every entry with the identity matrix. */

/* The largest codebook, the IQ1 types', fills so many super-blocks. */
#define READOUT_OUTPUTS 64
#define FLOAT16_ONE 0x3C00

typedef struct {
    uint8_t weights[READOUT_OUTPUTS * SUPER_BLOCK];
    float identity[SUPER_BLOCK][SUPER_BLOCK], values[SUPER_BLOCK][READOUT_OUTPUTS];
} Readout;

/* Returns the place in a super-block, in bits, of its `i`th index's part above the low byte. */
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

static bool read_out(Format format, const Reference *reference, Readout *readout, uint8_t *codebook) {
    Product product = {readout->weights, SUPER_BLOCK,          READOUT_OUTPUTS,
                       SUPER_BLOCK,      readout->identity[0], readout->values[0]};

    for (size_t i = 0; i < SUPER_BLOCK; i++)
        readout->identity[i][i] = 1;
    for (size_t n = 0; n < READOUT_OUTPUTS; n++)
        name_entries(format, n, readout->weights + n * format.size);
    if (!reference->multiply(reference->userdata, &product))
        return false;
    for (size_t i = 0; i < READOUT_OUTPUTS * SUPER_BLOCK; i++) {
        float value = readout->values[i % SUPER_BLOCK][i / SUPER_BLOCK];
        float quant = roundf(is_ternary(format) ? value + (float)format.bias : value / format.unit);

        /* The loops' sums have room for no more than this. */
        if (!(quant >= 0 && quant <= (float)(is_ternary(format) ? format.most : format.most - format.bias)))
            return false;
        codebook[i] = (uint8_t)quant;
    }
    return true;
}

/* Returns NULL on failure. */
static Codebook *codebook_learn(Format format, const Reference *reference) {
    Readout *readout = calloc(1, sizeof(*readout));
    Codebook *codebook = aligned_alloc(_Alignof(Codebook), sizeof(Codebook));

    if (codebook)
        memset(codebook, 0, sizeof(*codebook));
    if (!readout || !codebook || !read_out(format, reference, readout, codebook->quants) ||
        !make_codes(format, codebook)) {
        free(codebook);
        codebook = NULL;
    }
    free(readout);
    return codebook;
}

KernelPlan kernel_trial(Isa isa, int type, size_t n_inputs, size_t n_outputs, unsigned chains,
                        const Reference *reference) {
    Format format = format_of(type);
    KernelPlan plan = {isa, type, n_inputs};

    /* Plain blocks are taken two at a time, and floats by as many. */
    if (!isa || !format.size || n_outputs % KERNEL_OUTPUTS ||
        n_inputs % (format.group ? SUPER_BLOCK : 2 * BLOCK))
        return plan;
    if (format.n_entries && !(plan.codebook = codebook_learn(format, reference)))
        return plan;

    size_t weights_size = LEAST_RESULTS * format_row_size(format, n_inputs);
    ChainTrial *trial = malloc(sizeof(*trial));
    if (!trial)
        return plan;
    *trial = (ChainTrial){
        .plan = plan,
        .reference = reference,
        .weights = malloc(weights_size),
        .quantised = aligned_alloc(CACHE_LINE, MOST_ROWS * kernel_input_size(&plan)),
        .inputs = malloc(MOST_ROWS * n_inputs * sizeof(float)),
    };
    if (trial->weights && trial->quantised && trial->inputs) {
        trial_fill_weights(type, &trial->random, trial->weights, weights_size);
        if (type == BF16)
            shrink_first_output(trial);
        fill_inputs(trial, format_input_block(format));
        choose_chains(trial, chains);
    }
    plan = trial->plan;
    free(trial->weights);
    free(trial->quantised);
    free(trial->inputs);
    free(trial);
    return plan;
}

void kernel_plan_deinit(KernelPlan *plan) {
    free((void *)plan->codebook);
}
