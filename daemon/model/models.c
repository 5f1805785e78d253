#include "daemon/model/models.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/size.h"
#include "daemon/base/log.h"
#include "daemon/model/catalog_upload.h"
#include "daemon/model/model_state.h"

/* The most that the layout, the directory, the profile and the cache's records of a model can take. */
#define BYTES_PER_SLICE 224
#define BYTES_PER_EXPERT 48

/* Models that have no client and no pins are charged to nobody, so they have limits of their own. */
#define UNUSED_MODELS_KEPT 32
#define UNUSED_BYTES_KEPT (512 * MIB)

static uint64_t cost_of(const Layout *layout) {
    return MAX(layout->n_slices * BYTES_PER_SLICE + (uint64_t)layout->n_experts * BYTES_PER_EXPERT,
               SMALLEST_MEMORY_CHARGE);
}

/* Unmapping a large directory takes long. */
static void free_on_worker(void *record) {
    ModelRecord *model = record;

    sealed_memfd_deinit(&model->directory);
    free(model->location.path);
    free(model->file_ids);
    free(model);
}

static void record_free(void *record) {
    shared_layout_unref(((ModelRecord *)record)->layout);
    workers_defer(free_on_worker, record);
}

const CacheHooks models_cache_hooks = {.discard = workers_free, .model_gone = record_free};

void models_init(Models *models, Cache *cache) {
    *models = (Models){.cache = cache};
    TAILQ_INIT(&models->list);
}

ModelRecord *models_find(const Models *models, uint64_t id) {
    ModelRecord *model;

    TAILQ_FOREACH (model, &models->list, link)
        if (model->id == id)
            return model;
    return NULL;
}

/* The user's entry, which is made if need be. NULL when out of memory. */
static ModelUser *model_user(ModelRecord *model, User *user) {
    ModelUser *entry;

    LIST_FOREACH (entry, &model->users, link)
        if (entry->memory.user == user)
            return entry;
    entry = malloc(sizeof(*entry));
    if (!entry)
        return NULL;
    *entry = (ModelUser){.memory = {user, RESOURCE_MEMORY}, .descriptor = {user, RESOURCE_DESCRIPTORS}};
    charge_force(&entry->descriptor, 1);
    LIST_INSERT_HEAD(&model->users, entry, link);
    return entry;
}

void model_recharge(ModelRecord *model) {
    const PinSet *set;

    LIST_FOREACH (set, &model->state->pin_sets, link) {
        ModelUser *entry = set->model == model->id ? model_user(model, set->charge.user) : NULL;

        if (entry)
            charge_force(&entry->memory, cost_of(model->layout));
    }
    for (ModelUser *entry = LIST_FIRST(&model->users), *next; entry; entry = next) {
        next = LIST_NEXT(entry, link);
        if (entry->n_handles || model_state_find_pins(model->state, model->id, entry->memory.user))
            continue;
        charge_force(&entry->memory, 0);
        charge_force(&entry->descriptor, 0);
        LIST_REMOVE(entry, link);
        free(entry);
    }
}

/* Its pins stay in its state, for the next model that they fit. */
void model_remove(ModelRecord *model) {
    for (PinSet *set; (set = model_state_find_pins(model->state, model->id, NULL));)
        set->model = 0;
    model_recharge(model);
    model_state_save(model->state);
    model_state_unref(model->state);
    TAILQ_REMOVE(&model->models->list, model, link);
    cache_model_remove(model->cached);
}

static bool is_in_use(const ModelRecord *model) {
    return model->n_handles || model->n_tasks;
}

bool model_is_needed(const ModelRecord *model) {
    return is_in_use(model) || (!model->superseded && model_state_find_pins(model->state, model->id, NULL));
}

void models_tidy(Models *models) {
    uint64_t n_kept = 0, bytes_kept = 0;

    for (ModelRecord *model = TAILQ_FIRST(&models->list), *next; model; model = next) {
        next = TAILQ_NEXT(model, link);
        if (model_is_needed(model))
            continue;

        CacheModelStats cached = cache_model_stats(model->cached);
        if (model->superseded || !(cached.resident_bytes || cached.is_mapped) ||
            n_kept == UNUSED_MODELS_KEPT || bytes_kept + cost_of(model->layout) > UNUSED_BYTES_KEPT) {
            model_remove(model);
        } else {
            n_kept++;
            bytes_kept += cost_of(model->layout);
        }
    }
}

void models_remove_all(Models *models) {
    for (ModelRecord *model = TAILQ_FIRST(&models->list), *next; model; model = next) {
        next = TAILQ_NEXT(model, link);
        model_remove(model);
    }
}

/* A reference to the state for the upload's fingerprint. NULL when out of memory. */
static ModelState *adopt_state(CatalogUpload *upload) {
    ModelState *state = model_state_get(&upload->fingerprint);

    if (!state)
        return NULL;
    memcpy(state->name, upload->name, sizeof(state->name));
    if (!state->profile_charge.user || (!state->profile_charge.amount && !state->profile))
        state->profile_charge.user = upload->memory.user;
    if (!state->profile) {
        state->profile = upload->profile;
        state->off_limits[STATE_PROFILE] = upload->profile_off_limits;
        upload->profile = NULL;
    }
    return state;
}

static int model_add(Models *models, CatalogUpload *upload, ModelRecord **ret) {
    ModelRecord *model = malloc(sizeof(*model));

    if (!model)
        return fail_no_memory();
    *model = (ModelRecord){.models = models, .layout = upload->layout, .counters = WIRE__COUNTERS__INIT};
    upload->layout = NULL;
    memcpy(model->name, upload->name, sizeof(model->name));
    model->file_ids = calloc(upload->n_files, sizeof(uint64_t));
    for (size_t i = 0; model->file_ids && i < upload->n_files; i++)
        model->file_ids[i] = upload->files[i]->known->id;

    int r =
        sealed_memfd_init(&model->directory, "expertd-directory", directory_size(model->layout->n_slices));
    if (r == 0 && model->file_ids && (model->state = adopt_state(upload)))
        model->cached = cache_model_new(models->cache, model->layout, model->file_ids,
                                        (DirectoryEntry *)model->directory.bytes, model);
    if (!model->cached) {
        model_state_unref(model->state);
        record_free(model);
        return r < 0 ? r : fail_no_memory();
    }
    model->id = ++models->last_id;
    TAILQ_INSERT_TAIL(&models->list, model, link);
    log_model(LOG_INFO, model->name, "opened %s: %zu slices, %s", model->name, model->layout->n_slices,
              size_format(model->layout->bytes).text);
    *ret = model;
    return 0;
}

/* The model's file was rewritten under its clients. Its pins go with it to the new fingerprint. */
static int model_refile(ModelRecord *model, CatalogUpload *upload) {
    ModelState *old = model->state, *state = adopt_state(upload);

    if (!state)
        return fail_no_memory();
    for (PinSet *set; (set = model_state_find_pins(old, model->id, NULL));) {
        LIST_REMOVE(set, link);
        LIST_INSERT_HEAD(&state->pin_sets, set, link);
        old->changed[STATE_PINS] = state->changed[STATE_PINS] = true;
    }
    model->state = state;
    model_state_save(state);
    model_state_save(old);
    model_state_unref(old);
    return 0;
}

static bool has_same_files(const ModelRecord *model, const CatalogUpload *upload) {
    if (model->layout != upload->layout)
        return false;
    for (size_t i = 0; i < upload->n_files; i++)
        if (model->file_ids[i] != upload->files[i]->known->id)
            return false;
    return true;
}

static int find_or_add(Models *models, CatalogUpload *upload, ModelRecord **ret) {
    ModelRecord *model;

    TAILQ_FOREACH (model, &models->list, link)
        if (has_same_files(model, upload))
            break;

    bool is_rewritten = model && strcmp(model->state->fingerprint.text, upload->fingerprint.text) != 0;
    if (is_rewritten && !is_in_use(model)) {
        model_remove(model);
        model = NULL;
    }
    if (!model)
        return model_add(models, upload, ret);
    *ret = model;
    return is_rewritten ? model_refile(model, upload) : 0;
}

static void note_versions(ModelRecord *model, const CatalogUpload *upload) {
    bool first_changed = cache_model_note_version(model->cached, 0, upload->files[0]->known->version);
    ModelRecord *other;

    for (size_t i = 1; i < upload->n_files; i++)
        cache_model_note_version(model->cached, i, upload->files[i]->known->version);
    if (first_changed)
        TAILQ_FOREACH (other, &model->models->list, link)
            other->superseded |= other->file_ids[0] == model->file_ids[0] && !other->n_handles;
    model->superseded = false;
}

int models_open(Models *models, CatalogUpload *upload, ModelRecord **ret) {
    ModelRecord *model = NULL;
    int r = find_or_add(models, upload, &model);

    if (r < 0)
        return r;
    note_versions(model, upload);
    if (model->location.path && strcmp(model->location.path, upload->location.path) != 0)
        memcpy(model->name, upload->name, sizeof(model->name));

    model->opener = upload->memory.user->uid;
    model->readers = upload->readers;

    /* From here on the model's charge covers what the upload's did. */
    ModelUser *entry = model_user(model, upload->memory.user);
    charge_force(&upload->memory, 0);
    r = entry && file_location_copy(&model->location, &upload->location)
            ? charge_set(&entry->memory, cost_of(model->layout))
            : fail_no_memory();
    if (r == 0) {
        entry->n_handles++;
        model->n_handles++;
        *ret = model;
    }
    model_recharge(model);
    models_tidy(models);
    return r;
}

void model_close(ModelRecord *model, User *user) {
    model_user(model, user)->n_handles--;
    model_recharge(model);
    if (--model->n_handles)
        return;
    model->has_run = false;
    model->mapped_bytes = 0;
    model_state_save(model->state);
    TAILQ_REMOVE(&model->models->list, model, link);
    TAILQ_INSERT_HEAD(&model->models->list, model, link);
    models_tidy(model->models);
}

ModelRecord *model_begin_task(ModelRecord *model) {
    model->n_tasks++;
    return model;
}

void model_end_task(ModelRecord *model) {
    if (!--model->n_tasks && !model->n_handles)
        models_tidy(model->models);
}
