#include "client/lib/catalog.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/array.h"
#include "base/error.h"
#include "base/text.h"

int expertd_catalog_new(const char *name, expertd_catalog **ret) {
    if (!name || !ret)
        return fail_null_argument();

    expertd_catalog *catalog = calloc(1, sizeof(*catalog));
    if (!catalog)
        return fail_no_memory();
    catalog->n_refs = 1;
    catalog->sealing = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    text_copy_plain(catalog->name, sizeof(catalog->name), name);
    *ret = catalog;
    return 0;
}

void expertd_catalog_unref(expertd_catalog *catalog) {
    if (!catalog || atomic_fetch_sub(&catalog->n_refs, 1) > 1)
        return;
    file_view_deinit(&catalog->view);
    for (size_t f = 0; f < catalog->n_files; f++)
        weights_file_close(&catalog->files[f]);
    for (size_t g = 0; g < catalog->n_groups; g++)
        for (size_t p = 0; p < catalog->groups[g].n_parts; p++)
            free(catalog->groups[g].part_names[p]);
    file_watch_deinit(&catalog->watch);
    free(catalog->files);
    free(catalog->groups);
    free(catalog->extents);
    free(catalog);
}

static int check_editable(const expertd_catalog *catalog) {
    if (!catalog)
        return fail_null_argument();
    return catalog->sealed ? fail(EBUSY, "the catalog of %s is in use", catalog->name) : 0;
}

int expertd_catalog_add_file(expertd_catalog *catalog, int fd) {
    int r = check_editable(catalog);

    if (r < 0)
        return r;
    if (catalog->watch.files || catalog->view.files)
        return fail(EBUSY, "the files of %s are being watched or mapped", catalog->name);
    if (catalog->n_files == MAX_FILES)
        return fail(E2BIG, "%s has more than %d files", catalog->name, MAX_FILES);
    if (!RESERVE(catalog->files, catalog->files_capacity, catalog->n_files + 1))
        return fail_no_memory();
    r = weights_file_open(&catalog->files[catalog->n_files], fd);
    if (r < 0) {
        weights_file_close(&catalog->files[catalog->n_files]);
        return r;
    }
    return (int)catalog->n_files++;
}

int expertd_catalog_add_group(expertd_catalog *catalog, uint32_t layer, uint32_t n_experts) {
    int r = check_editable(catalog);

    if (r < 0)
        return r;
    if (!n_experts || n_experts > MAX_EXPERTS)
        return fail(EINVAL, "a group of %s has %u experts, not 1 to %d", catalog->name, n_experts,
                    MAX_EXPERTS);
    if (catalog->n_groups == MAX_GROUPS)
        return fail(E2BIG, "%s has more than %d groups", catalog->name, MAX_GROUPS);
    if (!RESERVE(catalog->groups, catalog->groups_capacity, catalog->n_groups + 1))
        return fail_no_memory();
    catalog->groups[catalog->n_groups] =
        (CatalogGroup){.layer = layer, .n_experts = n_experts, .first_slice = (uint32_t)catalog->n_extents};
    return (int)catalog->n_groups++;
}

static int check_extent(const expertd_catalog *catalog, const char *name, const expertd_extent *extent) {
    if (!extent->length || extent->length > MAX_SLICE_BYTES)
        return fail(EINVAL, "a slice of %s is empty or larger than 1 GiB", name);
    if (extent->file >= catalog->n_files)
        return fail(EINVAL, "a slice of %s is in file %u, which has not been added", name, extent->file);

    uint64_t size = catalog->files[extent->file].size;
    if (extent->offset > size || extent->length > size - extent->offset)
        return fail(ERANGE, "a slice of %s lies outside its file of %" PRIu64 " bytes", name, size);
    return 0;
}

int expertd_catalog_add_part(expertd_catalog *catalog, const char *name, const expertd_extent *extents) {
    int r = name && extents ? check_editable(catalog) : fail_null_argument();

    if (r < 0)
        return r;
    if (!catalog->n_groups)
        return fail(EINVAL, "%s has no group to be part of", name);

    CatalogGroup *group = &catalog->groups[catalog->n_groups - 1];
    if (group->n_parts == MAX_PARTS || catalog->n_extents + group->n_experts > MAX_SLICES)
        return fail(E2BIG, "%s is over the limit of %d parts a group or %zu slices", name, MAX_PARTS,
                    MAX_SLICES);
    for (uint32_t e = 0; e < group->n_experts && r == 0; e++)
        r = check_extent(catalog, name, &extents[e]);
    if (r < 0)
        return r;
    if (!RESERVE(catalog->extents, catalog->extents_capacity, catalog->n_extents + group->n_experts))
        return fail_no_memory();
    group->part_names[group->n_parts] = strdup(name);
    if (!group->part_names[group->n_parts])
        return fail_no_memory();
    memcpy(catalog->extents + catalog->n_extents, extents, group->n_experts * sizeof(*extents));
    catalog->n_extents += group->n_experts;
    return (int)group->n_parts++;
}

static size_t count_slices(const CatalogGroup *group) {
    return (size_t)group->n_experts * group->n_parts;
}

static bool have_same_slices(const expertd_catalog *catalog, const CatalogGroup *a, const CatalogGroup *b) {
    const expertd_extent *of_a = catalog->extents + a->first_slice, *of_b = catalog->extents + b->first_slice;
    bool same = a->n_experts == b->n_experts && a->n_parts == b->n_parts;

    for (size_t i = 0; same && i < count_slices(a); i++)
        same = of_a[i].offset == of_b[i].offset && of_a[i].length == of_b[i].length &&
               of_a[i].file == of_b[i].file;
    return same;
}

/* An engine may list a layer once for each visit. The daemon hears of it once, so nothing counts twice. */
static void merge_repeated_groups(expertd_catalog *catalog) {
    uint32_t n_distinct = 0;

    catalog->n_extents = 0;
    for (CatalogGroup *group = catalog->groups; group < catalog->groups + catalog->n_groups; group++) {
        const CatalogGroup *first = catalog->groups;

        while (first < group && !have_same_slices(catalog, first, group))
            first++;
        if (first < group) {
            group->first_slice = first->first_slice;
            group->number = first->number;
            continue;
        }
        memmove(catalog->extents + catalog->n_extents, catalog->extents + group->first_slice,
                count_slices(group) * sizeof(expertd_extent));
        group->first_slice = (uint32_t)catalog->n_extents;
        group->number = n_distinct++;
        catalog->n_extents += count_slices(group);
    }
}

int catalog_seal(expertd_catalog *catalog) {
    if (!catalog->n_groups)
        return fail(EINVAL, "%s has no groups", catalog->name);
    for (size_t g = 0; g < catalog->n_groups; g++)
        if (!catalog->groups[g].n_parts)
            return fail(EINVAL, "group %zu of %s has no parts", g, catalog->name);
    /* Clients on several threads may open it at once. The lock is never taken again, so a fork is safe. */
    if (!catalog->sealed) {
        pthread_mutex_lock(&catalog->sealing);
        if (!catalog->sealed)
            merge_repeated_groups(catalog);
        catalog->sealed = true;
        pthread_mutex_unlock(&catalog->sealing);
    }
    catalog->n_refs++;
    return 0;
}

uint64_t catalog_bytes(const expertd_catalog *catalog) {
    uint64_t bytes = 0;

    for (size_t i = 0; i < catalog->n_extents; i++)
        if (!catalog->files[catalog->extents[i].file].memory)
            bytes += catalog->extents[i].length;
    return bytes;
}

int expertd_catalog_allow_mapping(expertd_catalog *catalog, const expertd_extent *experts, size_t n_ranges,
                                  uint64_t other_bytes) {
    int r = check_editable(catalog);

    if (r < 0 || (n_ranges && !experts))
        return r < 0 ? r : fail_null_argument();
    for (const expertd_extent *range = experts; range < experts + n_ranges; range++)
        if (range->file >= catalog->n_files || range->offset > catalog->files[range->file].size ||
            range->length > catalog->files[range->file].size - range->offset)
            return fail(EINVAL, "a range of experts lies outside the files of %s", catalog->name);
    file_view_deinit(&catalog->view);
    file_view_init(&catalog->view, catalog->files, catalog->n_files, experts, n_ranges, other_bytes);
    return 0;
}

int expertd_catalog_watch(expertd_catalog *catalog, const uint64_t *layouts,
                          expertd_layout_reader read_layout, const expertd_extent *dense, size_t n_dense) {
    if (!catalog || !layouts || !read_layout || (n_dense && !dense))
        return fail_null_argument();
    if (catalog->watch.files || catalog->sealed || !catalog->n_files)
        return fail(EINVAL, "%s is watched already, in use, or has no files", catalog->name);
    for (size_t i = 0; i < n_dense; i++)
        if (dense[i].file >= catalog->n_files)
            return fail(EINVAL, "a dense range is in file %u, which has not been added", dense[i].file);
    return file_watch_init(&catalog->watch, catalog->files, catalog->n_files, layouts, read_layout, dense,
                           n_dense);
}

int expertd_catalog_settle(expertd_catalog *catalog, uint64_t *ret_version) {
    if (!catalog || !ret_version)
        return fail_null_argument();
    if (!catalog->watch.files)
        return fail(EINVAL, "%s is not watched", catalog->name);
    return file_watch_settle(&catalog->watch, ret_version);
}

/* This ignores ctime, because a harmless rename or deletion also moves it. */
int expertd_catalog_check(const expertd_catalog *catalog) {
    struct stat status;

    if (!catalog)
        return fail_null_argument();
    for (WeightsFile *file = catalog->files; file < catalog->files + catalog->n_files; file++) {
        int r = weights_file_stat(file, &status);

        if (r < 0)
            return r;
        if ((uint64_t)status.st_size != file->size || status.st_mtim.tv_sec != file->modified.tv_sec ||
            status.st_mtim.tv_nsec != file->modified.tv_nsec)
            return weights_file_stale(file, (uint64_t)status.st_size);
    }
    return 0;
}

static const CatalogGroup *group_or_empty(const expertd_catalog *catalog, uint32_t group) {
    static const CatalogGroup empty;

    return group < expertd_catalog_n_groups(catalog) ? &catalog->groups[group] : &empty;
}

uint32_t expertd_catalog_n_groups(const expertd_catalog *catalog) {
    return catalog ? (uint32_t)catalog->n_groups : 0;
}

uint32_t expertd_catalog_layer(const expertd_catalog *catalog, uint32_t group) {
    return group_or_empty(catalog, group)->layer;
}

uint32_t expertd_catalog_n_experts(const expertd_catalog *catalog, uint32_t group) {
    return group_or_empty(catalog, group)->n_experts;
}

uint32_t expertd_catalog_n_parts(const expertd_catalog *catalog, uint32_t group) {
    return group_or_empty(catalog, group)->n_parts;
}

const char *expertd_catalog_part_name(const expertd_catalog *catalog, uint32_t group, uint32_t part) {
    const CatalogGroup *g = group_or_empty(catalog, group);

    return part < g->n_parts ? g->part_names[part] : NULL;
}

const expertd_extent *expertd_catalog_extents(const expertd_catalog *catalog, uint32_t group, uint32_t part) {
    const CatalogGroup *g = group_or_empty(catalog, group);

    return part < g->n_parts ? &catalog->extents[catalog_slice(g, part, 0)] : NULL;
}
