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
