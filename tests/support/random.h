/* Seeded numbers, the same on every machine. */
#pragma once

#include <stdint.h>

static inline uint32_t random_below(uint64_t *state, uint64_t limit) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(((*state >> 32) * limit) >> 32);
}
