/* The name under which a model's profile and pins are filed. It is a hash of the layout, of the files' sizes
 * and headers, and of the starts of a few slices, so it follows a file that is moved or copied. Two
 * fine-tunes may share one, so it never decides whether bytes are shared.
 *
 * The daemon computes it, so that nobody can claim a model that they cannot read. Stored files depend on
 * every detail of it. */
#pragma once

#include "cache/cache.h"
#include "daemon/io/model_file.h"

typedef struct {
    char text[33];
} Fingerprint;

/* It reads the files, so it is for workers. It fails if they cannot be read. */
int fingerprint_compute(const Layout *layout, ModelFile *const *files, Fingerprint *ret);
