/* The memory that this process can have: the host's, that of its NUMA nodes if it may not use them all, and
 * that of every limited cgroup above it, v1 or v2. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#include "base/nodes.h"

#define MOST_MEMORY_LIMITS 8
#define MEMORY_NAME_BYTES 256

/* The host, some of its nodes, or a cgroup. Its files stay open, so that it is cheap to read often. */
typedef struct {
    char name[MEMORY_NAME_BYTES]; /* "the host", "its NUMA nodes" or "cgroup PATH" */
    const struct Hierarchy *hierarchy;
    bool is_host;
    int limit, soft_limit, usage, stat, swap;
    int zfs_cache;
    const char *root; /* NULL unless it stands for `nodes` */
    Nodes nodes;
} MemoryLimit;

typedef struct {
    MemoryLimit each[MOST_MEMORY_LIMITS]; /* the host is the first */
    size_t n;
    bool lacked_descriptors; /* so it may have missed a limit */
    const char *blind_spot;  /* what is hidden from this process, or NULL */
} MemoryLimits;

typedef struct {
    uint64_t total;
    uint64_t available; /* counts page cache as available, since the kernel will give it up */
    uint64_t cache, active_cache;
    uint64_t mapped; /* of files and of shared memory */
    uint64_t shared, locked;
    uint64_t unused; /* holds nothing, not even page cache */
    uint64_t swapped;
} Memory;

/* Here and below, `root` is put before /proc and /sys: "" for the running system. It must outlast the limits.
 * A limit that is set after they have been opened is not seen. */
void memory_limits_open(MemoryLimits *limits, const char *root);
void memory_limits_close(MemoryLimits *limits);
Memory memory_limit_read(const MemoryLimit *limit);

typedef struct {
    uint64_t total, available;    /* each is the least of any limit */
    char name[MEMORY_NAME_BYTES]; /* of the limit with the least total */
    uint64_t host_total, host_available;
} MemorySummary;

MemorySummary memory_read(const char *root);
/* How many processes the kernel has killed for lack of memory, in this process's cgroup if that can be seen.
 */
uint64_t memory_oom_kills(const char *root);
/* Whether that process's memory counts against this one's tightest limit, as far as can be told. */
bool memory_is_shared_with(pid_t pid);
