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

void upload_free(CatalogUpload *upload) {
    if (!upload)
        return;
    if (upload->checking) {
        upload->checked = NULL;
        return;
    }
    for (size_t i = 0; upload->sources && i < upload->catalog.n_files; i++)
        model_file_unref(upload->sources[i]);
    model_state_free(upload->state);
    free(upload->sources);
    free(upload->catalog.files);
    free(upload->catalog.groups);
    free(upload->catalog.extents);
    free(upload);
}

static int add_file(CatalogUpload *upload, int fd) {
    ModelFile *source = model_file_new(fd);

    if (!source)
        return fail_no_memory();
    if (upload->catalog.n_files == MAX_FILES ||
        !RESERVE(upload->sources, upload->sources_capacity, upload->catalog.n_files + 1)) {
        model_file_unref(source);
        return fail(E2BIG, "a model may have at most %d files", MAX_FILES);
    }
    upload->sources[upload->catalog.n_files++] = source;
    return 0;
}

static int add_groups(CatalogUpload *upload, const Wire__CatalogPiece *piece) {
    Catalog *catalog = &upload->catalog;

    if (catalog->n_groups + piece->n_groups > MAX_GROUPS)
        return fail(E2BIG, "a model may have at most %d groups", MAX_GROUPS);
    if (!RESERVE(catalog->groups, upload->groups_capacity, catalog->n_groups + piece->n_groups))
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

static int add_extents(CatalogUpload *upload, const Wire__CatalogPiece *piece) {
    Catalog *catalog = &upload->catalog;

    if (piece->n_offsets != piece->n_files || piece->n_lengths != piece->n_files)
        return fail(EINVAL, "a catalog's files, offsets and lengths differ in number");
    if (catalog->n_extents + piece->n_files > MAX_SLICES)
        return fail(E2BIG, "a model may have at most %zu slices", MAX_SLICES);
    if (!RESERVE(catalog->extents, upload->extents_capacity, catalog->n_extents + piece->n_files))
        return fail_no_memory();
    for (size_t i = 0; i < piece->n_files; i++) {
        if (!piece->lengths[i] || piece->lengths[i] > MAX_SLICE_BYTES)
            return fail(EINVAL, "slice %zu is empty or larger than 1 GiB", catalog->n_extents);
        catalog->extents[catalog->n_extents++] = (Extent){
            .offset = piece->offsets[i], .length = (uint32_t)piece->lengths[i], .file = piece->files[i]};
    }
    return 0;
}

int upload_add(CatalogUpload *upload, const Wire__CatalogPiece *piece, int fd) {
    int r = fd < 0 ? 0 : add_file(upload, fd);

    if (r == 0)
        r = add_groups(upload, piece);
    if (r == 0)
        r = add_extents(upload, piece);
    text_copy_plain(upload->name, sizeof(upload->name), piece->name);
    upload->passive = piece->passive;
    return r;
}

static int check(CatalogUpload *upload) {
    Catalog *catalog = &upload->catalog;

    if (!catalog->n_files || !catalog->n_groups)
        return fail(EINVAL, "a catalog needs a file and a group");
    if (groups_number(catalog->groups, catalog->n_groups) != catalog->n_extents)
        return fail(EINVAL, "a catalog's %zu extents do not match its groups", catalog->n_extents);

    catalog->files = calloc(catalog->n_files, sizeof(FileIdentity));
    if (!catalog->files)
        return fail_no_memory();
    for (size_t i = 0; i < catalog->n_files; i++) {
        int r = model_file_inspect(upload->sources[i]);
        if (r < 0)
            return r;
    }
    for (size_t i = 0; i < catalog->n_extents; i++) {
        const Extent *extent = &catalog->extents[i];
        uint64_t size = extent->file < catalog->n_files ? upload->sources[extent->file]->facts.size : 0;

        if (extent->offset > size || extent->length > size - extent->offset)
            return fail(ERANGE, "slice %zu lies outside file %" PRIu32 ", which has %" PRIu64 " bytes", i,
                        extent->file, size);
    }
    return 0;
}

static void hash_sample(XXH3_state_t *hash, const ModelFile *source, uint64_t offset, size_t length) {
    _Alignas(4096) char bytes[HEADER_SAMPLE + 4096];
    size_t skew = offset % 4096,
           n = model_file_peek(source, bytes, align_up(skew + length, 4096), offset - skew);

    XXH3_128bits_update(hash, bytes + skew, MIN(n - MIN(n, skew), length));
}

/* Of the layout, the sizes and the headers, and of a few slices, which tell fine-tunes apart. The daemon
 * computes it, so that nobody can claim a model that they cannot read. */
static int open_state(CatalogUpload *upload) {
    const Catalog *catalog = &upload->catalog;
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
        XXH3_128bits_update(hash, &upload->sources[i]->facts.size, sizeof(uint64_t));
        hash_sample(hash, upload->sources[i], 0, HEADER_SAMPLE);
    }
    for (size_t i = 0; i < SLICES_SAMPLED; i++) {
        const Extent *extent = &catalog->extents[i * catalog->n_extents / SLICES_SAMPLED];

        hash_sample(hash, upload->sources[extent->file], extent->offset, MIN(extent->length, SLICE_SAMPLE));
    }

    XXH128_hash_t digest = XXH3_128bits_digest(hash);
    XXH3_freeState(hash);
    snprintf(fingerprint, sizeof(fingerprint), "%016" PRIx64 "%016" PRIx64, digest.high64, digest.low64);
    upload->state = model_state_new(catalog, fingerprint, upload->name);
    if (!upload->state)
        return fail_no_memory();
    model_state_load(upload->state);
    return 0;
}

static void check_on_worker(Job *job) {
    CatalogUpload *upload = CONTAINER_OF(job, CatalogUpload, job);

    upload->result = check(upload);
    if (upload->result == 0)
        upload->result = open_state(upload);
    text_copy_plain(upload->cause, sizeof(upload->cause), error_text());
}

static void check_finished(Job *job) {
    CatalogUpload *upload = CONTAINER_OF(job, CatalogUpload, job);

    upload->checking = false;
    for (size_t i = 0; upload->result == 0 && i < upload->catalog.n_files; i++) {
        KnownFile *known = upload->sources[i]->known = identity_open(&upload->sources[i]->facts);

        if (known)
            upload->catalog.files[i] = (FileIdentity){known->id, known->version};
        else
            upload->result = -ENOMEM;
    }
    if (upload->checked)
        upload->checked(upload, upload->owner);
    else
        upload_free(upload);
}

void upload_check(CatalogUpload *upload, void (*checked)(CatalogUpload *upload, void *owner), void *owner) {
    upload->checking = true;
    upload->checked = checked;
    upload->owner = owner;
    upload->job = (Job){.run = check_on_worker, .done = check_finished};
    workers_submit(&upload->job);
}
