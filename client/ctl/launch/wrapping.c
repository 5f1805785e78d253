#include "client/ctl/launch/wrapping.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "client/ctl/launch/installation.h"
#include "client/ctl/launch/program.h"
#include "client/flags/command.h"

typedef struct {
    Wrapping *wrapping;
    char kept[PATH_MAX + sizeof(WRAPPED_SUFFIX)];
    int folder;
} Place;

/* The folder is locked, or a second `wrap` could take the original for one that an update has left behind. */
static int place_open(Place *place, const char *program, Wrapping *wrapping) {
    char found[PATH_MAX], folder[PATH_MAX], *path = wrapping->path;
    struct stat status;

    *wrapping = (Wrapping){0};
    *place = (Place){wrapping, .folder = -1};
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

static int place_close(const Place *place, int result) {
    if (place->folder >= 0) {
        fsync(place->folder);
        close(place->folder);
    }
    if (result == -EACCES || result == -EPERM)
        return fail(-result, "%s; run this as its owner, or with sudo", error_text());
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
    if (build.verdict == BUILD_UNPAGEABLE)
        return fail(ENOTSUP, "%s cannot be paged: %s", path, build.reason);
    /* A front end may give its llama-server libraries that it cannot start without. */
    wrapping->is_unchecked = build.verdict == BUILD_UNKNOWN && is_named_so;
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
    int r = installation_expertctl(trailer.expertctl);

    if (r == 0)
        r = installation_wrapper(template);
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
static int swap_in_wrapper(const Place *place) {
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
    Place place;
    int r = place_open(&place, program, ret);

    /* expertctl may have moved since. */
    if (r == 0 && ret->was_wrapped)
        r = write_wrapper(ret->path, ret->path);
    else if (r == 0 && (r = check_pageable(ret)) == 0)
        r = swap_in_wrapper(&place);
    return place_close(&place, r);
}

int wrapping_remove(const char *program, Wrapping *ret) {
    Place place;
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
