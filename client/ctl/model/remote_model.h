/* The model that a command is about, as the daemon knows it. The user names a file, or a model that
 * `expertctl models` lists. */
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
} Target;

typedef enum {
    TARGET_FILE_OR_NAME, /* for commands that read nothing */
    TARGET_FILE_IF_DAEMON,
    TARGET_FILE_HERE, /* like the next, but never from another daemon than the first */
    TARGET_FILE,      /* if it can be had; also starts a daemon for this user, if there is none */
} TargetKind;

/* target_close() is needed after a failure too. */
int target_open(Target *target, const char *model, TargetKind kind);
void target_close(Target *target);

/* Waits, with a progress bar on a terminal, until the daemon has read `bytes` and, if `saved`, has stored
 * the model's pins and profile. */
int target_settle(Target *target, const char *activity, uint64_t bytes, bool saved);

/* Reads a profile file, and refuses another model's. Free `ret` with wire__profile__free_unpacked(). */
int target_read_profile(const Target *target, const char *path, Wire__Profile **ret);

/* Fails if the daemon has no descriptor to read the model through. */
int target_require_reads(const Target *target);
/* `expert` is numbered through the model. */
uint64_t target_expert_bytes(const Target *target, uint32_t expert);
/* Adds up those of the experts that are in the arena now. */
int target_count_resident(Target *target, const uint32_t *experts, size_t n_experts, Wire__Done *ret);
