/* A hash of each slice that has been used, for an engine that cannot compute a token twice.
 *
 * A graph overwrites its inputs, and a recurrent layer its state, so llama.cpp cannot. It must know instead
 * whether a token mixed old and new experts. So a slice is hashed at its first use, and again after a change
 * to the files. A token that a change has interrupted stands if it used only bytes from before the change, or
 * only bytes that the files still have. So `touch`, an append or an edit of the header never fails one. */
#pragma once

#include <stdbool.h>

#include "client/lib/include/expertd.h"

/* It starts zeroed, and is for one model, whose catalog must be watched. The client's thread owns it. */
typedef struct {
    expertd_model *model;
    struct SliceHash *entries; /* by slice */
    uint64_t token, version;
    bool is_restless;    /* The files were, when the token began. */
    bool is_old;         /* The token has used only bytes that are known to be of its version. */
    bool has_new_bytes;  /* It has used a slice that differs from its last hash. */
    bool is_mixed;       /* It has used two forms of one slice. */
    bool has_stale_copy; /* The same for a slice that has been copied. */
} SliceHashes;

void slice_hashes_deinit(SliceHashes *hashes);

/* These two return -ESTALE if the model is lost, and -EBADF if its files are out of reach. The second returns
 * -EAGAIN if the token must be discarded. */
int slice_hashes_begin_token(SliceHashes *hashes, expertd_model *model);
int slice_hashes_end_token(SliceHashes *hashes);

/* A slice that is held goes through these three in order, unless the first says that it needs no hash. */

/* Returns whether the slice needs a hash. */
bool slice_hashes_hold(SliceHashes *hashes, const expertd_slice *slice);
/* Takes that hash, before the slice is used. Several threads may do so at once, for different slices. */
void slice_hashes_take(SliceHashes *hashes, const expertd_slice *slice);
/* Calls expertd_release(). `is_copied` says that a copy of the slice outlasts the token, as in VRAM. The
 * model is lost if such a slice changes. */
int slice_hashes_release(SliceHashes *hashes, const expertd_slice *slice, bool is_copied);
