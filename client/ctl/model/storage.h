/* Properties of the file system under a model that decide whether the daemon can read it, and how well. */
#pragma once

#include "client/formats/gguf_model.h"

/* This also works if the mount keeps the caller from reaching `path`. */
bool storage_is_fuse(const char *path);

/* Some file systems accept O_DIRECT and then read through the page cache all the same. Returns the reason if
 * that will happen to the experts of `file`, or NULL. */
const char *storage_why_buffered(const GgufFile *file);
