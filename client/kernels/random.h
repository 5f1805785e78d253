/* The trials' data, which is the same in every run. */
#pragma once

#include <stdint.h>

static inline uint32_t trial_random(uint64_t *state) {
    *state = *state * 6364136223846793005 + 1442695040888963407;
    return (uint32_t)(*state >> 32);
}
