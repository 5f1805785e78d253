/* The processes below this one, among which it finds any llama.cpp that runs without the preload library.
 *
 * The library follows libc's ways of starting a program, but a launcher that is static or written in Go
 * can drop it, and so does sudo. Nothing announces such a process, so this looks through /proc. A process
 * is looked at until it proves to be paged or not, and afresh if it starts another program. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

typedef struct {
    pid_t pid;
    ino_t program; /* The inode of its executable, which tells when it has started another. */
    bool is_judged, is_seen;
} Descendant;

/* It starts zeroed. */
typedef struct {
    Descendant *known;
    size_t n_known, capacity;
} Descendants;

/* Calls `found` once for each that is not paged, with the reason in error_text(). Returns whether any process
 * is new. */
bool descendants_find_unpaged(Descendants *descendants,
                              void (*found)(pid_t pid, const char *name, void *userdata), void *userdata);
void descendants_deinit(Descendants *descendants);
