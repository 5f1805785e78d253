#include "client/lib/slice_hashes.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "client/lib/client.h"
#include "client/lib/extent_hash.h"

typedef struct SliceHash {
    uint64_t hash, fresh_hash;
    uint64_t version;    /* of the files when the hash was taken, or 0 if it never was */
    uint64_t generation; /* request_generation() at its last use */
    uint64_t token;      /* the last that used it */
    enum { HASH_KNOWN, HASH_NEEDED, HASH_TAKEN } state;
    bool is_copied;
} SliceHash;

void slice_hashes_deinit(SliceHashes *hashes) {
    free(hashes->entries);
}

static uint32_t number_of(const SliceHashes *hashes, const expertd_slice *slice) {
    const expertd_model *model = hashes->model;

    return catalog_slice(&model->catalog->groups[model->client->request.group], slice->part, slice->expert);
}

bool slice_hashes_hold(SliceHashes *hashes, const expertd_slice *slice) {
    expertd_catalog *catalog = hashes->model->catalog;
    uint32_t number = number_of(hashes, slice);
    uint64_t generation = request_generation(hashes->model, slice);
    SliceHash *entry = &hashes->entries[number];

    /* A write moves the file's times before its bytes, so a look after a read shows if that got any of them.
     * A mapped slice is read later than any look, so the token's end must show that. */
    bool is_known = entry->version == hashes->version &&
                    ((generation && generation == entry->generation) || hashes->model->is_mapped ||
                     file_watch_is_at(&catalog->watch, catalog->extents[number].file, hashes->version));
    entry->state = is_known ? HASH_KNOWN : HASH_NEEDED;
    return !is_known;
}

void slice_hashes_take(SliceHashes *hashes, const expertd_slice *slice) {
    uint32_t number = number_of(hashes, slice);
    SliceHash *entry = &hashes->entries[number];

    entry->fresh_hash = extent_hash_of(slice->data, &hashes->model->catalog->extents[number]);
    entry->state = HASH_TAKEN;
}

int slice_hashes_release(SliceHashes *hashes, const expertd_slice *slice, bool is_copied) {
    SliceHash *entry = &hashes->entries[number_of(hashes, slice)];
    uint64_t generation = request_generation(hashes->model, slice);
    int r = expertd_release(hashes->model, slice);

    if (r < 0)
        return r;
    if (entry->state == HASH_TAKEN) {
        bool differs = entry->version && entry->fresh_hash != entry->hash;

        hashes->has_new_bytes |= differs;
        hashes->is_mixed |= differs && entry->token == hashes->token;
        hashes->has_stale_copy |= differs && entry->is_copied;
        entry->hash = entry->fresh_hash;
        entry->version = hashes->version;
    }
    /* A mapped file can change while its slice is being used. */
    hashes->is_old &= entry->state == HASH_KNOWN && generation;
    entry->generation = generation;
    entry->token = hashes->token;
    entry->is_copied |= is_copied;
    return 0;
}

/* Returns 1 if the files have the bytes of every slice that has been copied, or else that the token used. */
static int compare_with_files(const SliceHashes *hashes, bool copies) {
    const expertd_catalog *catalog = hashes->model->catalog;
    ExtentHash *items = calloc(catalog->n_extents, sizeof(*items));
    uint64_t difference = 0;
    size_t n = 0;

    if (!items)
        return fail_no_memory();
    for (size_t i = 0; i < catalog->n_extents; i++)
        if (copies ? hashes->entries[i].is_copied : hashes->entries[i].token == hashes->token) {
            items[n++] = (ExtentHash){&catalog->files[catalog->extents[i].file], catalog->extents[i]};
            difference += hashes->entries[i].hash;
        }

    int r = extent_hashes_read(items, n, true);
    while (n)
        difference -= items[--n].hash;
    free(items);
    return r < 0 ? r : !difference;
}

static int fail_for_stale_copy(const SliceHashes *hashes) {
    return fail(ESTALE, "experts of %s were rewritten while the GPU had copies of them; load it again",
                hashes->model->catalog->name);
}

int slice_hashes_begin_token(SliceHashes *hashes, expertd_model *model) {
    uint64_t version = 0;
    int r = file_watch_settle(&model->catalog->watch, &version);

    if (r < 0)
        return r;
    if (!hashes->entries && !(hashes->entries = calloc(model->catalog->n_extents, sizeof(SliceHash))))
        return fail_no_memory();
    hashes->model = model;
    hashes->is_restless = r;
    if (hashes->token && version != hashes->version && (r = compare_with_files(hashes, true)) <= 0)
        return r < 0 ? r : fail_for_stale_copy(hashes);
    hashes->token++;
    hashes->version = version;
    hashes->is_old = true;
    hashes->has_new_bytes = hashes->is_mixed = false;
    return 0;
}

int slice_hashes_end_token(SliceHashes *hashes) {
    FileWatch *watch = &hashes->model->catalog->watch;
    uint64_t version = 0;
    int r = file_watch_settle(watch, &version);

    if (r < 0 || hashes->has_stale_copy)
        return r < 0 ? r : fail_for_stale_copy(hashes);

    /* Restless files whose experts change are half old and half new, whatever a comparison shows. */
    bool is_half_written = (hashes->is_restless || r) && hashes->has_new_bytes && version != hashes->version;
    watch->awaits_rest |= is_half_written;
    if (is_half_written || hashes->is_mixed)
        r = 0;
    else
        r = version == hashes->version || hashes->is_old ? 1 : compare_with_files(hashes, false);
    if (r != 0)
        return MIN(r, 0);
    return fail(EAGAIN, "experts of %s were rewritten in the middle of a token, so that token fails",
                hashes->model->catalog->name);
}
