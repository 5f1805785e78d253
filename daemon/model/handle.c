#include "daemon/model/handle.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "daemon/base/log.h"
#include "daemon/io/mirror.h"

/* The most that a client's policy, its request and its records of files can take. */
#define BYTES_PER_EXPERT 48
#define BYTES_PER_GROUP (2 * KIB + 256)
#define BYTES_PER_FILE (5 * KIB)

static uint64_t cost_of(const Layout *layout, size_t n_mirrors) {
    return MAX((uint64_t)layout->n_experts * BYTES_PER_EXPERT + layout->n_groups * BYTES_PER_GROUP +
                   (layout->n_files + 2 * n_mirrors) * BYTES_PER_FILE,
               SMALLEST_MEMORY_CHARGE);
}

static bool join_cache(Handle *handle) {
    const ReadLimits **limits = calloc(handle->n_files, sizeof(ReadLimits *));
    bool made = limits && (handle->devices = calloc(handle->n_files, sizeof(Device *)));

    for (size_t i = 0; made && i < handle->n_files; i++) {
        const FileFacts *facts = &handle->files[i]->facts;

        made = facts->in_memory || (handle->devices[i] = device_ref(facts->device));
        limits[i] = handle->devices[i] ? &handle->devices[i]->meter.limits : NULL;
    }
    handle->client = made ? cache_client_new(handle->model->cached, limits, handle) : NULL;
    free(limits);
    return handle->client;
}

static void warn_if_buffered(const Handle *handle) {
    const char *name = handle->model->name;

    for (size_t i = 0; i < handle->n_files; i++)
        if (handle->devices[i] && !handle->files[i]->direct) {
            log_model(LOG_WARNING, name, "%s is on a file system without O_DIRECT; using buffered reads",
                      name);
            return;
        }
}

int handle_open(Models *models, CatalogUpload *upload, struct Peer *peer, Handle **ret) {
    Handle *handle = malloc(sizeof(*handle));

    if (!handle)
        return fail_no_memory();
    *handle = (Handle){.n_refs = 1, .peer = peer, .memory = {upload->memory.user, RESOURCE_MEMORY}};

    int r = models_open(models, upload, &handle->model);
    if (r < 0) {
        free(handle);
        return r;
    }
    handle->files = upload->files;
    handle->n_files = upload->n_files;
    upload->files = NULL;
    r = charge_set(&handle->memory, cost_of(handle->model->layout, upload->n_mirrors));
    if (r == 0 && !join_cache(handle))
        r = fail_no_memory();
    if (r < 0) {
        handle_close(handle);
        return r;
    }
    warn_if_buffered(handle);
    *ret = handle;
    return 0;
}

void handle_close(Handle *handle) {
    if (handle->client)
        cache_client_free(handle->client);
    model_close(handle->model, handle->memory.user);
    handle->peer = NULL;
    handle->model = NULL;
    handle->client = NULL;
    handle_unref(handle);
}

Handle *handle_ref(Handle *handle) {
    handle->n_refs++;
    return handle;
}

void handle_unref(Handle *handle) {
    if (--handle->n_refs)
        return;
    for (size_t i = 0; i < handle->n_files; i++) {
        device_unref(handle->devices ? handle->devices[i] : NULL);
        mirrors_free(handle->files[i]);
        model_file_free(handle->files[i]);
    }
    charge_force(&handle->memory, 0);
    free(handle->devices);
    free(handle->files);
    free(handle);
}

void handle_count_decision(const Handle *handle, const Step *step) {
    ModelState *state = handle->model->state;
    Profile *profile = state->profile;
    uint32_t first = profile->groups[step->group].first_expert;

    state->changed[STATE_PROFILE] = true;
    profile_add(&profile->tokens[step->group], step->n_tokens);
    for (size_t i = 0; i < step->n_experts; i++) {
        _Atomic uint64_t *counts =
            cache_client_misses(handle->client, step, i) ? profile->misses : profile->hits;

        profile_add(&counts[first + step->experts[i]], step->uses ? MIN(step->uses[i], step->n_tokens) : 1);
    }
}
