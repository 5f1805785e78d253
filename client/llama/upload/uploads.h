/* Serves one backend's uploads of experts from the arena.
 *
 * llama.cpp uploads a layer's experts in many calls, one for each run of neighbours. Served one by one, they
 * would leave the drive's queue nearly empty. So they are only recorded, and are all carried out when the
 * backend next computes or synchronises. One request then names them all, with the layer's later matrices as
 * further stages. A slice's copy goes to the GPU only if the slice was not replaced meanwhile. */
#pragma once

#include "client/llama/compute/session.h"
#include "client/llama/model/registry.h"
#include "client/llama/upload/staging.h"

typedef struct {
    Staging staging;
    struct Copy *copies;
    size_t n_copies, capacity;
    HeldSlices held;
    SliceHashes *hashes; /* of the held slices */

    bool has_failed;
    bool is_cache_spoilt; /* llama.cpp believes that its cache in VRAM has experts which never got there. */
    char cause[512];
} Uploads;

void uploads_init(Uploads *uploads, Gpu gpu);

/* Records the scheduler's decision to compute this matrix of a batch on a GPU. */
void uploads_expect(const MappedTensor *weights, uint32_t n_tokens);

/* Returns false, and does nothing, unless the bytes at `data` are paged experts. */
bool uploads_record(Uploads *uploads, Tensor *to, const void *data, size_t offset, size_t size);
void uploads_flush(Uploads *uploads);
/* Returns an error if the backend must not compute, because an upload has failed. */
int uploads_take_result(Uploads *uploads);
void uploads_deinit(Uploads *uploads);
