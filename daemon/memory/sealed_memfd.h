/* Memory that the daemon writes and clients can only read: a sparse memfd, sealed at its size. */
#pragma once

#include <stddef.h>

typedef struct {
    char *bytes; /* NULL until made */
    size_t size;
    int fd; /* read-only, to hand out */
} SealedMemfd;

int sealed_memfd_init(SealedMemfd *shared, const char *name, size_t size);
void sealed_memfd_deinit(SealedMemfd *shared);
