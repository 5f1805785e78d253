#include "base/array.h"

#include <stdlib.h>
#include <string.h>

#include "base/macros.h"

bool array_reserve(void *array, size_t *capacity, size_t wanted, size_t element_size) {
    void *elements;

    if (wanted <= *capacity)
        return true;

    size_t grown = MAX(wanted, *capacity + *capacity / 2);
    memcpy(&elements, array, sizeof(elements));
    elements = reallocarray(elements, grown, element_size);
    if (!elements)
        return false;
    memcpy(array, &elements, sizeof(elements));
    *capacity = grown;
    return true;
}

static int compare_descending(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;

    return (a < b) - (a > b);
}

void sort_descending(double *values, size_t n) {
    qsort(values, n, sizeof(*values), compare_descending);
}

void *scratch_reserve(Scratch *scratch, size_t size) {
    if (size > scratch->size || !scratch->bytes) {
        free(scratch->bytes);
        size += CACHE_LINE - size % CACHE_LINE;
        scratch->bytes = aligned_alloc(CACHE_LINE, size);
        scratch->size = size;
    }
    return scratch->bytes;
}

void scratch_deinit(Scratch *scratch) {
    free(scratch->bytes);
    *scratch = (Scratch){0};
}
