/* Quantises rows to the values of ggml's Q8_K, Q8_0, Q8_1, F16 and BF16, in the layouts of formats.h. */
#include <immintrin.h>
#include <math.h>

#include "client/kernels/formats.h"
#include "client/kernels/kernels.h"

#define MOST_QUANT 127
#define INFINITE 0x7F800000
/* Adding this leaves the nearest integer in a float's low bits. */
#define ROUNDER 0x1.8p23F
#define ROUNDED_ZERO (1 << 22)

/* The values must not be NaN. */
INLINE float largest(__m256 values) {
    __m128 v = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));

    v = _mm_max_ps(v, _mm_movehl_ps(v, v));
    return _mm_cvtss_f32(_mm_max_ss(v, _mm_movehdup_ps(v)));
}

/* Returns the first value of the greatest magnitude, and ignores NaN. */
INLINE float extreme(const float *from, int n) {
    __m256 highs[2] = {0}, lows[2] = {0};

    for (int i = 0; i < n; i += 16)
        for (int k = 0; k < 2; k++) {
            __m256 values = _mm256_loadu_ps(from + i + 8 * k);

            highs[k] = _mm256_max_ps(values, highs[k]);
            lows[k] = _mm256_min_ps(values, lows[k]);
        }

    float high = largest(_mm256_max_ps(highs[0], highs[1])), low = -largest(-_mm256_min_ps(lows[0], lows[1]));
    if (high != -low)
        return fabsf(low) > high ? low : high;
    for (int i = 0; i < n; i++)
        if (fabsf(from[i]) == high)
            return from[i];
    return 0;
}

INLINE __m256i round_eight(const float *from, float scale, bool once) {
    __m256 values = _mm256_loadu_ps(from), scales = _mm256_set1_ps(scale), rounder = _mm256_set1_ps(ROUNDER);

    values = once ? _mm256_fmadd_ps(values, scales, rounder) : _mm256_add_ps(values * scales, rounder);

    /* Only a NaN can exceed the limit. ggml takes its payload for a number, so that decides the quant. */
    __m256i fraction = _mm256_castps_si256(values) & _mm256_set1_epi32(2 * ROUNDED_ZERO - 1);
    return _mm256_min_epi32(fraction, _mm256_set1_epi32(ROUNDED_ZERO + MOST_QUANT)) & _mm256_set1_epi32(0xFF);
}

/* Stores a block's quants, and returns the sum of each four. */
INLINE __m256i quantise_block(const float *from, float scale, bool once, int8_t *to) {
    __m256i low = _mm256_packus_epi32(round_eight(from, scale, once), round_eight(from + 8, scale, once));
    __m256i high =
        _mm256_packus_epi32(round_eight(from + 16, scale, once), round_eight(from + 24, scale, once));
    __m256i quants = _mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high),
                                                 _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));

    _mm256_storeu_si256((__m256i *)to, quants);
    return _mm256_madd_epi16(_mm256_maddubs_epi16(_mm256_set1_epi8(1), quants), _mm256_set1_epi16(1));
}

INLINE void quantise_super_block(const float *from, bool once, InputSuperBlock *to) {
    float most = extreme(from, SUPER_BLOCK), scale = most != 0 ? -MOST_QUANT / most : 0;
    __m256i pairs[BLOCKS_PER_SUPER / 2];

    to->d = most != 0 ? 1 / scale : 0;
    for (int i = 0; i < BLOCKS_PER_SUPER; i += 2)
        pairs[i / 2] = _mm256_packs_epi32(
            quantise_block(from + i * BLOCK, scale, once, to->quants + i * BLOCK),
            quantise_block(from + (i + 1) * BLOCK, scale, once, to->quants + (i + 1) * BLOCK));

    /* The low half gets the sums of each block's first 16 quants, and the high half those of the rest. */
    __m256i sums =
        _mm256_hadd_epi16(_mm256_hadd_epi16(pairs[0], pairs[1]), _mm256_hadd_epi16(pairs[2], pairs[3]));
    __m128i first = _mm256_castsi256_si128(sums), second = _mm256_extracti128_si256(sums, 1);
    _mm_storeu_si128((__m128i *)to->sums16, _mm_unpacklo_epi16(first, second));
    _mm_storeu_si128((__m128i *)to->sums16 + 1, _mm_unpackhi_epi16(first, second));
    _mm_storeu_si128((__m128i *)to->sums32, _mm_add_epi16(first, second));
    for (int i = 0; i < BLOCKS_PER_SUPER; i++)
        to->centres[i] = (int16_t)(-Q4_K_CENTRE * to->sums32[i]);
}

INLINE float rounded_to_float16(float value) {
    return _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtps_ph(_mm_set_ss(value), 0)));
}

INLINE int total(__m256i values) {
    __m128i sums = _mm_add_epi32(_mm256_castsi256_si128(values), _mm256_extracti128_si256(values, 1));

    sums = _mm_hadd_epi32(sums, sums);
    return _mm_cvtsi128_si32(_mm_hadd_epi32(sums, sums));
}

static void quantise_blocks(const float *from, size_t n_blocks, Format format, InputBlock *to) {
    int bias = format.is_signed ? SIGN_BIAS : format.bias;
    BlockFactors *factors = (BlockFactors *)(to + n_blocks);

    for (size_t i = 0; i < n_blocks; i++, from += BLOCK) {
        float most = fabsf(extreme(from, BLOCK));
        __m256i sums = quantise_block(from, most != 0 ? MOST_QUANT / most : 0, false, to[i].quants);

        _mm256_storeu_si256((__m256i *)to[i].offsets, _mm256_mullo_epi32(sums, _mm256_set1_epi32(-bias)));
        factors[i].d = rounded_to_float16(most / MOST_QUANT);
        if (format.has_mins)
            factors[i].sum = rounded_to_float16(most / MOST_QUANT * (float)total(sums));
    }
}

static bool is_finite(const float *from, size_t n) {
    __m256i most = {0};

    for (size_t i = 0; i < n; i += 8)
        most = _mm256_max_epi32(most, _mm256_loadu_si256((const __m256i *)(from + i)) &
                                          _mm256_set1_epi32(INFINITE));
    return !_mm256_movemask_epi8(_mm256_cmpeq_epi32(most, _mm256_set1_epi32(INFINITE)));
}

/* A NaN is made quiet instead, since rounding could carry it into the sign. */
INLINE __m256i round_to_bfloat16(__m256 values) {
    __m256i bits = _mm256_castps_si256(values), odd = _mm256_srli_epi32(bits, 16) & _mm256_set1_epi32(1);
    __m256i rounded = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7FFF)));
    __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));

    return _mm256_srli_epi32(_mm256_blendv_epi8(rounded, bits | _mm256_set1_epi32(1 << 22), is_nan), 16);
}

static void round_floats(const KernelPlan *plan, const float *from, float *to) {
    for (size_t i = 0; i < plan->n_inputs; i += 8) {
        __m256 values = _mm256_loadu_ps(from + i);

        if (plan->type == F16 && !plan->rounds_less)
            values = _mm256_cvtph_ps(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
        if (plan->type == BF16) {
            __m256i words = round_to_bfloat16(values);

            _mm_storeu_si128(
                (__m128i *)(to + plan->n_inputs + i / 2),
                _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
            values = _mm256_castsi256_ps(_mm256_slli_epi32(words, 16));
        }
        _mm256_storeu_ps(to + i, values);
    }
}

bool quantise_x86(const KernelPlan *plan, const float *from, void *to) {
    Format format = format_of(plan->type);

    if (format.is_float) {
        round_floats(plan, from, to);
        return true;
    }
    if (!format.group) {
        quantise_blocks(from, plan->n_inputs / BLOCK, format, to);
        return is_finite(from, plan->n_inputs);
    }
    for (size_t i = 0; i < plan->n_inputs / SUPER_BLOCK; i++)
        quantise_super_block(from + i * SUPER_BLOCK, plan->rounds_less, (InputSuperBlock *)to + i);
    return true;
}
