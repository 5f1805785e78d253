/* Who can open a file, by its mode, its ACL and the folders above it. The answer errs only towards fewer. */
#pragma once

#include <stdbool.h>
#include <sys/stat.h>

#define NO_USER ((uid_t)-1)
#define NO_GROUP ((gid_t)-1)

typedef struct {
    bool everyone;
    uid_t user;  /* One user who can, or NO_USER. */
    gid_t group; /* A group whose members all can, or NO_GROUP. */
} Readers;

#define ALL_READERS ((Readers){true, NO_USER, NO_GROUP})
#define NO_READERS ((Readers){false, NO_USER, NO_GROUP})

/* Keeps those who can also open the file at `path`, which is a real path. Nobody is left unless the path
 * leads to the file with that `device` and `inode`. */
void readers_narrow(Readers *readers, const char *path, dev_t device, ino_t inode);
void readers_keep_common(Readers *readers, Readers others);
