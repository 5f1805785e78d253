#include "client/kernels/vector/avx2.h"

#include "client/kernels/matmul/loops.h"

void multiply_avx2(const KernelPlan *plan, Chain chain, const KernelJob *job) {
    run_loop(plan, chain, job);
}
