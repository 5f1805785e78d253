/* Units and arithmetic that any file may need. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <sys/param.h>

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)
#define CACHE_LINE 64
/* This is for bytes that are read once, from memory. The processor's own prefetching stops at every 4 KiB. */
#define PREFETCH_DISTANCE (2 * KIB)

#define N_ELEMENTS(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))
#define PRINTF_LIKE(format_at, arguments_at) __attribute__((format(printf, format_at, arguments_at)))
#define EXPORTED __attribute__((visibility("default")))

static inline uint64_t align_down(uint64_t value, uint64_t unit) {
    return value - value % unit;
}

static inline uint64_t align_up(uint64_t value, uint64_t unit) {
    return align_down(value + unit - 1, unit);
}

static inline uint64_t divide_up(uint64_t value, uint64_t divisor) {
    return (value + divisor - 1) / divisor;
}
