/* Memory limits this, so AVX2 serves every processor. */
#include "client/kernels/vector/avx2.h"

#define STEP_VECTORS (SUM_STEP / LANES)

void weighted_sum_x86(const WeightedSum *sum) {
    const WeightedSum own = *sum;

    for (size_t start = 0; start < own.length; start += SUM_STEP) {
        Floats totals[STEP_VECTORS];

        /* Adding to -0 changes no float. */
        UNROLLED_FOR (v, STEP_VECTORS)
            totals[v] = splat(-0.0F);
        for (size_t term = 0; term < own.n_terms; term++) {
            Floats weight = splat(own.weights[term]);

            UNROLLED_FOR (v, STEP_VECTORS) {
                size_t at = term * own.stride + start + (size_t)v * LANES;
                Floats product = load_floats(own.terms + at) * weight;

                store_floats(own.products + at, product);
                totals[v] += product;
            }
        }
        UNROLLED_FOR (v, STEP_VECTORS)
            store_floats(own.total + start + (size_t)v * LANES, totals[v]);
    }
}
