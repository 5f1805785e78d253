#include "client/kernels/vector/avx512.h"

#include "client/kernels/matmul/loops.h"

void multiply_avx512(const KernelPlan *plan, Chain chain, const KernelJob *job) {
    run_loop(plan, chain, job);
}
