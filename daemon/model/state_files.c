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

static const StoredFormat *const formats[DOSSIER_FILES] = {&stored_profile, &stored_pins};
static char state_directory[PATH_MAX];
static LIST_HEAD(, Dossier) dossiers;

typedef struct {
    char text[PATH_MAX + 64];
} Path;

static Path path_of(const Dossier *dossier, DossierFile file, const char *suffix) {
    Path path;

    snprintf(path.text, sizeof(path.text), "%s/%s.%s%s", state_directory, dossier->fingerprint,
             formats[file]->kind, suffix);
    return path;
}

void dossiers_keep_in(const char *directory) {
    snprintf(state_directory, sizeof(state_directory), "%s", directory);
}

static void load_file(Dossier *dossier, DossierFile file) {
    Path path = path_of(dossier, file, ""), aside = path_of(dossier, file, ".damaged");
    ProtobufCMessage *message = NULL;
    int r = stored_read(formats[file], path.text, &message);

    if (r == 0) {
        r = file == DOSSIER_PINS ? dossier_put_pins(dossier, (Wire__Pins *)message)
                                 : dossier_put_profile(dossier, (Wire__Profile *)message);
        protobuf_c_message_free_unpacked(message, NULL);
    }
    if (r == 0 || r == -ENOENT)
        return;
    dossier->off_limits[file] = r != -EBADMSG || rename(path.text, aside.text) < 0;
    log_model(LOG_WARNING, dossier->name, "%s; %s", error_text(),
              dossier->off_limits[file] ? "leaving it as it is"
                                        : "starting afresh, and keeping it as .damaged");
}

void dossier_load(Dossier *dossier) {
    for (DossierFile file = 0; *state_directory && file < DOSSIER_FILES; file++)
        load_file(dossier, file);
}

Dossier *dossier_adopt(Dossier *loaded) {
    Dossier *dossier;

    LIST_FOREACH (dossier, &dossiers, link)
        if (strcmp(dossier->fingerprint, loaded->fingerprint) == 0) {
            memcpy(dossier->name, loaded->name, sizeof(dossier->name));
            dossier_free(loaded);
            dossier->n_refs++;
            return dossier;
        }
    LIST_INSERT_HEAD(&dossiers, loaded, link);
    loaded->n_refs = 1;
    return loaded;
}

void dossier_unref(Dossier *dossier) {
    if (--dossier->n_refs)
        return;
    LIST_REMOVE(dossier, link);
    dossier_free(dossier);
}

typedef struct {
    Job job;
    Dossier *dossier;
    bool wanted[DOSSIER_FILES], failed[DOSSIER_FILES];
    struct iovec contents[DOSSIER_FILES];
    char error[sizeof(((Dossier *)0)->save_error)];
} Saving;

static int write_file(const Saving *saving, DossierFile file) {
    Path path = path_of(saving->dossier, file, "");

    if (saving->dossier->off_limits[file])
        return fail(EPERM, "will not overwrite %s, which could not be read", path.text);
    return saving->contents[file].iov_base ? file_replace(path.text, &saving->contents[file], 1)
                                           : fail_no_memory();
}

static void write_files(Job *job) {
    Saving *saving = CONTAINER_OF(job, Saving, job);

    for (DossierFile file = 0; file < DOSSIER_FILES; file++) {
        saving->failed[file] = saving->wanted[file] && write_file(saving, file) < 0;
        if (saving->failed[file])
            text_copy_plain(saving->error, sizeof(saving->error), error_text());
    }
}

static void files_written(Job *job) {
    Saving *saving = CONTAINER_OF(job, Saving, job);
    Dossier *dossier = saving->dossier;

    if (*saving->error && strcmp(saving->error, dossier->save_error) != 0)
        log_model(LOG_ERR, dossier->name, "%s", saving->error);
    memcpy(dossier->save_error, saving->error, sizeof(saving->error));
    for (DossierFile file = 0; file < DOSSIER_FILES; file++) {
        dossier->changed[file] |= saving->failed[file];
        free(saving->contents[file].iov_base);
    }
    free(saving);
    dossier->saving = false;
    if (dossier->save_again)
        dossier_save(dossier);
    dossier_unref(dossier);
}

static struct iovec pack(Dossier *dossier, DossierFile file) {
    Wire__Profile *profile = file == DOSSIER_PROFILE ? dossier_profile(dossier) : NULL;
    struct iovec contents = {0};

    if (profile)
        contents.iov_base = stored_pack(&stored_profile, &profile->base, &contents.iov_len);
    if (file == DOSSIER_PINS)
        contents.iov_base = dossier_pack_pins(dossier, &contents.iov_len);
    free(profile);
    return contents;
}

void dossier_save(Dossier *dossier) {
    dossier->save_again = dossier->saving;
    if (dossier->saving || !*state_directory ||
        !(dossier->changed[DOSSIER_PROFILE] || dossier->changed[DOSSIER_PINS]))
        return;

    Saving *saving = malloc(sizeof(*saving));
    if (!saving) {
        snprintf(dossier->save_error, sizeof(dossier->save_error), "out of memory");
        return;
    }
    *saving = (Saving){.job = {.run = write_files, .done = files_written}, .dossier = dossier};
    for (DossierFile file = 0; file < DOSSIER_FILES; file++) {
        saving->wanted[file] = dossier->changed[file];
        dossier->changed[file] = false;
        if (saving->wanted[file])
            saving->contents[file] = pack(dossier, file);
    }
    dossier->saving = true;
    dossier->n_refs++;
    workers_submit(&saving->job);
}

void dossiers_save_all(void) {
    Dossier *dossier;

    LIST_FOREACH (dossier, &dossiers, link)
        dossier_save(dossier);
}
