#include "client/ctl/prompts/store.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/array.h"
#include "base/error.h"
#include "base/file.h"
#include "base/size.h"
#include "base/text.h"

#define VERSION "1"
#define SUFFIX ".prompt"
#define WORKSPACE_PREFIX "server-"

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    remove(path);
    return 0;
}

void store_remove_workspace(const char *path) {
    nftw(path, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

/* A workspace's owner holds a lock on it. The store's own lock covers the time before it has that. */
static void remove_abandoned(const PromptStore *store) {
    DIR *listing = opendir(store->path);
    char path[2 * PATH_MAX];

    flock(store->fd, LOCK_EX);
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        int fd = text_starts_with(entry->d_name, WORKSPACE_PREFIX)
                     ? openat(store->fd, entry->d_name, O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)
                     : -1;

        snprintf(path, sizeof(path), "%s/%s", store->path, entry->d_name);
        if (fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) == 0)
            store_remove_workspace(path);
        if (fd >= 0)
            close(fd);
    }
    flock(store->fd, LOCK_UN);
    if (listing)
        closedir(listing);
}

int store_find_folder(char ret[PATH_MAX]) {
    return path_of_user("XDG_CACHE_HOME", ".cache", "expertd/prompts", ret)
               ? 0
               : fail(ENOENT, "neither $XDG_CACHE_HOME nor $HOME names a folder for prompts");
}

int store_open(PromptStore *store, const char *path, bool creates) {
    struct stat status;

    *store = (PromptStore){.fd = -1};
    snprintf(store->path, sizeof(store->path), "%s", path);

    int r = creates ? directory_make(store->path) : 0;
    if (r < 0)
        return r;
    if ((store->fd = open(store->path, O_DIRECTORY | O_CLOEXEC)) < 0 || fstat(store->fd, &status) < 0)
        return fail_errno("cannot open %s", store->path);
    if (status.st_uid != geteuid())
        return fail(EPERM, "%s belongs to another user", store->path);
    if ((status.st_mode & (S_IRWXG | S_IRWXO)) && fchmod(store->fd, S_IRWXU) < 0)
        return fail_errno("cannot make %s private", store->path);
    remove_abandoned(store);
    return 0;
}

void store_close(PromptStore *store) {
    if (store->fd >= 0)
        close(store->fd);
    free(store->prompts);
}

int store_make_workspace(PromptStore *store, char ret[PATH_MAX]) {
    if (snprintf(ret, PATH_MAX, "%s/" WORKSPACE_PREFIX "XXXXXX", store->path) >= PATH_MAX - NAME_MAX)
        return fail(ENAMETOOLONG, "the path of the folder for prompts is too long");
    flock(store->fd, LOCK_EX);

    int r = mkdtemp(ret) && flock(open(ret, O_DIRECTORY | O_CLOEXEC), LOCK_EX) == 0
                ? 0
                : fail_errno("cannot make a folder in %s", store->path);
    flock(store->fd, LOCK_UN);
    return r;
}

static void parse_name(KeptPrompt *prompt) {
    char *at = prompt->name + strlen(VERSION);
    uint64_t numbers[4];

    for (size_t i = 0; i < N_ELEMENTS(numbers); i++) {
        if (!text_starts_with(prompt->name, VERSION) || *at != '-')
            return;
        numbers[i] = strtoull(at + 1, &at, i < 2 ? 16 : 10);
    }
    if (*at++ != '-')
        return;
    prompt->key = numbers[0];
    prompt->checksum = numbers[1];
    prompt->slot = (unsigned)numbers[2];
    prompt->n_tokens = (unsigned)numbers[3];
    text_copy_plain(prompt->model, MIN(sizeof(prompt->model), strlen(at) - strlen(SUFFIX) + 1), at);
}

static int compare_uses(const void *left, const void *right) {
    const struct timespec *a = &((const KeptPrompt *)left)->used, *b = &((const KeptPrompt *)right)->used;

    return a->tv_sec != b->tv_sec ? (a->tv_sec < b->tv_sec ? 1 : -1) : (int)(b->tv_nsec - a->tv_nsec);
}

int store_list(PromptStore *store) {
    DIR *listing = opendir(store->path);
    struct stat status;
    int r = listing ? 0 : fail_errno("cannot read %s", store->path);

    store->n_prompts = 0;
    for (const struct dirent *entry; listing && r == 0 && (entry = readdir(listing));) {
        if (!text_ends_with(entry->d_name, SUFFIX) ||
            fstatat(store->fd, entry->d_name, &status, AT_SYMLINK_NOFOLLOW) < 0 || !S_ISREG(status.st_mode))
            continue;
        if (!RESERVE(store->prompts, store->capacity, store->n_prompts + 1)) {
            r = fail_no_memory();
            break;
        }

        KeptPrompt *prompt = &store->prompts[store->n_prompts++];
        *prompt = (KeptPrompt){.bytes = (uint64_t)status.st_size, .used = status.st_mtim};
        snprintf(prompt->name, sizeof(prompt->name), "%s", entry->d_name);
        parse_name(prompt);
    }
    if (listing)
        closedir(listing);
    if (store->n_prompts)
        qsort(store->prompts, store->n_prompts, sizeof(KeptPrompt), compare_uses);
    return r;
}

int store_delete(PromptStore *store, const KeptPrompt *prompt) {
    return unlinkat(store->fd, prompt->name, 0) < 0 && errno != ENOENT
               ? fail_errno("cannot delete %s/%s", store->path, prompt->name)
               : 0;
}

/* The slot and the length are covered too, since they are not in the contents. */
static int compute_checksum(int fd, const KeptPrompt *prompt, uint64_t *ret) {
    static char buffer[256 * KIB];
    XXH3_state_t state = {0};
    ssize_t n;

    XXH3_64bits_reset_withSeed(&state, prompt->key);
    XXH3_64bits_update(&state, (uint32_t[]){prompt->slot, prompt->n_tokens}, 2 * sizeof(uint32_t));
    while ((n = read(fd, buffer, sizeof(buffer))) > 0)
        XXH3_64bits_update(&state, buffer, (size_t)n);
    *ret = XXH3_64bits_digest(&state);
    return (int)n;
}

int store_check(PromptStore *store, const KeptPrompt *prompt) {
    int fd = openat(store->fd, prompt->name, O_RDONLY | O_CLOEXEC), r = 0;
    uint64_t checksum = 0;

    if (fd < 0 || compute_checksum(fd, prompt, &checksum) < 0)
        r = fail_errno("its file cannot be read");
    else if (checksum != prompt->checksum)
        r = fail(EBADMSG, "its file is damaged, or is not the one that was saved");
    else
        futimens(fd, NULL);
    if (fd >= 0)
        close(fd);
    return r;
}

static int move_in(PromptStore *store, const char *path, KeptPrompt *prompt) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    struct stat status = {0};
    int r = fd < 0 || fstat(fd, &status) < 0 || compute_checksum(fd, prompt, &prompt->checksum) < 0 ||
                    fdatasync(fd) < 0
                ? fail_errno("cannot write to %s", store->path)
                : 0;

    /* The server does not notice a write that fails as it closes the file. */
    if (r == 0 && (uint64_t)status.st_size < prompt->bytes)
        r = fail(ENOSPC, "the file was cut short");
    if (fd >= 0) {
        posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
        close(fd);
    }
    for (char *slash; (slash = strchr(prompt->model, '/'));)
        *slash = '_';
    snprintf(prompt->name, sizeof(prompt->name), VERSION "-%016" PRIx64 "-%016" PRIx64 "-%u-%u-%s" SUFFIX,
             prompt->key, prompt->checksum, prompt->slot, prompt->n_tokens, prompt->model);
    return r == 0 && renameat(AT_FDCWD, path, store->fd, prompt->name) < 0
               ? fail_errno("cannot write to %s", store->path)
               : r;
}

int store_commit(PromptStore *store, const char *path, KeptPrompt *prompt, uint64_t limit) {
    uint64_t total = 0;
    int r = !prompt->n_tokens       ? 0
            : prompt->bytes > limit ? fail(EFBIG, "it takes %s, and --keep-prompts allows %s",
                                           size_format(prompt->bytes).text, size_format(limit).text)
                                    : move_in(store, path, prompt);

    if (r == 0)
        r = store_list(store);
    for (size_t i = 0; r == 0 && i < store->n_prompts; i++) {
        const KeptPrompt *other = &store->prompts[i];

        if (strcmp(other->name, prompt->name) == 0)
            continue;
        if ((other->key == prompt->key && other->slot == prompt->slot) ||
            (total += other->bytes) + (prompt->n_tokens ? prompt->bytes : 0) > limit)
            r = store_delete(store, other);
    }
    return r;
}
