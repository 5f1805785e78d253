#include "client/kernels/kernels.h"

#include "client/kernels/path.h"

static const struct {
    const char *name;
    bool (*quantise)(const KernelPlan *plan, const float *from, void *to);
    void (*multiply)(const KernelPlan *plan, Chain chain, const KernelJob *job);
} paths[] = {
    [ISA_NONE] = {"none"},
#ifdef __x86_64__
    [ISA_AVX2] = {"AVX2", quantise_x86, multiply_avx2},
    [ISA_AVX512] = {"AVX-512", quantise_x86, multiply_avx512},
#endif
};

Isa kernel_isa(void) {
#ifdef __x86_64__
    /* Every processor with these two has F16C, which not every compiler can ask about. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                       __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")
                   ? ISA_AVX512
                   : ISA_AVX2;
#endif
    return ISA_NONE;
}

const char *kernel_isa_name(Isa isa) {
    return paths[isa].name;
}

bool kernel_has_chain(int type, Chain chain) {
    switch (chain) {
    case CHAIN_LANES:
        return format_of(type).size;
    case CHAIN_LANES_UNFUSED:
        return type == Q5_K || type == IQ1_S;
    case CHAIN_LANES_SIGNED:
        return type == Q6_K;
    case CHAIN_LANES_JOINED:
        return type == IQ4_NL;
    case CHAIN_TILE:
    case CHAIN_TILE_UNFUSED:
        return format_of(type).group;
    default:
        return false;
    }
}

size_t kernel_input_size(const KernelPlan *plan) {
    if (format_of(plan->type).group)
        return plan->n_inputs / SUPER_BLOCK * sizeof(InputSuperBlock);
    return align_up(plan->n_inputs / BLOCK * (sizeof(InputBlock) + sizeof(BlockFactors)), CACHE_LINE);
}

bool kernel_shares_inputs(const KernelPlan *a, const KernelPlan *b) {
    return a->n_inputs == b->n_inputs && a->rounds_once == b->rounds_once &&
           (a->type == b->type || (format_of(a->type).group && format_of(b->type).group));
}

bool kernel_takes_any_row(int type) {
    return format_of(type).group;
}

bool kernel_quantise(const KernelPlan *plan, const float *from, void *to) {
    return paths[plan->isa].quantise(plan, from, to);
}

void kernel_multiply(const KernelPlan *plan, const KernelJob *job) {
    paths[plan->isa].multiply(plan, job->n_rows <= plan->few_rows ? plan->few : plan->many, job);
}
