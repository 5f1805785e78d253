#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Grows *array, geometrically, to hold `wanted` elements. False, with the array intact, when out of memory.
 */
bool array_reserve(void *array, size_t *capacity, size_t wanted, size_t element_size);

/* NOLINTNEXTLINE(bugprone-sizeof-expression): the elements may be pointers. */
#define RESERVE(array, capacity, wanted)                                                                     \
    array_reserve(&(array), &(capacity), (wanted), sizeof(__typeof__(*(array))))
