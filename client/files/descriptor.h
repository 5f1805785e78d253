/* A descriptor that a library keeps open in someone else's process.
 *
 * The host may close it, as close_range() does, and then get the same number for a file of its own. So a
 * descriptor is known by its device, its inode and a mark on its open file description, and it is checked
 * before it is used or closed. It also gets a high number, which the host's next files will not take.
 *
 * A caller that cannot afford the check compares descriptor_epoch() instead. A host closes descriptors
 * wholesale, so the loss of any one is a reason to check the others. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/stat.h>

typedef struct {
    atomic_int fd; /* It is -1 when there is none. */
    int mark;
    dev_t device;
    ino_t inode;
} Descriptor;

#define NO_DESCRIPTOR ((Descriptor){.fd = -1})

/* Raises the process's soft limit, if need be, so that `n` more descriptors can be open beside those that are
 * kept already and a margin for the host. Fails with -EMFILE if the hard limit is too low for that. */
int descriptors_make_room(size_t n);

/* Takes `fd`, even on failure. */
int descriptor_take(Descriptor *descriptor, int fd);
/* Takes `fd` in place of `lost`, the number that the host has closed. Returns false if `fd` is of another
 * file. Several threads may do this at once. */
bool descriptor_replace(Descriptor *descriptor, int lost, int fd);
/* Leaves the number alone if it has become the host's. */
void descriptor_close(Descriptor *descriptor);

/* Returns the number, or -1 if the host has closed it. */
int descriptor_check(const Descriptor *descriptor);
/* A single fstat(), which returns -EBADF if the number is closed or names another file. */
int descriptor_stat(const Descriptor *descriptor, struct stat *ret);

/* It changes whenever a descriptor is taken, closed or found lost. */
unsigned descriptor_epoch(void);
