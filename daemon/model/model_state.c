#include "daemon/model/model_state.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/replacement.h"
#include "base/text.h"
#include "daemon/base/log.h"
#include "daemon/io/workers.h"
#include "daemon/model/state_directory.h"
#include "proto/stored.h"

static const StoredFormat *const formats[N_STATE_FILES] = {&stored_profile, &stored_pins};
static ModelStateList states;
static size_t n_saving;

const ModelStateList *model_states(void) {
    return &states;
}

ModelState *model_state_get(const Fingerprint *fingerprint) {
    ModelState *state;

    LIST_FOREACH (state, &states, link)
        if (strcmp(state->fingerprint.text, fingerprint->text) == 0)
            return model_state_ref(state);
    state = calloc(1, sizeof(*state));
    if (!state)
        return NULL;
    state->fingerprint = *fingerprint;
    state->profile_charge.resource = RESOURCE_STATE;
    LIST_INSERT_HEAD(&states, state, link);
    return model_state_ref(state);
}

ModelState *model_state_ref(ModelState *state) {
    state->n_refs++;
    return state;
}

void model_state_unref(ModelState *state) {
    if (!state || --state->n_refs)
        return;
    workers_free(state->profile);
    state->profile = NULL;
    state->changed[STATE_PROFILE] = false;
    /* Pins whose removal could not be saved would come back with the next daemon, so it is tried again. */
    if (state->profile_charge.amount || !LIST_EMPTY(&state->pin_sets) || state->off_limits[STATE_PINS] ||
        state->changed[STATE_PINS])
        return;
    LIST_REMOVE(state, link);
    free(state);
}

PinSet *model_state_find_pins(const ModelState *state, uint64_t model, const User *user) {
    PinSet *set;

    LIST_FOREACH (set, &state->pin_sets, link)
        if (set->model == model && (!user || set->charge.user == user))
            return set;
    return NULL;
}

typedef struct {
    char text[PATH_MAX + 64];
} StatePath;

static StatePath path_of(const Fingerprint *fingerprint, StateFile file, const char *suffix) {
    StatePath path;

    snprintf(path.text, sizeof(path.text), "%s/%s.%s%s", state_directory_path(), fingerprint->text,
             formats[file]->kind, suffix);
    return path;
}

/* Deals with the result of reading a file. Returns whether the file may be overwritten. */
static bool is_replaceable(const Fingerprint *fingerprint, StateFile file, int result) {
    if (result == 0 || result == -ENOENT)
        return true;

    bool set_aside = result == -EBADMSG && rename(path_of(fingerprint, file, "").text,
                                                  path_of(fingerprint, file, ".damaged").text) == 0;
    log_line(LOG_WARNING, "%s; %s", error_text(),
             set_aside ? "starting afresh, and keeping it as .damaged" : "leaving it as it is");
    return set_aside;
}

bool model_state_read_profile(Profile *profile) {
    ProtobufCMessage *message = NULL;

    if (!*state_directory_path())
        return true;

    int r = stored_read(&stored_profile, path_of(&profile->fingerprint, STATE_PROFILE, "").text, &message);
    if (r == 0) {
        r = profile_replace(profile, (Wire__Profile *)message);
        protobuf_c_message_free_unpacked(message, NULL);
    }
    return is_replaceable(&profile->fingerprint, STATE_PROFILE, r);
}

static void free_sets(PinSetList *sets) {
    for (PinSet *set = LIST_FIRST(sets), *next; set; set = next) {
        next = LIST_NEXT(set, link);
        pin_set_free(set);
    }
    LIST_INIT(sets);
}

static int adopt_pins(ModelState *state, const Wire__Pins *pins, const char *path) {
    int r =
        strcmp(pins->fingerprint, state->fingerprint.text) == 0 ? 0 : fail(EBADMSG, "it is of another model");

    text_copy_plain(state->name, sizeof(state->name), pins->name);
    for (size_t i = 0; r == 0 && i < pins->n_users; i++) {
        PinSet *set = NULL;

        if (pins->users[i]->n_experts && (r = pin_set_parse(pins->users[i], &set)) == 0)
            LIST_INSERT_HEAD(&state->pin_sets, set, link);
    }
    if (r < 0)
        free_sets(&state->pin_sets);
    return r < 0 ? fail(-r, "cannot use %s: %s", path, error_text()) : 0;
}

/* A profile is read here only to learn its owner. Any damage is dealt with when its model is opened. */
static void scan_file(ModelState *state, StateFile file) {
    StatePath path = path_of(&state->fingerprint, file, "");
    ProtobufCMessage *message = NULL;
    struct stat status;
    int r = stored_read(formats[file], path.text, &message);

    if (file == STATE_PINS) {
        r = r < 0 ? r : adopt_pins(state, (Wire__Pins *)message, path.text);
        state->off_limits[file] = !is_replaceable(&state->fingerprint, file, r);
    } else if (r == 0 && ((Wire__Profile *)message)->owner && stat(path.text, &status) == 0) {
        state->profile_charge.user = user_get((uid_t)(((Wire__Profile *)message)->owner - 1));
        charge_force(&state->profile_charge, MAX((uint64_t)status.st_size, SMALLEST_STATE_CHARGE));
    }
    if (message)
        protobuf_c_message_free_unpacked(message, NULL);
}

static void scan_entry(DIR *listing, const char *name) {
    size_t length = strspn(name, "0123456789abcdef");
    Fingerprint fingerprint = {0};

    if (length != sizeof(fingerprint.text) - 1 || name[length] != '.')
        return;
    memcpy(fingerprint.text, name, length);
    if (text_ends_with(name, ".tmp"))
        unlinkat(dirfd(listing), name, 0);
    for (StateFile file = 0; file < N_STATE_FILES; file++) {
        ModelState *state =
            strcmp(name + length + 1, formats[file]->kind) == 0 ? model_state_get(&fingerprint) : NULL;

        if (state)
            scan_file(state, file);
        model_state_unref(state);
    }
}

void model_states_scan(void) {
    DIR *listing = opendir(state_directory_path());

    if (!listing)
        return;
    for (const struct dirent *entry; (entry = readdir(listing));)
        scan_entry(listing, entry->d_name);
    closedir(listing);
}

/* A worker reads only this, the state's fingerprint and its profile. */
typedef struct {
    Job job;
    ModelState *state;
    bool wanted[N_STATE_FILES], off_limits[N_STATE_FILES];
    char name[MAX_NAME_BYTES];
    PinSetList pin_sets; /* copies */
    size_t n_pin_sets;
    bool lacks_memory;
    uint64_t owner;
    size_t profile_size;
    JobResult over_quota; /* a failure if the profile may not grow past `profile_size` */
    JobResult results[N_STATE_FILES];
} Saving;

/* It takes over `bytes`, which is NULL when out of memory. */
static int write_bytes(const Saving *saving, StateFile file, void *bytes, size_t size) {
    StatePath path = path_of(&saving->state->fingerprint, file, "");
    int r = bytes ? file_replace(path.text, &(struct iovec){bytes, size}, 1) : fail_no_memory();

    free(bytes);
    return r;
}

static int write_profile(Saving *saving) {
    Wire__Profile *message = profile_describe(saving->state->profile);
    size_t size = 0;

    if (!message)
        return fail_no_memory();
    message->owner = saving->owner;

    void *bytes = stored_pack(&stored_profile, &message->base, &size);
    free(message);
    if (saving->over_quota.result < 0 && size > saving->profile_size) {
        free(bytes);
        return job_result_take(&saving->over_quota);
    }
    saving->profile_size = size;
    return write_bytes(saving, STATE_PROFILE, bytes, size);
}

static int write_pins(Saving *saving) {
    StatePath path = path_of(&saving->state->fingerprint, STATE_PINS, "");
    Wire__Pins pins = WIRE__PINS__INIT;
    const PinSet *set;
    size_t size = 0;

    if (saving->lacks_memory)
        return fail_no_memory();
    if (!saving->n_pin_sets)
        return unlink(path.text) < 0 && errno != ENOENT ? fail_errno("cannot remove %s", path.text) : 0;

    pins.fingerprint = saving->state->fingerprint.text;
    pins.name = saving->name;
    pins.users = calloc(saving->n_pin_sets, sizeof(void *));
    LIST_FOREACH (set, &saving->pin_sets, link)
        if (pins.users && (pins.users[pins.n_users] = pin_set_describe(set)))
            pins.n_users++;

    void *bytes = pins.n_users == saving->n_pin_sets ? stored_pack(&stored_pins, &pins.base, &size) : NULL;
    while (pins.n_users)
        free(pins.users[--pins.n_users]);
    free(pins.users);
    return write_bytes(saving, STATE_PINS, bytes, size);
}

static int write_file(Saving *saving, StateFile file) {
    if (saving->off_limits[file])
        return fail(EPERM, "will not overwrite %s, which could not be read",
                    path_of(&saving->state->fingerprint, file, "").text);

    int r = state_directory_ensure();
    if (r < 0)
        return r;
    return file == STATE_PINS ? write_pins(saving) : write_profile(saving);
}

static void write_files(Job *job) {
    Saving *saving = CONTAINER_OF(job, Saving, job);

    for (StateFile file = 0; file < N_STATE_FILES; file++)
        if (saving->wanted[file])
            job_result_keep(&saving->results[file], write_file(saving, file));
}

static void files_written(Job *job) {
    Saving *saving = CONTAINER_OF(job, Saving, job);
    ModelState *state = saving->state;
    char error[sizeof(state->save_error)] = "";

    for (StateFile file = 0; file < N_STATE_FILES; file++)
        if (saving->results[file].result < 0) {
            text_copy_plain(error, sizeof(error), saving->results[file].cause);
            state->changed[file] = true;
        }
    if (*error && strcmp(error, state->save_error) != 0)
        log_model(LOG_ERR, state->name, "%s", error);
    memcpy(state->save_error, error, sizeof(error));
    if (saving->wanted[STATE_PROFILE] && saving->results[STATE_PROFILE].result == 0)
        charge_force(&state->profile_charge, MAX(saving->profile_size, SMALLEST_STATE_CHARGE));
    free_sets(&saving->pin_sets);
    free(saving);
    n_saving--;
    state->saving = false;
    if (state->save_again)
        model_state_save(state);
    model_state_unref(state);
}

static void copy_pins(Saving *saving) {
    const PinSet *set;

    memcpy(saving->name, saving->state->name, sizeof(saving->name));
    LIST_FOREACH (set, &saving->state->pin_sets, link) {
        PinSet *copy = pin_set_copy(set);

        if (copy)
            LIST_INSERT_HEAD(&saving->pin_sets, copy, link);
        saving->lacks_memory |= !copy;
        saving->n_pin_sets++;
    }
}

void model_state_save(ModelState *state) {
    state->save_again = state->saving;
    if (!*state_directory_path())
        memset(state->changed, 0, sizeof(state->changed));
    if (state->saving || !(state->changed[STATE_PROFILE] || state->changed[STATE_PINS]))
        return;

    Saving *saving = malloc(sizeof(*saving));
    if (!saving) {
        snprintf(state->save_error, sizeof(state->save_error), "out of memory");
        return;
    }
    *saving = (Saving){.job = {.run = write_files, .done = files_written}, .state = model_state_ref(state)};
    for (StateFile file = 0; file < N_STATE_FILES; file++) {
        saving->wanted[file] = state->changed[file];
        saving->off_limits[file] = state->off_limits[file];
        state->changed[file] = false;
    }
    if (saving->wanted[STATE_PINS])
        copy_pins(saving);
    if (saving->wanted[STATE_PROFILE]) {
        saving->owner = (uint64_t)state->profile_charge.user->uid + 1;
        saving->profile_size = state->profile_charge.amount;
        job_result_keep(&saving->over_quota, quota_check(state->profile_charge.user, RESOURCE_STATE));
    }
    state->saving = true;
    n_saving++;
    workers_submit(&saving->job);
}

void model_states_save_changed(void) {
    for (ModelState *state = LIST_FIRST(&states), *next; state; state = next) {
        next = LIST_NEXT(state, link);
        model_state_save(model_state_ref(state));
        model_state_unref(state);
    }
}

static void save_afresh(void) {
    ModelState *state;

    LIST_FOREACH (state, &states, link) {
        state->changed[STATE_PINS] |= !LIST_EMPTY(&state->pin_sets);
        state->changed[STATE_PROFILE] |= state->profile && state->profile_charge.amount;
        state->off_limits[STATE_PINS] = state->off_limits[STATE_PROFILE] = false;
        charge_force(&state->profile_charge, 0);
    }
    model_states_save_changed();
}

bool model_states_are_saving(void) {
    return n_saving;
}

static struct {
    Job job;
    bool under_way, has_failed;
    JobResult outcome;
} inspection;

static void inspection_run(Job *job) {
    job_result_keep(&inspection.outcome, state_directory_ensure());
}

static void inspection_done(Job *job) {
    bool failed = job_result_take(&inspection.outcome) < 0;

    if (failed && !inspection.has_failed)
        log_line(LOG_ERR, "pins and profiles cannot be saved: %s", error_text());
    inspection.has_failed = failed;
    inspection.under_way = false;
    if (state_directory_was_remade())
        save_afresh();
}

void model_states_inspect_directory(void) {
    if (inspection.under_way || !*state_directory_path())
        return;
    inspection.under_way = true;
    inspection.job = (Job){.run = inspection_run, .done = inspection_done};
    workers_submit(&inspection.job);
}
