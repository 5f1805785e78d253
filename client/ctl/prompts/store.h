/* The folder of kept prompts, which only its user can enter. Several savers share it.
 *
 * A file holds one slot's state exactly as llama-server wrote it, and its name says all else:
 *
 *     VERSION-KEY-CHECKSUM-SLOT-TOKENS-MODEL.prompt
 *
 * So one rename commits a file, and no name ever gets other contents. The checksum is seeded with the key,
 * so a file that is renamed to another key fails it. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

typedef struct {
    char name[NAME_MAX + 1];
    char model[128]; /* This and the next four are unset for a name of another version. */
    uint64_t key, checksum;
    unsigned slot, n_tokens;
    uint64_t bytes;
    struct timespec used;
} KeptPrompt;

typedef struct {
    char path[PATH_MAX];
    int fd;
    KeptPrompt *prompts; /* as of the last store_list(), with the most recently used first */
    size_t n_prompts, capacity;
} PromptStore;

/* The folder that this process's environment gives. */
int store_find_folder(char ret[PATH_MAX]);
/* It also deletes what dead servers have left. Returns -ENOENT if there is no folder, unless it `creates`
 * one. store_close() is needed after a failure too. */
int store_open(PromptStore *store, const char *path, bool creates);
void store_close(PromptStore *store);
int store_list(PromptStore *store);
int store_delete(PromptStore *store, const KeptPrompt *prompt);

/* Makes a folder that is this process's for as long as it lives. */
int store_make_workspace(PromptStore *store, char ret[PATH_MAX]);
void store_remove_workspace(const char *path);

/* Fails with -EBADMSG if the file is not what was saved. It counts as a use. */
int store_check(PromptStore *store, const KeptPrompt *prompt);
/* Moves the file at `path` in, as `prompt` describes it. That replaces what the slot had, and then the least
 * recently used files go until all fit in `limit`. A prompt without tokens only deletes. */
int store_commit(PromptStore *store, const char *path, KeptPrompt *prompt, uint64_t limit);
