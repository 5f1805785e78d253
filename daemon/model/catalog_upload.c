#include "daemon/model/catalog_upload.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

#include "base/array.h"
#include "base/error.h"
#include "base/text.h"
#include "daemon/model/state_files.h"

#define HEADER_SAMPLE (64 * KIB)
#define SLICE_SAMPLE (4 * KIB)
#define SLICES_SAMPLED 4

void draft_free(Draft *draft) {
    if (!draft)
        return;
    if (draft->checking) {
        draft->checked = NULL;
        return;
    }
    for (size_t i = 0; draft->sources && i < draft->catalog.n_files; i++)
        source_unref(draft->sources[i]);
    dossier_free(draft->dossier);
    free(draft->sources);
    free(draft->catalog.files);
    free(draft->catalog.groups);
    free(draft->catalog.extents);
    free(draft);
}

static int add_file(Draft *draft, int fd) {
    Source *source = source_new(fd);

    if (!source)
        return fail_no_memory();
    if (draft->catalog.n_files == MAX_FILES ||
        !RESERVE(draft->sources, draft->sources_capacity, draft->catalog.n_files + 1)) {
        source_unref(source);
        return fail(E2BIG, "a model may have at most %d files", MAX_FILES);
    }
    draft->sources[draft->catalog.n_files++] = source;
    return 0;
}

static int add_groups(Draft *draft, const Wire__CatalogPiece *piece) {
    Catalog *catalog = &draft->catalog;

    if (catalog->n_groups + piece->n_groups > MAX_GROUPS)
        return fail(E2BIG, "a model may have at most %d groups", MAX_GROUPS);
    if (!RESERVE(catalog->groups, draft->groups_capacity, catalog->n_groups + piece->n_groups))
        return fail_no_memory();
    for (size_t i = 0; i < piece->n_groups; i++) {
        const Wire__Group *group = piece->groups[i];

        if (!group->n_experts || group->n_experts > MAX_EXPERTS || !group->n_parts ||
            group->n_parts > MAX_PARTS)
            return fail(EINVAL, "a group needs 1 to %d experts of 1 to %d parts", MAX_EXPERTS, MAX_PARTS);
        catalog->groups[catalog->n_groups++] =
            (Group){.layer = group->layer, .n_experts = group->n_experts, .n_parts = group->n_parts};
    }
    return 0;
}

static int add_extents(Draft *draft, const Wire__CatalogPiece *piece) {
    Catalog *catalog = &draft->catalog;

    if (piece->n_offsets != piece->n_files || piece->n_lengths != piece->n_files)
        return fail(EINVAL, "a catalog's files, offsets and lengths differ in number");
    if (catalog->n_extents + piece->n_files > MAX_SLICES)
        return fail(E2BIG, "a model may have at most %zu slices", MAX_SLICES);
    if (!RESERVE(catalog->extents, draft->extents_capacity, catalog->n_extents + piece->n_files))
        return fail_no_memory();
    for (size_t i = 0; i < piece->n_files; i++) {
        if (!piece->lengths[i] || piece->lengths[i] > MAX_SLICE_BYTES)
            return fail(EINVAL, "slice %zu is empty or larger than 1 GiB", catalog->n_extents);
        catalog->extents[catalog->n_extents++] = (Extent){
            .offset = piece->offsets[i], .length = (uint32_t)piece->lengths[i], .file = piece->files[i]};
    }
    return 0;
}

int draft_add(Draft *draft, const Wire__CatalogPiece *piece, int fd) {
    int r = fd < 0 ? 0 : add_file(draft, fd);

    if (r == 0)
        r = add_groups(draft, piece);
    if (r == 0)
        r = add_extents(draft, piece);
    text_copy_plain(draft->name, sizeof(draft->name), piece->name);
    draft->passive = piece->passive;
    return r;
}

static int check(Draft *draft) {
    Catalog *catalog = &draft->catalog;

    if (!catalog->n_files || !catalog->n_groups)
        return fail(EINVAL, "a catalog needs a file and a group");
    if (groups_number(catalog->groups, catalog->n_groups) != catalog->n_extents)
        return fail(EINVAL, "a catalog's %zu extents do not match its groups", catalog->n_extents);

    catalog->files = calloc(catalog->n_files, sizeof(FileIdentity));
    if (!catalog->files)
        return fail_no_memory();
    for (size_t i = 0; i < catalog->n_files; i++) {
        int r = source_inspect(draft->sources[i]);
        if (r < 0)
            return r;
    }
    for (size_t i = 0; i < catalog->n_extents; i++) {
        const Extent *extent = &catalog->extents[i];
        uint64_t size = extent->file < catalog->n_files ? draft->sources[extent->file]->facts.size : 0;

        if (extent->offset > size || extent->length > size - extent->offset)
            return fail(ERANGE, "slice %zu lies outside file %" PRIu32 ", which has %" PRIu64 " bytes", i,
                        extent->file, size);
    }
    return 0;
}

static void hash_sample(XXH3_state_t *hash, const Source *source, uint64_t offset, size_t length) {
    _Alignas(4096) char bytes[HEADER_SAMPLE + 4096];
    size_t skew = offset % 4096, n = source_peek(source, bytes, align_up(skew + length, 4096), offset - skew);

    XXH3_128bits_update(hash, bytes + skew, MIN(n - MIN(n, skew), length));
}

/* Of the layout, the sizes and the headers, and of a few slices, which tell fine-tunes apart. The daemon
 * computes it, so that nobody can claim a model that they cannot read. */
static int open_dossier(Draft *draft) {
    const Catalog *catalog = &draft->catalog;
    XXH3_state_t *hash = XXH3_createState();
    char fingerprint[FINGERPRINT_SIZE];

    if (!hash)
        return fail_no_memory();
    XXH3_128bits_reset(hash);
    for (const Group *group = catalog->groups; group < catalog->groups + catalog->n_groups; group++)
        XXH3_128bits_update(hash, (uint32_t[]){group->layer, group->n_experts, group->n_parts},
                            3 * sizeof(uint32_t));
    for (const Extent *extent = catalog->extents; extent < catalog->extents + catalog->n_extents; extent++)
        XXH3_128bits_update(hash, (uint64_t[]){extent->file, extent->offset, extent->length},
                            3 * sizeof(uint64_t));
    for (size_t i = 0; i < catalog->n_files; i++) {
        XXH3_128bits_update(hash, &draft->sources[i]->facts.size, sizeof(uint64_t));
        hash_sample(hash, draft->sources[i], 0, HEADER_SAMPLE);
    }
    for (size_t i = 0; i < SLICES_SAMPLED; i++) {
        const Extent *extent = &catalog->extents[i * catalog->n_extents / SLICES_SAMPLED];

        hash_sample(hash, draft->sources[extent->file], extent->offset, MIN(extent->length, SLICE_SAMPLE));
    }

    XXH128_hash_t digest = XXH3_128bits_digest(hash);
    XXH3_freeState(hash);
    snprintf(fingerprint, sizeof(fingerprint), "%016" PRIx64 "%016" PRIx64, digest.high64, digest.low64);
    draft->dossier = dossier_new(catalog, fingerprint, draft->name);
    if (!draft->dossier)
        return fail_no_memory();
    dossier_load(draft->dossier);
    return 0;
}

static void check_on_worker(Job *job) {
    Draft *draft = CONTAINER_OF(job, Draft, job);

    draft->result = check(draft);
    if (draft->result == 0)
        draft->result = open_dossier(draft);
    text_copy_plain(draft->cause, sizeof(draft->cause), error_text());
}

static void check_finished(Job *job) {
    Draft *draft = CONTAINER_OF(job, Draft, job);

    draft->checking = false;
    for (size_t i = 0; draft->result == 0 && i < draft->catalog.n_files; i++) {
        KnownFile *known = draft->sources[i]->known = identity_open(&draft->sources[i]->facts);

        if (known)
            draft->catalog.files[i] = (FileIdentity){known->id, known->version};
        else
            draft->result = -ENOMEM;
    }
    if (draft->checked)
        draft->checked(draft, draft->owner);
    else
        draft_free(draft);
}

void draft_check(Draft *draft, void (*checked)(Draft *draft, void *owner), void *owner) {
    draft->checking = true;
    draft->checked = checked;
    draft->owner = owner;
    draft->job = (Job){.run = check_on_worker, .done = check_finished};
    workers_submit(&draft->job);
}
