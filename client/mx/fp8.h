/* E4M3 elements and E8M0 scales, one at a time. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define MX_BLOCK 32
#define SCALE_BLOCK 128
#define NEURON_TILE 512

/* By byte. fp8_init() fills them. */
extern float fp8_elements[256], fp8_scales[256];
void fp8_init(void);

/* Returns the block's scale. Its largest element lands in [128, 256]. */
uint8_t fp8_quantise_block(const float values[MX_BLOCK], uint8_t ret[MX_BLOCK]);

/* Where a packed row of `hidden` elements keeps the scale of element `h`. */
static inline size_t packed_scale_offset(size_t hidden, size_t h) {
    return hidden + 128 * (h / 2048) + 32 * (h % 512 / 128) + 4 * (h / 512 % 4) + h % 128 / 32;
}
