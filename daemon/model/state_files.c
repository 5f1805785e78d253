#include "daemon/model/state_files.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "daemon/base/log.h"
#include "proto/stored.h"

static const StoredFormat *const formats[N_STATE_FILES] = {&stored_profile, &stored_pins};
static char state_directory[PATH_MAX];
static LIST_HEAD(, ModelState) states;

typedef struct {
    char text[PATH_MAX + 64];
} StatePath;

static StatePath path_of(const ModelState *state, StateFile file, const char *suffix) {
    StatePath path;

    snprintf(path.text, sizeof(path.text), "%s/%s.%s%s", state_directory, state->fingerprint,
             formats[file]->kind, suffix);
    return path;
}

void model_states_keep_in(const char *directory) {
    snprintf(state_directory, sizeof(state_directory), "%s", directory);
}

static void load_file(ModelState *state, StateFile file) {
    StatePath path = path_of(state, file, ""), aside = path_of(state, file, ".damaged");
    ProtobufCMessage *message = NULL;
    int r = stored_read(formats[file], path.text, &message);

    if (r == 0) {
        r = file == STATE_PINS ? model_state_put_pins(state, (Wire__Pins *)message)
                               : model_state_put_profile(state, (Wire__Profile *)message);
        protobuf_c_message_free_unpacked(message, NULL);
    }
    if (r == 0 || r == -ENOENT)
        return;
    state->off_limits[file] = r != -EBADMSG || rename(path.text, aside.text) < 0;
    log_model(LOG_WARNING, state->name, "%s; %s", error_text(),
              state->off_limits[file] ? "leaving it as it is"
                                      : "starting afresh, and keeping it as .damaged");
}

void model_state_load(ModelState *state) {
    for (StateFile file = 0; *state_directory && file < N_STATE_FILES; file++)
        load_file(state, file);
}

ModelState *model_state_adopt(ModelState *loaded) {
    ModelState *state;

    LIST_FOREACH (state, &states, link)
        if (strcmp(state->fingerprint, loaded->fingerprint) == 0) {
            memcpy(state->name, loaded->name, sizeof(state->name));
            model_state_free(loaded);
            state->n_refs++;
            return state;
        }
    LIST_INSERT_HEAD(&states, loaded, link);
    loaded->n_refs = 1;
    return loaded;
}

void model_state_unref(ModelState *state) {
    if (--state->n_refs)
        return;
    LIST_REMOVE(state, link);
    model_state_free(state);
}

typedef struct {
    Job job;
    ModelState *state;
    bool wanted[N_STATE_FILES], failed[N_STATE_FILES];
    struct iovec contents[N_STATE_FILES];
    char error[sizeof(((ModelState *)0)->save_error)];
} Saving;

static int write_file(const Saving *saving, StateFile file) {
    StatePath path = path_of(saving->state, file, "");

    if (saving->state->off_limits[file])
        return fail(EPERM, "will not overwrite %s, which could not be read", path.text);
    return saving->contents[file].iov_base ? file_replace(path.text, &saving->contents[file], 1)
                                           : fail_no_memory();
}

static void write_files(Job *job) {
    Saving *saving = CONTAINER_OF(job, Saving, job);

    for (StateFile file = 0; file < N_STATE_FILES; file++) {
        saving->failed[file] = saving->wanted[file] && write_file(saving, file) < 0;
        if (saving->failed[file])
            text_copy_plain(saving->error, sizeof(saving->error), error_text());
    }
}

static void files_written(Job *job) {
    Saving *saving = CONTAINER_OF(job, Saving, job);
    ModelState *state = saving->state;

    if (*saving->error && strcmp(saving->error, state->save_error) != 0)
        log_model(LOG_ERR, state->name, "%s", saving->error);
    memcpy(state->save_error, saving->error, sizeof(saving->error));
    for (StateFile file = 0; file < N_STATE_FILES; file++) {
        state->changed[file] |= saving->failed[file];
        free(saving->contents[file].iov_base);
    }
    free(saving);
    state->saving = false;
    if (state->save_again)
        model_state_save(state);
    model_state_unref(state);
}

static struct iovec pack(ModelState *state, StateFile file) {
    Wire__Profile *profile = file == STATE_PROFILE ? model_state_profile(state) : NULL;
    struct iovec contents = {0};

    if (profile)
        contents.iov_base = stored_pack(&stored_profile, &profile->base, &contents.iov_len);
    if (file == STATE_PINS)
        contents.iov_base = model_state_pack_pins(state, &contents.iov_len);
    free(profile);
    return contents;
}

void model_state_save(ModelState *state) {
    state->save_again = state->saving;
    if (state->saving || !*state_directory || !(state->changed[STATE_PROFILE] || state->changed[STATE_PINS]))
        return;

    Saving *saving = malloc(sizeof(*saving));
    if (!saving) {
        snprintf(state->save_error, sizeof(state->save_error), "out of memory");
        return;
    }
    *saving = (Saving){.job = {.run = write_files, .done = files_written}, .state = state};
    for (StateFile file = 0; file < N_STATE_FILES; file++) {
        saving->wanted[file] = state->changed[file];
        state->changed[file] = false;
        if (saving->wanted[file])
            saving->contents[file] = pack(state, file);
    }
    state->saving = true;
    state->n_refs++;
    workers_submit(&saving->job);
}

void model_states_save_all(void) {
    ModelState *state;

    LIST_FOREACH (state, &states, link)
        model_state_save(state);
}
