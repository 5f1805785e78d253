#include "client/kernels/kernels.h"

#include "client/kernels/formats.h"

static const struct {
    const char *name;
    bool (*quantise)(const KernelPlan *plan, const float *from, void *to);
    void (*multiply)(const KernelPlan *plan, Chain chain, const KernelJob *job);
    void (*weighted_sum)(const WeightedSum *sum);
} loops[] = {
    [ISA_NONE] = {"none"},
#ifdef __x86_64__
    [ISA_AVX2] = {"AVX2", quantise_x86, multiply_avx2, weighted_sum_x86},
    [ISA_AVX512] = {"AVX-512", quantise_x86, multiply_avx512, weighted_sum_x86},
#endif
};

Isa kernel_isa(void) {
    return MIN(isa_best(), isa_has_vnni() ? ISA_AVX512 : ISA_AVX2);
}

const char *kernel_isa_name(Isa isa) {
    return loops[isa].name;
}

bool kernel_has_chain(const KernelPlan *plan, Chain chain) {
    int type = plan->type;

    switch (chain) {
    case CHAIN_LANES:
        return format_of(type).size && !format_of(type).is_float;
    case CHAIN_LANES_UNFUSED:
        return type == Q5_K || type == IQ1_S;
    case CHAIN_LANES_SIGNED:
        return type == Q6_K;
    case CHAIN_LANES_JOINED:
        return type == IQ4_NL;
    case CHAIN_TILE:
    case CHAIN_TILE_UNFUSED:
        return format_of(type).group;
    case CHAIN_AVX2:
        return format_of(type).is_float;
    case CHAIN_AVX512:
        return format_of(type).is_float && plan->isa == ISA_AVX512;
    case CHAIN_PAIRS:
        return type == BF16 && plan->isa == ISA_AVX512 && isa_has_bfloat16();
    default:
        return false;
    }
}

size_t kernel_input_size(const KernelPlan *plan) {
    if (format_of(plan->type).is_float)
        return plan->n_inputs * (sizeof(float) + (plan->type == BF16 ? sizeof(uint16_t) : 0));
    if (format_of(plan->type).group)
        return plan->n_inputs / SUPER_BLOCK * sizeof(InputSuperBlock);
    return align_up(plan->n_inputs / BLOCK * (sizeof(InputBlock) + sizeof(BlockFactors)), CACHE_LINE);
}

bool kernel_shares_inputs(const KernelPlan *a, const KernelPlan *b) {
    return a->n_inputs == b->n_inputs && a->rounds_less == b->rounds_less &&
           (a->type == b->type || (format_of(a->type).group && format_of(b->type).group));
}

bool kernel_takes_any_row(int type) {
    return format_of(type).group || format_of(type).is_float;
}

bool kernel_quantise(const KernelPlan *plan, const float *from, void *to) {
    return loops[plan->isa].quantise(plan, from, to);
}

void kernel_multiply(const KernelPlan *plan, const KernelJob *job) {
    Chain chain = job->n_rows <= plan->few_rows ? plan->few : plan->many;

    loops[chain == CHAIN_AVX2 ? ISA_AVX2 : plan->isa].multiply(plan, chain, job);
}

void kernel_weighted_sum(const WeightedSum *sum) {
    loops[kernel_isa()].weighted_sum(sum);
}
