#include "daemon/model/pins.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/bitmap.h"
#include "base/error.h"
#include "base/size.h"
#include "daemon/base/log.h"
#include "daemon/model/model_state.h"

/* Saving a fingerprint's pins copies all its sets, on the event loop. */
#define MOST_SETS_PER_FINGERPRINT 32

/* The union of the model's sets but `except`, for free(). NULL when out of memory. */
static uint64_t *union_of(const ModelRecord *model, const PinSet *except) {
    size_t n_words = bitmap_words(model->layout->n_experts);
    uint64_t *all = calloc(MAX(n_words, 1), sizeof(uint64_t));
    const PinSet *set;

    LIST_FOREACH (set, &model->state->pin_sets, link)
        for (size_t word = 0; all && set->model == model->id && set != except && word < n_words; word++)
            all[word] |= set->experts[word];
    return all;
}

size_t pins_apply(ModelRecord *model) {
    uint64_t *wanted = union_of(model, NULL);
    size_t n_left_out = wanted ? cache_model_pin(model->cached, wanted) : 0;

    free(wanted);
    model_recharge(model);
    return n_left_out;
}

/* Drops the sets that have become empty, and saves the rest. */
static void save_sets(ModelState *state) {
    for (PinSet *set = LIST_FIRST(&state->pin_sets), *next; set; set = next) {
        next = LIST_NEXT(set, link);
        if (set->n_experts)
            continue;
        LIST_REMOVE(set, link);
        pin_set_free(set);
    }
    state->changed[STATE_PINS] = true;
    model_state_save(state);
}

static int check_room(const ModelRecord *model, const PinSet *replaced, const uint64_t *added) {
    CacheStats cache = cache_stats(model->models->cache);
    uint64_t limit = cache_pin_limit(model->models->cache, cache.limit), total = cache.pinned_blocks;
    uint64_t *others = union_of(model, replaced);
    const uint64_t *pinned = cache_model_pins(model->cached);

    if (!others)
        return fail_no_memory();
    for (size_t word = 0; word < bitmap_words(model->layout->n_experts); word++)
        for (uint64_t bits = (others[word] | added[word]) ^ pinned[word]; bits;) {
            uint32_t expert = bitmap_pop(&bits, word);
            uint64_t blocks = model->layout->experts[expert].blocks;

            total = bitmap_has(pinned, expert) ? total - blocks : total + blocks;
        }
    free(others);
    if (total <= limit)
        return 0;
    return fail(ENOSPC,
                "pins would take %s, but may take %s of the %s arena: demand reads need the rest (%s is "
                "pinned now)",
                size_format(total).text, size_format(limit).text, size_format(cache.limit).text,
                size_format(cache.pinned_blocks).text);
}

static int add_set(ModelRecord *model, User *user, const char *path, PinSet **ret) {
    size_t n_sets = 0;
    PinSet *set;

    LIST_FOREACH (set, &model->state->pin_sets, link)
        n_sets += set->charge.user == user;
    if (n_sets >= MOST_SETS_PER_FINGERPRINT)
        return fail(EDQUOT, "a user's quota allows pins on %d files with one fingerprint",
                    MOST_SETS_PER_FINGERPRINT);
    set = pin_set_new(user, path, &model->location, bitmap_words(model->layout->n_experts));
    if (!set)
        return fail_no_memory();
    set->model = model->id;
    LIST_INSERT_HEAD(&model->state->pin_sets, set, link);
    *ret = set;
    return 0;
}

int pins_add(ModelRecord *model, User *user, const uint64_t *experts, bool replace, const char *path) {
    PinSet *set = model_state_find_pins(model->state, model->id, user);
    int r = quota_check(user, RESOURCE_STATE);

    if (r == 0)
        r = check_room(model, replace ? set : NULL, experts);
    if (r == 0 && set && !pin_set_set_path(set, path))
        r = fail_no_memory();
    if (r == 0 && !set)
        r = add_set(model, user, path, &set);
    if (r < 0)
        return r;
    for (size_t word = 0; word < set->n_words; word++)
        set->experts[word] = experts[word] | (replace ? 0 : set->experts[word]);
    pin_set_recount(set);
    save_sets(model->state);
    pins_apply(model);
    return 0;
}

static int refuse_foreign(const PinSet *set) {
    return fail(EPERM, "those pins are user %u's: only they or an administrator may remove them",
                (unsigned)set->charge.user->uid);
}

int pins_remove(ModelRecord *model, const User *user, bool admin, const uint64_t *experts, Wire__Done *ret) {
    const PinSet *foreign = NULL;
    PinSet *set;

    for (size_t word = 0; word < bitmap_words(model->layout->n_experts); word++) {
        uint64_t removed = 0;

        LIST_FOREACH (set, &model->state->pin_sets, link) {
            if (set->model != model->id || !(set->experts[word] & experts[word]))
                continue;
            if (!admin && set->charge.user != user) {
                foreign = set;
                continue;
            }
            removed |= set->experts[word] & experts[word];
            set->experts[word] &= ~experts[word];
        }
        for (; removed; ret->experts++)
            ret->bytes += model->layout->experts[bitmap_pop(&removed, word)].bytes;
    }
    if (!ret->experts)
        return foreign ? refuse_foreign(foreign) : 0;

    LIST_FOREACH (set, &model->state->pin_sets, link)
        if (set->model == model->id)
            pin_set_recount(set);
    save_sets(model->state);
    pins_apply(model);
    return 0;
}

static bool is_called(const ModelState *state, const PinSet *set, const char *name) {
    return *name && (strcmp(name, set->path) == 0 || strcmp(name, state->name) == 0 ||
                     strcmp(name, state->fingerprint.text) == 0);
}

int pins_remove_absent(const User *user, bool admin, const char *name, Wire__Done *ret) {
    int refusal = fail(ENOENT, "there are no pins on %s", name);

    for (ModelState *state = LIST_FIRST(model_states()), *next; state; state = next) {
        uint64_t before = ret->experts;
        PinSet *set;

        next = LIST_NEXT(state, link);
        LIST_FOREACH (set, &state->pin_sets, link) {
            if (set->model || !is_called(state, set, name))
                continue;
            if (!admin && set->charge.user != user) {
                refusal = refuse_foreign(set);
                continue;
            }
            ret->experts += set->n_experts;
            set->n_experts = 0;
        }
        if (ret->experts > before) {
            save_sets(model_state_ref(state));
            model_state_unref(state);
        }
    }
    return ret->experts ? 0 : refusal;
}

static bool is_same_inode(const FileLocation *a, const FileLocation *b) {
    return a->inode == b->inode && a->birth_ns == b->birth_ns;
}

/* Records where the set's file is now. */
static void follow(ModelRecord *model, PinSet *set) {
    const FileLocation *old = &set->file, *now = &model->location;
    bool same_path = strcmp(old->path, now->path) == 0;

    /* A name that the daemon can see is worth more than one from inside a container. */
    if (old->device == now->device && is_same_inode(old, now) &&
        (same_path || (old->reachable && !now->reachable)))
        return;
    if (old->reachable && now->reachable && !same_path)
        pin_set_set_path(set, now->path);
    model->state->changed[STATE_PINS] |= file_location_copy(&set->file, now);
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
} PathLookup;

static void lookup_run(Job *job) {
    PathLookup *lookup = CONTAINER_OF(job, PathLookup, job);

    lookup->error = fstatat(AT_FDCWD, lookup->path, &lookup->found, AT_NO_AUTOMOUNT) < 0 ? errno : 0;
}

static bool lookup_says_take(const PathLookup *lookup, const ModelRecord *model, const PinSet *set) {
    if (!lookup->error)
        return lookup->found.st_dev == model->location.device &&
               lookup->found.st_ino == model->location.inode;
    /* Pins without an inode went to any file with their fingerprint, and still do unless theirs is in sight.
     */
    return (lookup->error == ENOENT || lookup->error == ENOTDIR || !set->file.inode) &&
           !is_open_elsewhere(model, set);
}

static void lookup_done(Job *job) {
    PathLookup *lookup = CONTAINER_OF(job, PathLookup, job);
    ModelRecord *model = models_find(lookup->models, lookup->model);
    PinSet *set;

    LIST_FOREACH (set, &lookup->state->pin_sets, link)
        if (set->id == lookup->set)
            break;
    if (set)
        set->is_being_looked_up = false;
    if (model)
        model->n_lookups--;
    if (set && model && model->state == lookup->state && set->model != model->id &&
        lookup_says_take(lookup, model, set)) {
        take(model, set);
        commit(model, true);
    }
    charge_force(&lookup->charge, 0);
    model_state_unref(lookup->state);
    free(lookup);
}

static void start_lookup(ModelRecord *model, PinSet *set, const char *path) {
    PathLookup *lookup = set->is_being_looked_up ? NULL : malloc(sizeof(*lookup) + strlen(path) + 1);

    if (!lookup)
        return;
    *lookup = (PathLookup){
        .job = {.run = lookup_run, .done = lookup_done},
        .models = model->models,
        .state = model_state_ref(model->state),
        .model = model->id,
        .set = set->id,
        .charge = {set->charge.user, RESOURCE_DESCRIPTORS},
    };
    memcpy(lookup->path, path, strlen(path) + 1);
    /* It takes a thread for as long as it stalls, like a descriptor that is being closed. */
    charge_force(&lookup->charge, 1);
    set->is_being_looked_up = true;
    model->n_lookups++;
    workers_submit(&lookup->job);
}

static void match_set(ModelRecord *model, PinSet *set) {
    const FileLocation *old = &set->file, *now = &model->location;
    /* Device numbers can change at a reboot, so they count only where stat() can settle the matter. */
    bool same_file = is_same_inode(old, now) && (old->device == now->device || !old->reachable);

    if (set->model == model->id)
        follow(model, set);
    else if ((same_file || strcmp(old->path, now->path) == 0) && !is_open_elsewhere(model, set))
        take(model, set);
    else if (old->reachable || !old->inode)
        start_lookup(model, set, old->inode ? old->path : set->path);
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
