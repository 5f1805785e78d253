/* Memory that grows. Its user owns the pointer and the length, and growing may move the contents. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Grows *array, geometrically, to hold `wanted` elements. False, with the array intact, when out of memory.
 */
bool array_reserve(void *array, size_t *capacity, size_t wanted, size_t element_size);

/* NOLINTNEXTLINE(bugprone-sizeof-expression): the elements may be pointers. */
#define RESERVE(array, capacity, wanted)                                                                     \
    array_reserve(&(array), &(capacity), (wanted), sizeof(__typeof__(*(array))))

void sort_descending(double *values, size_t n);

/* Memory that is used again and again for data of varying size. */
typedef struct {
    void *bytes;
    size_t size;
} Scratch;

/* At least `size` bytes at a cache line's start, or NULL. The contents survive only if they were enough. */
void *scratch_reserve(Scratch *scratch, size_t size);
void scratch_deinit(Scratch *scratch);
