/* What remains to do for a head after its positions: the sink, the merge of chunks, and the division. */
#pragma once

#include "client/kernels/attention/floats.h"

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

static void merge_chunks(const AttentionWork *work, uint32_t head) {
    size_t size = work->problem.value_size, first = (size_t)head * work->n_chunks;
    float *outputs = output_of(&work->problem, 0, 0, head);
    Softmax total = {-INFINITY, 0};

    memset(outputs, 0, size * sizeof(float));
    for (size_t chunk = first; chunk < first + work->n_chunks; chunk++) {
        Softmax own = work->chunk_softmaxes[chunk];

        if (own.sum == 0)
            continue;

        float max = fmaxf(total.max, own.max), earlier = expf(total.max - max), later = expf(own.max - max);
        for (size_t i = 0; i < size; i += LANES)
            store_floats(outputs + i, add_products(load_floats(outputs + i), earlier,
                                                   load_floats(work->chunk_values + chunk * size + i), later,
                                                   work->chain.fuses_earlier_values));
        total.sum =
            add_products(splat(total.sum), earlier, splat(own.sum), later, work->chain.fuses_earlier_sum)[0];
        total.max = max;
    }
    if (total.sum != 0)
        scale_floats(outputs, size, 1 / total.sum);
}
