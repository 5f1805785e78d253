/* The model that a command names, as the daemon knows it. The user gives a file, or a model that
 * `expertctl models` lists.
 *
 * The daemon opens no path, and reads only through a client's descriptors. So for a file, this process
 * becomes a client that computes nothing, and stays one until the model is closed. A model that is known
 * only by name can be read only while its engine runs. */
#pragma once

#include <limits.h>

#include "client/ctl/model/checkpoint.h"
#include "client/ctl/remote/remote.h"

typedef struct {
    Remote remote;
    Checkpoint file; /* its catalog is NULL if the model was given by name */
    char path[PATH_MAX];
    expertd_client *client; /* passes the model's files to the daemon and keeps them open */
    uint64_t id;
    bool is_running; /* some client has it open, if only this one */
    Wire__ToClient *answer;
    const Wire__Profile *profile; /* points into `answer`; also gives the name and the groups */
} RemoteModel;

typedef enum {
    ACCESS_FILE_OR_NAME, /* for commands that read nothing */
    ACCESS_FILE_IF_DAEMON,
    ACCESS_FILE_HERE, /* like the next, but never from another daemon than the first */
    ACCESS_FILE,      /* if it can be had; also starts a daemon for this user, if there is none */
} ModelAccess;

/* remote_model_close() is needed after a failure too. */
int remote_model_open(RemoteModel *model, const char *name, ModelAccess kind);
void remote_model_close(RemoteModel *model);

/* Waits, with a progress bar on a terminal, until the daemon has read `bytes` and, if `saved`, has stored
 * the model's pins and profile. */
int remote_model_wait(RemoteModel *model, const char *activity, uint64_t bytes, bool saved);

/* Reads a profile file, and refuses another model's. Free `ret` with wire__profile__free_unpacked(). */
int remote_model_read_profile(const RemoteModel *model, const char *path, Wire__Profile **ret);

/* Fails if the daemon has no descriptor to read the model through. */
int remote_model_require_reads(const RemoteModel *model);
/* `expert` is numbered through the model. */
uint64_t remote_model_expert_bytes(const RemoteModel *model, uint32_t expert);
/* Adds up those of the experts that are in the arena now. */
int remote_model_count_resident(RemoteModel *model, const uint32_t *experts, size_t n_experts,
                                Wire__Done *ret);
