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
} ModelFile;

/* Takes `fd`, even on failure. */
ModelFile *model_file_new(int fd);
ModelFile *model_file_ref(ModelFile *source);
void model_file_unref(ModelFile *source);

/* Checks that it is a readable regular file, and turns on O_DIRECT if it can. May stall. */
int model_file_inspect(ModelFile *source);
/* Reads what it can, with everything aligned to a page, before any Read uses the source. May stall. */
size_t model_file_peek(const ModelFile *source, void *to, size_t length, uint64_t offset);
