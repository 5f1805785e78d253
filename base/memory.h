#pragma once

#include <stdint.h>

/* Both figures honour every memory cgroup (v1 or v2) above this process. */
typedef struct {
    uint64_t total;
    uint64_t available; /* counts page cache as available, since the kernel will give it up */
} Memory;

/* `root` is put before /proc and /sys: "" for the running system. Zeros if /proc/meminfo is unreadable. */
Memory memory_read(const char *root);
