#include "daemon/model/pin_matching.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "daemon/base/log.h"
#include "daemon/model/pins.h"
#include "daemon/model/state_files.h"

static bool is_same_inode(const FileAnchor *a, const FileAnchor *b) {
    return a->inode == b->inode && a->birth_ns == b->birth_ns;
}

/* Records where the set's file is now. */
static void follow(ModelRecord *model, PinSet *set) {
    const FileAnchor *old = &set->file, *now = &model->anchor;
    bool same_path = strcmp(old->path, now->path) == 0;

    /* A name that the daemon can see is worth more than one from inside a container. */
    if (old->device == now->device && is_same_inode(old, now) &&
        (same_path || (old->reachable && !now->reachable)))
        return;
    if (old->reachable && now->reachable && !same_path)
        pin_set_set_path(set, now->path);
    model->state->changed[STATE_PINS] |= anchor_copy(&set->file, now);
}

static void take(ModelRecord *model, PinSet *set) {
    ModelRecord *loser = models_find(model->models, set->model);
    PinSet *own = model_state_find_pins(model->state, model->id, set->charge.user);

    if (!pin_set_fit(set, model->layout->n_experts))
        return;
    if (own) {
        for (size_t word = 0; word < own->n_words; word++)
            own->experts[word] |= set->experts[word];
        pin_set_recount(own);
        LIST_REMOVE(set, link);
        pin_set_free(set);
        model->state->changed[STATE_PINS] = true;
    } else {
        set->model = model->id;
        follow(model, set);
    }
    if (loser) {
        loser->superseded |= !loser->n_handles && !model_state_find_pins(loser->state, loser->id, NULL);
        pins_apply(loser);
    }
}

static void commit(ModelRecord *model, bool warn) {
    size_t n_left_out = pins_apply(model);

    if (n_left_out && warn)
        log_model(LOG_WARNING, model->name,
                  "%zu pinned experts of %s do not fit this arena, and wait for a larger one", n_left_out,
                  model->name);
    if (model->state->changed[STATE_PINS])
        model_state_save(model->state);
    models_tidy(model->models);
}

static bool is_open_elsewhere(const ModelRecord *model, const PinSet *set) {
    const ModelRecord *holder = models_find(model->models, set->model);

    return holder && holder->n_handles;
}

/* It names both by id, since either may go while a worker has stalled. */
typedef struct {
    Job job;
    Models *models;
    ModelState *state;
    uint64_t model, set;
    Charge charge;
    int error;
    struct stat found;
    char path[];
} Probe;

static void probe_run(Job *job) {
    Probe *probe = CONTAINER_OF(job, Probe, job);

    probe->error = fstatat(AT_FDCWD, probe->path, &probe->found, AT_NO_AUTOMOUNT) < 0 ? errno : 0;
}

static bool probe_says_take(const Probe *probe, const ModelRecord *model, const PinSet *set) {
    if (!probe->error)
        return probe->found.st_dev == model->anchor.device && probe->found.st_ino == model->anchor.inode;
    /* Pins without an inode went to any file with their fingerprint, and still do unless theirs is in sight.
     */
    return (probe->error == ENOENT || probe->error == ENOTDIR || !set->file.inode) &&
           !is_open_elsewhere(model, set);
}

static void probe_done(Job *job) {
    Probe *probe = CONTAINER_OF(job, Probe, job);
    ModelRecord *model = models_find(probe->models, probe->model);
    PinSet *set;

    LIST_FOREACH (set, &probe->state->pin_sets, link)
        if (set->id == probe->set)
            break;
    if (set)
        set->being_probed = false;
    if (model)
        model->n_probes--;
    if (set && model && model->state == probe->state && set->model != model->id &&
        probe_says_take(probe, model, set)) {
        take(model, set);
        commit(model, true);
    }
    charge_force(&probe->charge, 0);
    model_state_unref(probe->state);
    free(probe);
}

static void start_probe(ModelRecord *model, PinSet *set, const char *path) {
    Probe *probe = set->being_probed ? NULL : malloc(sizeof(*probe) + strlen(path) + 1);

    if (!probe)
        return;
    *probe = (Probe){
        .job = {.run = probe_run, .done = probe_done},
        .models = model->models,
        .state = model_state_ref(model->state),
        .model = model->id,
        .set = set->id,
        .charge = {set->charge.user, RESOURCE_DESCRIPTORS},
    };
    memcpy(probe->path, path, strlen(path) + 1);
    /* It takes a thread for as long as it stalls, like a descriptor that is being closed. */
    charge_force(&probe->charge, 1);
    set->being_probed = true;
    model->n_probes++;
    workers_submit(&probe->job);
}

static void match_set(ModelRecord *model, PinSet *set) {
    const FileAnchor *old = &set->file, *now = &model->anchor;
    /* Device numbers can change at a reboot, so they count only where stat() can settle the matter. */
    bool same_file = is_same_inode(old, now) && (old->device == now->device || !old->reachable);

    if (set->model == model->id)
        follow(model, set);
    else if ((same_file || strcmp(old->path, now->path) == 0) && !is_open_elsewhere(model, set))
        take(model, set);
    else if (old->reachable || !old->inode)
        start_probe(model, set, old->inode ? old->path : set->path);
}

void pins_match(ModelRecord *model) {
    if (LIST_EMPTY(&model->state->pin_sets))
        return;
    for (PinSet *set = LIST_FIRST(&model->state->pin_sets), *next; set; set = next) {
        next = LIST_NEXT(set, link);
        match_set(model, set);
    }
    commit(model, model->n_handles == 1);
}
