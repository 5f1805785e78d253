/* A model file, as one client opened it. Reads for a client go through that client's own descriptors, so it
 * can load only what it can read, and the daemon keeps no file open that no client uses. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "daemon/io/identity.h"

typedef struct {
    int fd;
    unsigned n_refs;
    bool direct; /* bypasses the page cache */
    FileFacts facts;
    KnownFile *known; /* NULL until it has been inspected */
} Source;

/* Takes `fd`, even on failure. */
Source *source_new(int fd);
Source *source_ref(Source *source);
void source_unref(Source *source);

/* Checks that it is a readable regular file, and turns on O_DIRECT if it can. May stall. */
int source_inspect(Source *source);
/* Reads what it can, with everything aligned to a page, before any Read uses the source. May stall. */
size_t source_peek(const Source *source, void *to, size_t length, uint64_t offset);
