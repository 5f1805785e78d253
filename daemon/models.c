#include "daemon/models.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/size.h"
#include "daemon/log.h"

#define UNUSED_MODELS_KEPT 32

static void record_free(ModelRecord *record) {
    shared_deinit(&record->directory);
    free(record);
}

static int model_add(Cache *cache, const Draft *draft, Model **ret) {
    ModelRecord *record = calloc(1, sizeof(*record));

    if (!record)
        return fail_no_memory();
    wire__counters__init(&record->counters);
    memcpy(record->name, draft->name, sizeof(record->name));

    int r = shared_init(&record->directory, "expertd-directory",
                        draft->catalog.n_extents * sizeof(DirectoryEntry));
    Model *model =
        r < 0 ? NULL : store_add_model(&cache->store, &draft->catalog, (void *)record->directory.bytes);
    if (!model) {
        record_free(record);
        return r < 0 ? r : fail_no_memory();
    }
    model->userdata = record;
    log_line(LOG_INFO, "opened %s: %zu slices, %s", record->name, model->n_slices,
             size_format(model->bytes).text);
    *ret = model;
    return 0;
}

int handle_open(Cache *cache, Draft *draft, Peer *peer, Handle **ret) {
    Model *model = store_find_model(&cache->store, &draft->catalog);
    int r = model ? 0 : model_add(cache, draft, &model);

    if (r < 0)
        return r;

    Handle *handle = malloc(sizeof(*handle));
    Tenant *tenant = handle ? tenant_new(model) : NULL;
    if (!tenant) {
        free(handle);
        return fail_no_memory();
    }
    *handle = (Handle){.peer = peer, .tenant = tenant, .sources = draft->sources};
    draft->sources = NULL;
    tenant->userdata = handle;
    handle_record(handle)->n_handles++;

    for (size_t i = 0; i < model->n_files; i++)
        if (!handle->sources[i]->direct) {
            log_line(LOG_WARNING, "%s is on a file system without O_DIRECT; using buffered reads",
                     draft->name);
            break;
        }
    *ret = handle;
    return 0;
}

void handle_close(Cache *cache, Handle *handle) {
    Model *model = handle->tenant->model;

    handle_record(handle)->n_handles--;
    for (size_t i = 0; i < model->n_files; i++)
        source_unref(handle->sources[i]);
    tenant_free(cache, handle->tenant);
    free(handle->sources);
    free(handle);

    TAILQ_REMOVE(&cache->store.models, model, link);
    TAILQ_INSERT_HEAD(&cache->store.models, model, link);
    models_tidy(cache, UNUSED_MODELS_KEPT);
}

void models_tidy(Cache *cache, size_t keep) {
    for (Model *model = TAILQ_FIRST(&cache->store.models), *next; model; model = next) {
        ModelRecord *record = model->userdata;

        next = TAILQ_NEXT(model, link);
        if (record->n_handles)
            continue;
        if (model->resident_bytes && keep) {
            keep--;
            continue;
        }
        store_remove_model(&cache->store, model);
        record_free(record);
    }
}
