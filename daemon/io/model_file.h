/* A model file, as one client opened it. Reads for a client go through that client's own descriptors, so it
 * can load only what it can read, and the daemon keeps no file open that no client uses. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#include "daemon/base/quota.h"
#include "daemon/io/identity.h"

typedef struct {
    int fd;
    Charge charge;
    atomic_bool direct; /* reads bypass the page cache */
    uint64_t n_failed_reads;
    struct Mirror *mirrors;
    bool is_copy; /* it is a mirror's, so a read fails with ESTALE once the file has changed */

    /* model_file_inspect() sets these two. */
    char *path; /* the kernel's name for it, which may be of another mount namespace */
    FileFacts facts;
    KnownFile *known; /* NULL until identity_open() */
} ModelFile;

/* One read, in progress. All but `needed` are multiples of READ_UNIT, as O_DIRECT asks. */
typedef struct {
    ModelFile *file;
    char *to;
    uint64_t offset, length;
    uint64_t needed; /* the file may end after this many of the bytes */
    uint64_t done;
    bool buffered; /* it went through the page cache */
    int error;     /* an errno; ENODATA means that the file ended too soon */
} FileRead;

/* Takes `fd`, even on failure. */
int model_file_new(int fd, User *payer, ModelFile **ret);
void model_file_free(ModelFile *file);

/* Checks that it is a readable regular file, and turns on O_DIRECT if it can. It may stall. */
int model_file_inspect(ModelFile *file);

/* Whether the file has been opened again since, with another size or mtime. On FUSE an old descriptor may go
 * on giving the old bytes, so it must not fill slices that others share. */
bool model_file_is_outdated(const ModelFile *file);

/* Takes the result of one system call, a count or a negative errno. Returns whether the read has ended.
 * It may stall. */
bool file_read_advance(FileRead *read, int64_t result);
/* Carries the read on to its end with pread(). It may stall. */
void file_read_finish(FileRead *read);
/* Records the cause of a failed read, with its file and offset, and returns the negative errno. */
int file_read_failure(const FileRead *read);
