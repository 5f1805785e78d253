/* What the tests of the kernels share. They compare with the CPU backend of ggml that $GGML_CPU names, or
 * with the linked one if that is "-". */
#pragma once

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/macros.h"
#include "client/kernels/kernels.h"
#include "tests/kernels/live_ggml.h"
#include "tests/support/unit.h"

#define PAGE (4 * KIB)
#define PICK(random, choices) (choices)[random_below(random, N_ELEMENTS(choices))]

static inline LiveGgml open_backend(void) {
    const char *library = getenv("GGML_CPU");

    if (!kernel_isa())
        skip();
    assert_non_null(library);
    return live_ggml_open(library && strcmp(library, "-") != 0 ? library : NULL, 1);
}

/* Memory that ends at a page which faults, since the kernels are not built with the sanitizers. */
typedef struct {
    uint8_t *mapping;
    size_t length;
    void *bytes;
} Guarded;

static inline Guarded guarded_new(size_t size) {
    size_t length = align_up(size, PAGE) + 2 * PAGE;
    uint8_t *mapping = mmap(NULL, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    assert_int_equal(mprotect(mapping + PAGE, length - 2 * PAGE, PROT_READ | PROT_WRITE), 0);
    return (Guarded){mapping, length, mapping + length - PAGE - size};
}

static inline void guarded_free(Guarded guarded) {
    munmap(guarded.mapping, guarded.length);
}
