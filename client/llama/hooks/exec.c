/* Stands in for libc's calls that start programs, so that a launcher which clears or replaces the environment
 * still passes on this library and expertctl's addresses. It does so only under `expertctl run`.
 *
 * These may run in the child of a vfork(), so they allocate nothing and change no variable. */
#include <alloca.h>
#include <dlfcn.h>
#include <errno.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/macros.h"
#include "base/text.h"
#include "proto/run_stats.h"

#define PRELOAD "LD_PRELOAD="

typedef int (*Exec)(const char *, char *const *, char *const *);
typedef __typeof__(&posix_spawn) Spawn;

static struct {
    Exec execve, execvpe;
    Spawn posix_spawn, posix_spawnp;
    __typeof__(&fexecve) fexecve;
} libc;

/* The first is how the loader was told of this library. The rest are whole entries, or NULL. */
static char *library, *variables[3];

static void find_libc(void) {
    if (libc.execve)
        return;
    libc.execvpe = dlsym(RTLD_NEXT, "execvpe");
    libc.posix_spawn = dlsym(RTLD_NEXT, "posix_spawn");
    libc.posix_spawnp = dlsym(RTLD_NEXT, "posix_spawnp");
    libc.fexecve = dlsym(RTLD_NEXT, "fexecve");
    libc.execve = dlsym(RTLD_NEXT, "execve");
}

__attribute__((constructor)) static void note_environment(void) {
    static const char *const names[N_ELEMENTS(variables)] = {RUN_STATS_VARIABLE, "EXPERTD_SOCKET",
                                                             "XDG_RUNTIME_DIR"};
    Dl_info own;

    find_libc();
    /* expertctl chooses for itself which of its children get the library. */
    if (!getenv(RUN_STATS_VARIABLE) || strcmp(program_invocation_short_name, "expertctl") == 0 ||
        !dladdr(&library, &own))
        return;
    for (size_t i = 0; i < N_ELEMENTS(names); i++)
        if (getenv(names[i]) && asprintf(&variables[i], "%s=%s", names[i], getenv(names[i])) < 0)
            variables[i] = NULL;
    library = strdup(own.dli_fname);
}

/* Returns the last entry for the variable of `entry`, since that is the one that the loader takes. */
static char *const *find_entry(char *const *environment, const char *entry) {
    char *const *found = NULL;

    for (; environment && *environment; environment++)
        found = strncmp(*environment, entry, strcspn(entry, "=") + 1) == 0 ? environment : found;
    return found;
}

/* The bytes that restore() needs. */
static size_t room_for(char *const *environment) {
    char *const *preload = find_entry(environment, PRELOAD);
    size_t n = N_ELEMENTS(variables) + 2;

    for (; environment && *environment; environment++)
        n++;
    return n * sizeof(char *) + (preload ? strlen(*preload) : 0) + sizeof(PRELOAD ":") +
           (library ? strlen(library) : 0);
}

/* In another root directory the loader would only complain that the library is missing. */
static char *const *restore(char *const *environment, void *room) {
    char *const *preload = find_entry(environment, PRELOAD);
    /* In a folder whose name the loader cannot take, the library goes by a descriptor's path. */
    bool has_library =
        preload && library && (strstr(*preload, library) || strstr(*preload, "libexpertd-llama.so"));
    char **restored = room, **end = restored;

    find_libc();
    if (!library || (!has_library && access(library, R_OK) < 0))
        return environment;
    for (char *const *entry = environment; entry && *entry; entry++)
        if (has_library || !text_starts_with(*entry, PRELOAD))
            *end++ = *entry;
    for (size_t i = 0; i < N_ELEMENTS(variables); i++)
        if (variables[i] && !find_entry(environment, variables[i]))
            *end++ = variables[i];
    if (!has_library) {
        char *text = end[0] = (char *)(end + 2);

        end++;
        text = stpcpy(text, preload ? *preload : PRELOAD);
        stpcpy(text[-1] == '=' ? text : stpcpy(text, ":"), library);
    }
    *end = NULL;
    return restored;
}

/* The memory must be the frame's of the function that makes the call. */
#define RESTORED(environment) char *const *restored = restore(environment, alloca(room_for(environment)))

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's are reserved names. */

EXPORTED int execve(const char *path, char *const argv[], char *const environment[]) {
    RESTORED(environment);
    return libc.execve(path, argv, restored);
}

EXPORTED int execvpe(const char *file, char *const argv[], char *const environment[]) {
    RESTORED(environment);
    return libc.execvpe(file, argv, restored);
}

EXPORTED int fexecve(int fd, char *const argv[], char *const environment[]) {
    RESTORED(environment);
    return libc.fexecve(fd, argv, restored);
}

EXPORTED int execv(const char *path, char *const argv[]) {
    return execve(path, argv, environ);
}

EXPORTED int execvp(const char *file, char *const argv[]) {
    return execvpe(file, argv, environ);
}

EXPORTED int posix_spawn(pid_t *pid, const char *path, const posix_spawn_file_actions_t *files,
                         const posix_spawnattr_t *attributes, char *const argv[], char *const environment[]) {
    RESTORED(environment);
    return libc.posix_spawn(pid, path, files, attributes, argv, restored);
}

EXPORTED int posix_spawnp(pid_t *pid, const char *file, const posix_spawn_file_actions_t *files,
                          const posix_spawnattr_t *attributes, char *const argv[],
                          char *const environment[]) {
    RESTORED(environment);
    return libc.posix_spawnp(pid, file, files, attributes, argv, restored);
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
