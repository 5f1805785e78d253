#include "client/ctl/launch/program.h"

#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/replacement.h"
#include "base/text.h"
#include "client/ctl/launch/installation.h"
#include "client/flags/command.h"

typedef enum { KIND_MISSING, KIND_SCRIPT, KIND_STATIC, KIND_PRIVILEGED, KIND_DYNAMIC } ProgramKind;

bool program_find(const char *program, char ret[PATH_MAX]) {
    const char *folders = strchr(program, '/') ? NULL : getenv("PATH");

    if (!folders)
        return snprintf(ret, PATH_MAX, "%s", program) < PATH_MAX && strchr(program, '/');
    for (const char *folder = folders; *folder; folder += strspn(folder, ":")) {
        int length = (int)strcspn(folder, ":");

        if (snprintf(ret, PATH_MAX, "%.*s/%s", length, folder, program) < PATH_MAX && access(ret, X_OK) == 0)
            return true;
        folder += length;
    }
    return false;
}

static int open_program(const char *program) {
    char path[PATH_MAX];
    size_t size;

    return program_find(program, path) ? file_open_regular(path, &size) : -ENOENT;
}

static bool program_is_wrapper(const char *program, WrapperTrailer *ret) {
    int fd = open_program(program);
    bool is_wrapper = fd >= 0 && wrapper_read_trailer(fd, ret);

    if (fd >= 0)
        close(fd);
    return is_wrapper;
}

ProgramPath program_unwrapped(const char *program) {
    char found[PATH_MAX], real[PATH_MAX];
    bool is_wrapper = program_is_wrapper(program, &(WrapperTrailer){0}) && program_find(program, found) &&
                      realpath(found, real);
    ProgramPath path;

    snprintf(path.text, sizeof(path.text), "%s%s", is_wrapper ? real : program,
             is_wrapper ? WRAPPED_SUFFIX : "");
    return path;
}

static bool gains_privileges(int fd) {
    struct stat status;

    return fstat(fd, &status) == 0 && (((status.st_mode & S_ISUID) && status.st_uid != getuid()) ||
                                       ((status.st_mode & S_ISGID) && status.st_gid != getgid()) ||
                                       (getuid() != 0 && fgetxattr(fd, "security.capability", NULL, 0) > 0));
}

static ProgramKind kind_of(const char *program) {
    int fd = open_program(program);
    ProgramKind kind = KIND_SCRIPT;
    ElfW(Ehdr) header;
    ElfW(Phdr) segment;

    if (fd < 0)
        return KIND_MISSING;
    if (pread(fd, &header, sizeof(header), 0) == sizeof(header) &&
        memcmp(header.e_ident, ELFMAG, SELFMAG) == 0) {
        kind = KIND_STATIC;
        for (size_t i = 0; i < header.e_phnum; i++)
            if (pread(fd, &segment, sizeof(segment), (off_t)(header.e_phoff + i * sizeof(segment))) ==
                    sizeof(segment) &&
                segment.p_type == PT_INTERP)
                kind = gains_privileges(fd) ? KIND_PRIVILEGED : KIND_DYNAMIC;
    }
    close(fd);
    return kind;
}

int program_check_preloading(const char *program) {
    switch (kind_of(program)) {
    case KIND_STATIC:
        return fail(ENOTSUP, "it is linked statically, libc included; use a build with BUILD_SHARED_LIBS=ON");
    case KIND_PRIVILEGED:
        return fail(ENOTSUP,
                    "it gains privileges, so no library can be preloaded into it; run a copy that is not "
                    "setuid and has no capabilities");
    default:
        return 0;
    }
}

bool program_is_binary(const char *program) {
    return kind_of(program) > KIND_SCRIPT;
}

/* If the library does not get in after all, the program only prints its version. */
static int run_probe(const char *program) {
    char *argv[] = {(char *)program, "--version", NULL};
    posix_spawn_file_actions_t files;
    pid_t pid;

    posix_spawn_file_actions_init(&files);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        posix_spawn_file_actions_addopen(&files, fd, "/dev/null", O_RDWR, 0);

    int r = posix_spawnp(&pid, program_unwrapped(program).text, &files, NULL, argv, environ);
    posix_spawn_file_actions_destroy(&files);
    if (r != 0)
        return fail(r, "cannot run %s: %s", program, strerror(r));
    waitpid(pid, NULL, 0);
    return 0;
}

int program_probe(const char *program, bool is_llama, BuildReport *ret) {
    ProgramKind kind = kind_of(program);
    RunStats *run_stats = NULL;

    *ret = (BuildReport){.status = BUILD_ABSENT};
    if (kind == KIND_MISSING)
        return fail(ENOENT, "there is no program %s", program);
    if (kind == KIND_SCRIPT)
        return 0;
    if (program_check_preloading(program) < 0) {
        ret->status = is_llama ? BUILD_UNPAGEABLE : BUILD_ABSENT;
        snprintf(ret->reason, sizeof(ret->reason), "%s", error_text());
        return 0;
    }

    int r = run_stats_create(&run_stats);
    if (r == 0)
        r = installation_set_preload();
    if (r < 0)
        return r;
    run_stats->is_probe = true;
    r = run_probe(program);
    installation_unset_preload();
    *ret = run_stats->build;
    ret->reason[sizeof(ret->reason) - 1] = '\0';
    return r;
}

const char *build_cut_off_remedy(BuildReport *build) {
    char *remedy = strstr(build->reason, "; ");

    if (remedy)
        *remedy = '\0';
    return remedy ? remedy + strlen("; ") : "";
}

typedef struct {
    Wrapping *wrapping;
    char kept[PATH_MAX + sizeof(WRAPPED_SUFFIX)];
    int folder;
} WrappingPlace;

/* The folder is locked, or a second `wrap` could take the original for one that an update has left behind. */
static int place_open(WrappingPlace *place, const char *program, Wrapping *wrapping) {
    char found[PATH_MAX], folder[PATH_MAX], *path = wrapping->path;
    struct stat status;

    *wrapping = (Wrapping){0};
    *place = (WrappingPlace){wrapping, .folder = -1};
    if (!program_find(program, found))
        return fail(ENOENT, "there is no program %s in $PATH", program);
    if (!realpath(found, path) || stat(path, &status) < 0)
        return fail_errno("cannot find %s", found);
    if (!S_ISREG(status.st_mode) || !(status.st_mode & (S_IXUSR | S_IXGRP | S_IXOTH)))
        return fail(ENOEXEC, "%s is not a program", path);
    if (text_ends_with(path, WRAPPED_SUFFIX))
        return fail(EINVAL, "%s is the original of a wrapped program; leave out " WRAPPED_SUFFIX, path);
    snprintf(place->kept, sizeof(place->kept), "%s" WRAPPED_SUFFIX, path);
    snprintf(folder, sizeof(folder), "%.*s", (int)(path_last_component(path) - path), path);
    if ((place->folder = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0 ||
        flock(place->folder, LOCK_EX) < 0)
        return fail_errno("cannot lock %s", folder);
    wrapping->was_wrapped = program_is_wrapper(path, &(WrapperTrailer){0});
    if (wrapping->was_wrapped && access(place->kept, F_OK) < 0)
        return fail(ENOENT, "%s is a wrapper whose program, %s, is gone; install the program again", path,
                    place->kept);
    /* An interrupted `wrap` may have left a wrapper there instead. */
    wrapping->was_replaced = !wrapping->was_wrapped && access(place->kept, F_OK) == 0 &&
                             !program_is_wrapper(place->kept, &(WrapperTrailer){0});
    return 0;
}

static int place_close(const WrappingPlace *place, int result) {
    if (place->folder >= 0) {
        fsync(place->folder);
        close(place->folder);
    }
    if (result == -EACCES || result == -EPERM)
        return fail(-result, "%s; run this as its owner, or with sudo", error_text());
    if (result == -EROFS)
        return fail(EROFS, "%s; copy its whole folder, and wrap the copy", error_text());
    return result;
}

static int check_pageable(Wrapping *wrapping) {
    const char *path = wrapping->path;
    bool is_named_so = command_inspect((char *[]){wrapping->path, NULL}).is_llama;
    BuildReport build;

    if (access(path, R_OK | X_OK) < 0)
        return fail_errno("cannot read and run %s", path);
    if (!program_is_binary(path))
        return fail(ENOEXEC, "%s is a script; wrap the program that it starts", path);

    int r = program_probe(path, is_named_so, &build);
    if (r < 0)
        return r;
    if (build.status == BUILD_UNPAGEABLE)
        return fail(ENOTSUP, "%s cannot be paged: %s", path, build.reason);
    /* A front end may give its llama-server libraries that it cannot start without. */
    wrapping->is_unchecked = build.status == BUILD_UNKNOWN && is_named_so;
    if (!build.is_llama && !wrapping->is_unchecked)
        return fail(ENOTSUP, "%s is not llama.cpp; if it loads that later, start it with `expertctl run`",
                    path);
    return 0;
}

/* The new file has the program's owner and permissions. */
static int write_wrapper(const char *program, const char *to) {
    WrapperTrailer trailer = {.mark = WRAPPER_MARK};
    Replacement replacement = {.fd = -1};
    char template[PATH_MAX], *code = NULL;
    size_t size = 0;
    int r = installation_find(INSTALLED_EXPERTCTL, trailer.expertctl);

    if (r == 0)
        r = installation_find(INSTALLED_WRAPPER, template);
    if (r == 0)
        r = file_read_whole(template, 16 * MIB, &code, &size);
    if (r == 0)
        r = replacement_open(&replacement, program);
    if (r == 0)
        r = replacement_write(&replacement, (struct iovec[]){{code, size}, {&trailer, sizeof(trailer)}}, 2);
    if (r == 0 && snprintf(replacement.target, PATH_MAX, "%s", to) >= PATH_MAX)
        r = fail(ENAMETOOLONG, "the path of %s is too long", program);
    if (r == 0)
        r = replacement_commit(&replacement);
    replacement_close(&replacement);
    free(code);
    return r;
}

/* A process that is running follows its file to the new name, so it can still start itself again. */
static int swap_in_wrapper(const WrappingPlace *place) {
    const char *path = place->wrapping->path;
    int r = write_wrapper(path, place->kept);

    if (r < 0 || renameat2(AT_FDCWD, path, AT_FDCWD, place->kept, RENAME_EXCHANGE) == 0)
        return r;
    r = errno == EINVAL
            ? fail(ENOTSUP, "the file system of %s cannot swap two files; move it to a local one", path)
            : fail_errno("cannot replace %s", path);
    unlink(place->kept);
    return r;
}

int wrapping_add(const char *program, Wrapping *ret) {
    WrappingPlace place;
    int r = place_open(&place, program, ret);

    /* expertctl may have moved since. */
    if (r == 0 && ret->was_wrapped)
        r = write_wrapper(ret->path, ret->path);
    else if (r == 0 && (r = check_pageable(ret)) == 0)
        r = swap_in_wrapper(&place);
    return place_close(&place, r);
}

int wrapping_remove(const char *program, Wrapping *ret) {
    WrappingPlace place;
    int r = place_open(&place, program, ret);

    if (r == 0 && ret->was_wrapped && rename(place.kept, ret->path) < 0)
        r = fail_errno("cannot replace %s", ret->path);
    else if (r == 0 && access(place.kept, F_OK) == 0 && unlink(place.kept) < 0)
        r = fail_errno("cannot delete %s", place.kept);
    return place_close(&place, r);
}

bool wrapping_works(const char *path) {
    WrapperTrailer trailer;

    return program_is_wrapper(path, &trailer) && access(trailer.expertctl, X_OK) == 0;
}
