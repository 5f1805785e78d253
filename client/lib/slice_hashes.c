#include "client/lib/slice_hashes.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "client/lib/client.h"

typedef struct LedgerEntry {
    uint64_t hash, fresh_hash;
    uint64_t version;    /* of the files when the hash was taken, or 0 if it never was */
    uint64_t generation; /* request_generation() at its last use */
    uint64_t token;      /* the last that used it */
    enum { HASH_KNOWN, HASH_NEEDED, HASH_TAKEN } state;
    bool is_copied;
} LedgerEntry;

void ledger_deinit(Ledger *ledger) {
    free(ledger->entries);
}

static uint32_t number_of(const Ledger *ledger, const expertd_slice *slice) {
    const expertd_model *model = ledger->model;

    return catalog_slice(&model->catalog->groups[model->client->request.group], slice->part, slice->expert);
}

bool ledger_hold(Ledger *ledger, const expertd_slice *slice) {
    expertd_catalog *catalog = ledger->model->catalog;
    uint32_t number = number_of(ledger, slice);
    uint64_t generation = request_generation(ledger->model, slice);
    LedgerEntry *entry = &ledger->entries[number];

    /* A write moves the file's times before its bytes, so a look after a read shows if that got any of them.
     * A mapped slice is read later than any look, so the token's end must show that. */
    bool is_known = entry->version == ledger->version &&
                    ((generation && generation == entry->generation) || ledger->model->is_mapped ||
                     file_watch_is_at(&catalog->watch, catalog->extents[number].file, ledger->version));
    entry->state = is_known ? HASH_KNOWN : HASH_NEEDED;
    return !is_known;
}

void ledger_hash(Ledger *ledger, const expertd_slice *slice) {
    uint32_t number = number_of(ledger, slice);
    LedgerEntry *entry = &ledger->entries[number];

    entry->fresh_hash = extent_hash_of(slice->data, &ledger->model->catalog->extents[number]);
    entry->state = HASH_TAKEN;
}

int ledger_release(Ledger *ledger, const expertd_slice *slice, bool is_copied) {
    LedgerEntry *entry = &ledger->entries[number_of(ledger, slice)];
    uint64_t generation = request_generation(ledger->model, slice);
    int r = expertd_release(ledger->model, slice);

    if (r < 0)
        return r;
    if (entry->state == HASH_TAKEN) {
        bool differs = entry->version && entry->fresh_hash != entry->hash;

        ledger->has_new_bytes |= differs;
        ledger->is_mixed |= differs && entry->token == ledger->token;
        ledger->has_stale_copy |= differs && entry->is_copied;
        entry->hash = entry->fresh_hash;
        entry->version = ledger->version;
    }
    /* A mapped file can change while its slice is being used. */
    ledger->is_old &= entry->state == HASH_KNOWN && generation;
    entry->generation = generation;
    entry->token = ledger->token;
    entry->is_copied |= is_copied;
    return 0;
}

/* Returns 1 if the files have the bytes of every slice that has been copied, or else that the token used. */
static int compare_with_files(const Ledger *ledger, bool copies) {
    const expertd_catalog *catalog = ledger->model->catalog;
    ExtentHash *items = calloc(catalog->n_extents, sizeof(*items));
    uint64_t difference = 0;
    size_t n = 0;

    if (!items)
        return fail_no_memory();
    for (size_t i = 0; i < catalog->n_extents; i++)
        if (copies ? ledger->entries[i].is_copied : ledger->entries[i].token == ledger->token) {
            items[n++] = (ExtentHash){&catalog->files[catalog->extents[i].file], catalog->extents[i]};
            difference += ledger->entries[i].hash;
        }

    int r = extent_hashes_read(items, n, true);
    while (n)
        difference -= items[--n].hash;
    free(items);
    return r < 0 ? r : !difference;
}

static int fail_for_stale_copy(const Ledger *ledger) {
    return fail(ESTALE, "experts of %s were rewritten while the GPU had copies of them; load it again",
                ledger->model->catalog->name);
}

int ledger_begin_token(Ledger *ledger, expertd_model *model) {
    uint64_t version = 0;
    int r = file_watch_settle(&model->catalog->watch, &version);

    if (r < 0)
        return r;
    if (!ledger->entries && !(ledger->entries = calloc(model->catalog->n_extents, sizeof(LedgerEntry))))
        return fail_no_memory();
    ledger->model = model;
    ledger->is_restless = r;
    if (ledger->token && version != ledger->version && (r = compare_with_files(ledger, true)) <= 0)
        return r < 0 ? r : fail_for_stale_copy(ledger);
    ledger->token++;
    ledger->version = version;
    ledger->is_old = true;
    ledger->has_new_bytes = ledger->is_mixed = false;
    return 0;
}

int ledger_end_token(Ledger *ledger) {
    FileWatch *watch = &ledger->model->catalog->watch;
    uint64_t version = 0;
    int r = file_watch_settle(watch, &version);

    if (r < 0 || ledger->has_stale_copy)
        return r < 0 ? r : fail_for_stale_copy(ledger);

    /* Restless files whose experts change are half old and half new, whatever a comparison shows. */
    bool is_half_written = (ledger->is_restless || r) && ledger->has_new_bytes && version != ledger->version;
    watch->awaits_rest |= is_half_written;
    if (is_half_written || ledger->is_mixed)
        r = 0;
    else
        r = version == ledger->version || ledger->is_old ? 1 : compare_with_files(ledger, false);
    if (r != 0)
        return MIN(r, 0);
    return fail(EAGAIN, "experts of %s were rewritten in the middle of a token, so that token fails",
                ledger->model->catalog->name);
}
