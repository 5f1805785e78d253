#include "daemon/model/models.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/size.h"
#include "cache/background.h"
#include "daemon/base/log.h"
#include "daemon/model/pins.h"
#include "daemon/model/state_files.h"

#define UNUSED_MODELS_KEPT 32

static void record_free(ModelRecord *record) {
    if (record->state)
        model_state_unref(record->state);
    sealed_memfd_deinit(&record->directory);
    free(record);
}

static int model_add(Cache *cache, CatalogUpload *upload, Model **ret) {
    static uint64_t last_id;
    ModelRecord *record = calloc(1, sizeof(*record));

    if (!record)
        return fail_no_memory();
    wire__counters__init(&record->counters);
    memcpy(record->name, upload->name, sizeof(record->name));

    int r = sealed_memfd_init(&record->directory, "expertd-directory",
                              upload->catalog.n_extents * sizeof(DirectoryEntry));
    Model *model =
        r < 0 ? NULL : store_add_model(&cache->store, &upload->catalog, (void *)record->directory.bytes);
    if (!model) {
        record_free(record);
        return r < 0 ? r : fail_no_memory();
    }
    model->userdata = record;
    record->id = ++last_id;
    record->state = model_state_adopt(upload->state);
    upload->state = NULL;
    log_model(LOG_INFO, record->name, "opened %s: %zu slices, %s", record->name, model->n_slices,
              size_format(model->bytes).text);
    *ret = model;
    return 0;
}

/* For its first handle. */
static void model_wake(Cache *cache, Model *model) {
    const char *name = model_record(model)->name;

    models_tidy(cache);

    size_t n_left_out = pins_apply(cache, model);
    if (n_left_out)
        log_model(LOG_WARNING, name,
                  "%zu pinned experts of %s do not fit this arena, and wait for a larger one", n_left_out,
                  name);
    memset(model->visited, 0, model->n_groups * sizeof(bool));
    model_record(model)->warmed = false;
}

int handle_open(Cache *cache, CatalogUpload *upload, Peer *peer, Handle **ret) {
    Model *model = store_find_model(&cache->store, &upload->catalog);
    int r = model ? 0 : model_add(cache, upload, &model);

    if (r < 0)
        return r;

    Handle *handle = malloc(sizeof(*handle));
    CacheClient *client = handle ? cache_client_new(model) : NULL;
    if (!client) {
        free(handle);
        return fail_no_memory();
    }
    *handle = (Handle){.peer = peer, .client = client, .sources = upload->sources};
    upload->sources = NULL;
    client->userdata = handle;
    if (!handle_record(handle)->n_handles++)
        model_wake(cache, model);
    if (!upload->passive && !handle_record(handle)->warmed)
        model_warm(cache, model, BACKGROUND_WARM, &(Wire__Done){0});
    handle_record(handle)->warmed |= !upload->passive;

    for (size_t i = 0; i < model->n_files; i++)
        if (!handle->sources[i]->direct) {
            log_model(LOG_WARNING, upload->name,
                      "%s is on a file system without O_DIRECT; using buffered reads", upload->name);
            break;
        }
    *ret = handle;
    return 0;
}

void handle_close(Cache *cache, Handle *handle) {
    Model *model = handle->client->model;

    if (!--handle_record(handle)->n_handles) {
        background_cancel(model);
        model_state_save(handle_record(handle)->state);
    }
    for (size_t i = 0; i < model->n_files; i++)
        model_file_unref(handle->sources[i]);
    cache_client_free(cache, handle->client);
    free(handle->sources);
    free(handle);

    TAILQ_REMOVE(&cache->store.models, model, link);
    TAILQ_INSERT_HEAD(&cache->store.models, model, link);
    models_tidy(cache);
}

void model_count_step(const Model *model, const Step *step) {
    ModelState *state = model_record(model)->state;
    const Group *group = &model->groups[step->group];

    state->changed[STATE_PROFILE] = true;
    state->tokens[step->group] += step->n_tokens;
    for (size_t i = 0; i < step->n_experts; i++) {
        bool hit = true;

        for (size_t p = 0; p < step->n_parts; p++)
            hit &= model->refs[group_slice(group, step->parts[p], step->experts[i])].slice->state ==
                   SLICE_RESIDENT;
        (hit ? state->hits : state->misses)[group->first_expert + step->experts[i]] +=
            step->uses ? MIN(step->uses[i], step->n_tokens) : 1;
    }
}

void model_suggest(const Cache *cache, Model *model, const float *shares) {
    policy_suggest(model->policies[0], shares, cache->store.now);
    model->aged_at = -1;
}

static int compare_by_share(const void *left, const void *right, void *userdata) {
    const float *shares = userdata;
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;

    return shares[a] != shares[b] ? (shares[a] < shares[b] ? 1 : -1) : (a > b) - (a < b);
}

void model_warm(Cache *cache, Model *model, BackgroundKind kind, Wire__Done *done) {
    const ModelState *state = model_record(model)->state;
    float *shares = calloc(state->n_experts, sizeof(float));
    uint32_t *order = calloc(state->n_experts, sizeof(uint32_t)), n = 0;

    for (uint32_t expert = 0; shares && order && expert < state->n_experts; expert++) {
        uint64_t uses = model_state_uses(state, expert);
        uint64_t tokens = state->tokens[model_expert_part(model, expert, 0)->group];

        if (uses) {
            shares[expert] = (float)uses / (float)MAX(tokens, uses);
            order[n++] = expert;
        }
    }
    if (n) {
        qsort_r(order, n, sizeof(*order), compare_by_share, shares);
        model_suggest(cache, model, shares);

        size_t n_fitting = background_begin(cache, model, kind, order, n);
        for (size_t i = 0; n_fitting != SIZE_MAX && i < n_fitting; i++)
            done_add_expert(done, model, order[i]);
    }
    free(shares);
    free(order);
}

void done_add_expert(Wire__Done *done, const Model *model, uint32_t expert) {
    const SliceRef *ref;

    done->experts++;
    for (uint32_t part = 0; (ref = model_expert_part(model, expert, part)); part++)
        done->bytes += ref->slice->length;
}

static void model_remove(Cache *cache, Model *model) {
    ModelRecord *record = model_record(model);

    store_remove_model(&cache->store, model);
    record_free(record);
}

/* The file has changed, been moved or been copied since: its old bytes would never be asked for. */
static bool is_superseded(const Cache *cache, const Model *model) {
    const FileIdentity *file = &model->files[0]->identity;
    const Model *other;

    TAILQ_FOREACH (other, &cache->store.models, link) {
        const FileIdentity *theirs = &other->files[0]->identity;
        bool rewritten = theirs->id == file->id && theirs->version != file->version;
        bool pins_moved = model_record(other)->state == model_record(model)->state && pins_any(model);

        if (model_record(other)->id > model_record(model)->id && (rewritten || pins_moved))
            return true;
    }
    return false;
}

void models_tidy(Cache *cache) {
    size_t n_kept = 0;

    for (Model *model = TAILQ_FIRST(&cache->store.models), *next; model; model = next) {
        next = TAILQ_NEXT(model, link);
        if (model_record(model)->n_handles)
            continue;
        if (is_superseded(cache, model) ||
            !(pins_any(model) || (model->resident_bytes && n_kept++ < UNUSED_MODELS_KEPT)))
            model_remove(cache, model);
    }
}

void models_remove_all(Cache *cache) {
    while (!TAILQ_EMPTY(&cache->store.models))
        model_remove(cache, TAILQ_FIRST(&cache->store.models));
}
