#include "daemon/model/catalog_upload.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/array.h"
#include "base/error.h"
#include "base/text.h"
#include "daemon/io/mirror.h"
#include "daemon/io/workers.h"
#include "daemon/model/model_state.h"

/* While a slice arrives it takes an extent, with room for the array to grow. The check adds an expert's size
 * and its counts at most. */
#define BYTES_PER_ARRIVING_SLICE (3 * sizeof(Extent) / 2)
#define BYTES_PER_CHECKED_EXPERT (sizeof(ExpertSize) + 2 * sizeof(uint64_t))

typedef struct SharedLayout {
    Layout layout;
    size_t n_refs;
    LIST_ENTRY(SharedLayout) link;
} SharedLayout;

/* It may be held for long, so the event loop never takes it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, SharedLayout) layouts;

static bool are_equal(const Layout *a, const Layout *b) {
    return a->n_files == b->n_files && a->n_groups == b->n_groups && a->n_slices == b->n_slices &&
           memcmp(a->in_memory, b->in_memory, a->n_files * sizeof(bool)) == 0 &&
           memcmp(a->groups, b->groups, a->n_groups * sizeof(Group)) == 0 &&
           memcmp(a->extents, b->extents, a->n_slices * sizeof(Extent)) == 0;
}

/* Takes the arrays out of `draft`, and returns a reference. NULL when out of memory. */
static const Layout *layout_intern(Layout *draft) {
    SharedLayout *shared;

    pthread_mutex_lock(&lock);
    LIST_FOREACH (shared, &layouts, link)
        if (are_equal(&shared->layout, draft))
            break;
    if (!shared && layout_complete(draft) && (shared = calloc(1, sizeof(*shared)))) {
        shared->layout = *draft;
        *draft = (Layout){0};
        LIST_INSERT_HEAD(&layouts, shared, link);
    }
    if (shared)
        shared->n_refs++;
    pthread_mutex_unlock(&lock);
    layout_deinit(draft);
    return shared ? &shared->layout : NULL;
}

static void unref_on_worker(void *layout) {
    SharedLayout *shared = layout;

    pthread_mutex_lock(&lock);
    bool is_last = !--shared->n_refs;
    if (is_last)
        LIST_REMOVE(shared, link);
    pthread_mutex_unlock(&lock);
    if (is_last) {
        layout_deinit(&shared->layout);
        free(shared);
    }
}

void shared_layout_unref(const Layout *layout) {
    if (layout)
        workers_defer(unref_on_worker, (void *)layout);
}

CatalogUpload *upload_new(User *user) {
    CatalogUpload *upload = calloc(1, sizeof(*upload));

    if (upload)
        upload->memory = (Charge){user, RESOURCE_MEMORY};
    return upload;
}

void upload_free(CatalogUpload *upload) {
    if (!upload)
        return;
    if (upload->stage == UPLOAD_CHECKING) {
        upload->checked = NULL;
        return;
    }
    for (size_t i = 0; upload->files && i < upload->n_files; i++) {
        mirrors_free(upload->files[i]);
        model_file_free(upload->files[i]);
    }
    free(upload->files);
    workers_free(upload->draft.extents);
    upload->draft.extents = NULL;
    layout_deinit(&upload->draft);
    shared_layout_unref(upload->layout);
    workers_free(upload->profile);
    charge_force(&upload->memory, 0);
    free(upload);
}

static int add_file(CatalogUpload *upload, int fd) {
    ModelFile *file = NULL;
    int r = model_file_new(fd, upload->memory.user, &file);

    if (r < 0)
        return r;
    if (upload->n_files == MAX_FILES ||
        !RESERVE(upload->files, upload->files_capacity, upload->n_files + 1)) {
        model_file_free(file);
        return fail(E2BIG, "a model may have at most %d files", MAX_FILES);
    }
    upload->files[upload->n_files++] = file;
    return 0;
}

/* The model opens without a mirror that is over a limit. */
static int add_mirror(CatalogUpload *upload, int fd) {
    if (!upload->n_files) {
        workers_close(fd, upload->memory.user);
        return fail(EPROTO, "a mirror came before any file");
    }
    upload->n_mirrors += mirror_add(upload->files[upload->n_files - 1], fd) == 0;
    return 0;
}

static int add_groups(CatalogUpload *upload, const Wire__CatalogPiece *message) {
    Layout *draft = &upload->draft;

    if (draft->n_groups + message->n_groups > MAX_GROUPS)
        return fail(E2BIG, "a model may have at most %d groups", MAX_GROUPS);
    if (!RESERVE(draft->groups, upload->groups_capacity, draft->n_groups + message->n_groups))
        return fail_no_memory();
    for (size_t i = 0; i < message->n_groups; i++) {
        const Wire__Group *group = message->groups[i];

        if (!group->n_experts || group->n_experts > MAX_EXPERTS || !group->n_parts ||
            group->n_parts > MAX_PARTS)
            return fail(EINVAL, "a group needs 1 to %d experts of 1 to %d parts", MAX_EXPERTS, MAX_PARTS);
        draft->groups[draft->n_groups++] =
            (Group){.layer = group->layer, .n_experts = group->n_experts, .n_parts = group->n_parts};
    }
    return 0;
}

int upload_add_message(CatalogUpload *upload, const Wire__CatalogPiece *message, int fd) {
    size_t n_slices = upload->draft.n_slices + message->n_files, n_experts = 0;
    int r = fd < 0 ? 0 : message->is_mirror ? add_mirror(upload, fd) : add_file(upload, fd);

    if (r == 0)
        r = add_groups(upload, message);
    if (r < 0)
        return r;
    if (message->n_offsets != message->n_files || message->n_lengths != message->n_files)
        return fail(EINVAL, "a catalog's files, offsets and lengths differ in number");
    if (n_slices > MAX_SLICES)
        return fail(E2BIG, "a model may have at most %zu slices", MAX_SLICES);
    text_copy_plain(upload->name, sizeof(upload->name), message->name);
    upload->passive = message->passive;
    upload->partial = message->partial;
    upload->mapped_bytes = message->mapped_bytes;
    upload->readers = message->readers ? (Readers){message->readers->everyone, message->readers->user - 1,
                                                   message->readers->group - 1}
                                       : NO_READERS;

    for (size_t g = 0; message->last && g < upload->draft.n_groups; g++)
        n_experts += upload->draft.groups[g].n_experts;
    return charge_set(&upload->memory, upload->groups_capacity * sizeof(Group) +
                                           n_slices * BYTES_PER_ARRIVING_SLICE +
                                           MIN(n_experts, n_slices) * BYTES_PER_CHECKED_EXPERT);
}

int upload_add_extents(CatalogUpload *upload, const Wire__CatalogPiece *message) {
    Layout *draft = &upload->draft;

    if (!RESERVE(draft->extents, upload->extents_capacity, draft->n_slices + message->n_files))
        return fail_no_memory();
    for (size_t i = 0; i < message->n_files; i++) {
        if (!message->lengths[i] || message->lengths[i] > MAX_SLICE_BYTES)
            return fail(EINVAL, "slice %zu is empty or larger than 1 GiB", draft->n_slices);
        draft->extents[draft->n_slices++] = (Extent){.offset = message->offsets[i],
                                                     .length = (uint32_t)message->lengths[i],
                                                     .file = message->files[i]};
    }
    return 0;
}

static int check_draft(CatalogUpload *upload) {
    Layout *draft = &upload->draft;

    if (!upload->n_files || !draft->n_groups)
        return fail(EINVAL, "a catalog needs a file and a group");
    if (groups_number(draft->groups, draft->n_groups) != draft->n_slices)
        return fail(EINVAL, "a catalog's %zu extents do not match its groups", draft->n_slices);

    draft->n_files = upload->n_files;
    draft->in_memory = calloc(draft->n_files, sizeof(bool));
    if (!draft->in_memory)
        return fail_no_memory();
    for (size_t i = 0; i < draft->n_files; i++) {
        int r = model_file_inspect(upload->files[i]);

        if (r < 0)
            return r;
        draft->in_memory[i] = upload->files[i]->facts.in_memory;
    }
    for (size_t i = 0; i < draft->n_slices; i++) {
        const Extent *extent = &draft->extents[i];
        uint64_t size = extent->file < draft->n_files ? upload->files[extent->file]->facts.size : 0;

        if (extent->offset > size || extent->length > size - extent->offset)
            return fail(ERANGE, "slice %zu lies outside file %" PRIu32 ", which has %" PRIu64 " bytes", i,
                        extent->file, size);
    }
    return 0;
}

static FileLocation location_of(const ModelFile *file) {
    const FileFacts *facts = &file->facts;
    struct stat named;
    bool reachable = fstatat(AT_FDCWD, file->path, &named, AT_NO_AUTOMOUNT) == 0 &&
                     named.st_dev == facts->device && named.st_ino == facts->inode;

    return (FileLocation){facts->device, facts->inode, facts->birth_ns, file->path, reachable};
}

static int check(CatalogUpload *upload) {
    int r = check_draft(upload);

    if (r == 0)
        r = fingerprint_compute(&upload->draft, upload->files, &upload->fingerprint);
    if (r < 0)
        return r;
    upload->location = location_of(upload->files[0]);
    upload->is_reachable = upload->location.reachable;
    for (size_t i = 1; upload->is_reachable && i < upload->n_files; i++)
        upload->is_reachable = location_of(upload->files[i]).reachable;
    upload->layout = layout_intern(&upload->draft);
    upload->profile = upload->layout ? profile_new(upload->layout, &upload->fingerprint, upload->name) : NULL;
    if (!upload->profile)
        return fail_no_memory();
    upload->profile_off_limits = !model_state_read_profile(upload->profile);
    return 0;
}

static void check_on_worker(Job *job) {
    CatalogUpload *upload = CONTAINER_OF(job, CatalogUpload, job);

    job_result_keep(&upload->outcome, check(upload));
}

static void check_finished(Job *job) {
    CatalogUpload *upload = CONTAINER_OF(job, CatalogUpload, job);

    upload->stage = UPLOAD_CHECKED;
    /* The files of a refused catalog are registered too, since that is how their watches are removed. */
    for (size_t i = 0; i < upload->n_files && upload->files[i]->path; i++)
        if (!(upload->files[i]->known = identity_open(&upload->files[i]->facts)))
            job_result_keep(&upload->outcome, fail_no_memory());
    if (upload->checked)
        upload->checked(upload->owner);
    else
        upload_free(upload);
}

void upload_check(CatalogUpload *upload, void (*checked)(void *owner), void *owner) {
    upload->stage = UPLOAD_CHECKING;
    upload->checked = checked;
    upload->owner = owner;
    upload->job = (Job){.run = check_on_worker, .done = check_finished};
    workers_submit(&upload->job);
}
