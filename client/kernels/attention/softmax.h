/* The parts of the softmax that rows and tiles share: ggml's two exponentials, and what remains for a head
 * after its positions, which is the sink, the merge of splits, and the division. */
#pragma once

#include "client/kernels/attention/attention.h"
#include "client/kernels/vector/vector.h"

/* Beyond this on either side, a float's exponential is 0 or infinite. */
#define EXP_LIMIT 110.0F
/* glibc and musl are right to 2^-33 before they round to a float, and wide_exp() is right to 2^-36. */
#define EXP_DOUBT 0x1p-32
#define WIDE_EXP_DEGREE 9

INLINE Doubles splat_double(double value) {
    return value - (Doubles){0};
}

INLINE Doubles wide_exp(Doubles x) {
    static const double inverse_factorials[WIDE_EXP_DEGREE + 1] = {
        1, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880};
    /* Adding this leaves the nearest integer in the low bits. */
    const Doubles rounder = splat_double(0x1.8p52);
    Doubles power = fused_doubles(x, splat_double(M_LOG2E), rounder);
    Doubles rest = fused_doubles(power - rounder, splat_double(-M_LN2), x);
    Doubles series = splat_double(inverse_factorials[WIDE_EXP_DEGREE]);

    UNROLLED_FOR (i, WIDE_EXP_DEGREE)
        series = fused_doubles(series, rest, splat_double(inverse_factorials[WIDE_EXP_DEGREE - 1 - i]));
    return series * (Doubles)(((Longs)power + 1023) << 52);
}

__attribute__((noinline, cold)) static Floats ask_libm(Floats x, Floats results, unsigned lanes) {
    for (; lanes; lanes &= lanes - 1)
        results[__builtin_ctz(lanes)] = expf(x[__builtin_ctz(lanes)]);
    return results;
}

/* Gives the bits of libm's expf(). About one result in 200 lies so near the middle between two floats that
 * only libm can say which it would choose. A test compares the two for every float. */
INLINE Floats libm_exp(Floats x) {
    Floats bounded = -maximum(splat(-EXP_LIMIT), -maximum(splat(-EXP_LIMIT), x));
    Doubles low = wide_exp(to_doubles(bounded, 0)), high = wide_exp(to_doubles(bounded, 1));
    Floats least = from_doubles(low * (1 - EXP_DOUBT), high * (1 - EXP_DOUBT));
    unsigned doubtful = lanes_unequal(least, from_doubles(low * (1 + EXP_DOUBT), high * (1 + EXP_DOUBT)));

    return doubtful ? ask_libm(x, least, doubtful) : least;
}

/* Gives the bits of the polynomial that ggml uses on tiles, for any `x` that is not positive. */
INLINE Floats tile_exp(Floats x) {
    const Floats rounder = splat(0x1.8p23F);
    Floats bounded = maximum(splat(-EXP_LIMIT), x);
    Floats power = fused(bounded, splat((float)M_LOG2E), rounder) - rounder;
    /* The two constants add up to the logarithm of 2. */
    Floats rest = fused(power, splat(-0x1.7f7d1cp-20F), fused(power, splat(-0x1.62e4p-1F), bounded));
    Floats square = rest * rest;
    Floats higher = fused(fused(splat(0x1.0e4020p-7F), rest, splat(0x1.573e2ep-5F)), square,
                          fused(splat(0x1.555e66p-3F), rest, splat(0x1.fffdb6p-2F)));

    return finish_tile_exp(higher, square, splat(0x1.ffffecp-1F), rest, power);
}

INLINE void scale_floats(float *values, size_t n, float factor) {
    for (size_t i = 0; i < n; i += LANES)
        store_floats(values + i, load_floats(values + i) * factor);
}

INLINE float *output_of(const Attention *problem, size_t sequence, size_t token, size_t head) {
    return problem->outputs +
           ((sequence * problem->n_tokens + token) * problem->n_heads + head) * problem->value_size;
}

/* ggml divides the scale by the cap beforehand. */
INLINE float score_scale(const Attention *problem) {
    return problem->soft_cap != 0 ? problem->scale / problem->soft_cap : problem->scale;
}

__attribute__((noinline)) static Floats cap_softly(Floats scores, float cap) {
    for (int i = 0; i < LANES; i++)
        scores[i] = tanhf(scores[i]);
    return scores * cap;
}

/* A sink is a score that has no value. */
static void add_sink(const AttentionWork *work, uint32_t head, Softmax *softmax, float *values) {
    const Attention *problem = &work->problem;

    if (!problem->sinks)
        return;

    float sink = problem->sinks[head];
    if (sink > softmax->max) {
        float shrink = expf(softmax->max - sink);

        scale_floats(values, problem->value_size, shrink);
        *softmax = (Softmax){sink, work->chain.fuses_sink ? fmaf(softmax->sum, shrink, 1)
                                                          : softmax->sum * shrink + 1};
    } else {
        softmax->sum += expf(sink - softmax->max);
    }
}

static void finish_head(const AttentionWork *work, uint32_t head, Softmax softmax, float *values) {
    add_sink(work, head, &softmax, values);
    scale_floats(values, work->problem.value_size, softmax.sum == 0 ? 0 : 1 / softmax.sum);
}

INLINE Floats add_products(Floats earlier, float earlier_factor, Floats later, float later_factor,
                           bool fuses_earlier) {
    return fuses_earlier ? fused(earlier, splat(earlier_factor), later * later_factor)
                         : fused(later, splat(later_factor), earlier * earlier_factor);
}

static void merge_splits(const AttentionWork *work, uint32_t head) {
    size_t size = work->problem.value_size, first = (size_t)head * work->n_splits;
    float *outputs = output_of(&work->problem, 0, 0, head);
    Softmax total = {-INFINITY, 0};

    memset(outputs, 0, size * sizeof(float));
    for (size_t split = first; split < first + work->n_splits; split++) {
        Softmax own = work->split_softmaxes[split];

        if (own.sum == 0)
            continue;

        float max = fmaxf(total.max, own.max), earlier = expf(total.max - max), later = expf(own.max - max);
        for (size_t i = 0; i < size; i += LANES)
            store_floats(outputs + i, add_products(load_floats(outputs + i), earlier,
                                                   load_floats(work->split_values + split * size + i), later,
                                                   work->chain.fuses_earlier_values));
        total.sum =
            add_products(splat(total.sum), earlier, splat(own.sum), later, work->chain.fuses_earlier_sum)[0];
        total.max = max;
    }
    if (total.sum != 0)
        scale_floats(outputs, size, 1 / total.sum);
}
