/* The small text files of /proc and /sys, and the way up from this process's cgroup.
 * `root` is put before their paths. It is "" for the running system. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    char text[8192];
} KernelFile;

/* Returns -1 on failure, and for a NULL name. */
int kernel_file_open(const char *directory, const char *name);
/* Whether an opening on this thread has failed for lack of descriptors since the last call. */
bool kernel_files_lacked_descriptors(void);

/* The text is empty if there is no such file. */
const char *kernel_file_reread(int fd, KernelFile *ret);
const char *kernel_file_read(const char *directory, const char *name, KernelFile *ret);
/* The number after `key` on the first line that starts with it. */
uint64_t kernel_file_number(const char *text, const char *key, uint64_t otherwise);

/* This process's cgroup, and then each above it. */
typedef struct {
    int version;
    char directory[PATH_MAX];
    char *path; /* the part of `directory` below the mount point */
} Ancestry;

/* Begins in the hierarchy that has the controller. It returns false if none is mounted. */
bool ancestry_begin(Ancestry *ancestry, const char *root, const char *controller);
bool ancestry_step(Ancestry *ancestry);
/* Finds the controller's cgroup in the text of /proc/PID/cgroup. Returns its path, which ends at a newline,
 * or NULL. */
const char *cgroup_path_in(const char *text, const char *controller, int *ret_version);
