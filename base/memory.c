#include "base/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "base/macros.h"
#include "base/text.h"

typedef struct Hierarchy {
    const char *marker; /* in /proc/self/cgroup, before the path */
    const char *mount, *limit, *soft_limit, *usage, *swap, *events;
    const char *active_file, *inactive_file, *mapped, *shared, *locked; /* keys of memory.stat */
} Hierarchy;

static const Hierarchy hierarchies[] = {
    {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", NULL, "memory.usage_in_bytes", NULL,
     "memory.oom_control", "total_active_file ", "total_inactive_file ", "total_mapped_file ", "total_shmem ",
     "total_unevictable "},
    {"::", "/sys/fs/cgroup", "memory.max", "memory.high", "memory.current", "memory.swap.current",
     "memory.events", "active_file ", "inactive_file ", "file_mapped ", "shmem ", "unevictable "},
};

#define CGROUP_NAME "cgroup "
#define V1 (&hierarchies[0])

/* A v1 cgroup gives this for the least limit above it, even if it cannot see whose that is. */
#define INHERITED_LIMIT "hierarchical_memory_limit "

typedef struct {
    char text[8192];
} Contents;

static _Thread_local bool lacked_descriptors;

static int open_in(const char *directory, const char *name) {
    char path[PATH_MAX];

    if (!name || snprintf(path, sizeof(path), "%s/%s", directory, name) >= (int)sizeof(path))
        return -1;

    int fd = open(path, O_RDONLY | O_CLOEXEC);
    lacked_descriptors |= fd < 0 && (errno == EMFILE || errno == ENFILE);
    return fd;
}

/* The text is empty if there is no such file. */
static const char *read_from(int fd, Contents *ret) {
    ssize_t n = fd < 0 ? 0 : pread(fd, ret->text, sizeof(ret->text) - 1, 0);

    ret->text[MAX(n, 0)] = '\0';
    return ret->text;
}

static const char *read_in(const char *directory, const char *name, Contents *ret) {
    int fd = open_in(directory, name);

    read_from(fd, ret);
    if (fd >= 0)
        close(fd);
    return ret->text;
}

/* The number after `key` on the first line that starts with it. */
static uint64_t number_in(const char *text, const char *key, uint64_t otherwise) {
    const char *at = strstr(text, key);
    char *end;

    while (at && at != text && at[-1] != '\n')
        at = strstr(at + 1, key);
    if (!at)
        return otherwise;

    uint64_t number = strtoull(at + strlen(key), &end, 10);
    return end == at + strlen(key) ? otherwise : number;
}

static void parse_stat(Memory *memory, const Hierarchy *h, const char *stat) {
    memory->active_cache = number_in(stat, h->active_file, 0);
    memory->cache = memory->active_cache + number_in(stat, h->inactive_file, 0);
    memory->mapped = number_in(stat, h->mapped, 0);
    memory->shared = number_in(stat, h->shared, 0);
    memory->locked = number_in(stat, h->locked, 0);
}

static Memory read_cgroup(const MemoryLimit *limit) {
    Contents contents;
    Memory memory = {.total = number_in(read_from(limit->limit, &contents), "", UINT64_MAX)};

    memory.total = MIN(memory.total, number_in(read_from(limit->soft_limit, &contents), "", UINT64_MAX));

    uint64_t usage = number_in(read_from(limit->usage, &contents), "", 0);
    const char *stat = read_from(limit->stat, &contents);
    parse_stat(&memory, limit->hierarchy, stat);
    memory.total = MIN(memory.total, number_in(stat, INHERITED_LIMIT, UINT64_MAX));

    uint64_t taken = usage - MIN(usage, memory.cache + number_in(stat, "slab_reclaimable ", 0));
    memory.available = memory.total - MIN(memory.total, taken);
    memory.unused = memory.total - MIN(memory.total, usage);
    memory.swapped = number_in(stat, "total_swap ", 0);
    memory.swapped = number_in(read_from(limit->swap, &contents), "", memory.swapped);
    return memory;
}

/* Where /proc/meminfo is hidden, the topmost cgroup knows of some or all of the page cache. */
static Memory read_host_without_proc(const MemoryLimit *limit) {
    struct sysinfo system = {0};
    Memory memory = {0};
    Contents contents;

    if (limit->hierarchy)
        parse_stat(&memory, limit->hierarchy, read_from(limit->stat, &contents));
    sysinfo(&system);
    memory.total = (uint64_t)system.totalram * system.mem_unit;
    memory.unused = (uint64_t)system.freeram * system.mem_unit;
    memory.available = memory.unused + memory.cache;
    memory.swapped = (uint64_t)(system.totalswap - system.freeswap) * system.mem_unit;
    return memory;
}

Memory memory_limit_read(const MemoryLimit *limit) {
    Contents contents;

    if (!limit->is_host)
        return read_cgroup(limit);
    if (limit->usage < 0)
        return read_host_without_proc(limit);

    const char *text = read_from(limit->usage, &contents);
    uint64_t active = number_in(text, "Active(file):", 0) * KIB;
    return (Memory){
        .total = number_in(text, "MemTotal:", 0) * KIB,
        .available = number_in(text, "MemAvailable:", 0) * KIB,
        .cache = active + number_in(text, "Inactive(file):", 0) * KIB,
        .active_cache = active,
        .mapped = number_in(text, "Mapped:", 0) * KIB,
        .shared = number_in(text, "Shmem:", 0) * KIB,
        .locked = number_in(text, "Unevictable:", 0) * KIB,
        .unused = number_in(text, "MemFree:", 0) * KIB,
        .swapped = (number_in(text, "SwapTotal:", 0) - number_in(text, "SwapFree:", 0)) * KIB,
    };
}

/* This process's cgroup, and then each above it. */
typedef struct {
    const Hierarchy *hierarchy;
    char directory[PATH_MAX];
    char *path; /* the part of `directory` below the mount point */
} Ancestry;

/* Only one hierarchy has the memory controller. If /proc hides the cgroup, the mount point is the best guess,
 * since that is where a container finds its own. It returns false if none is mounted. */
static bool ancestry_begin(Ancestry *ancestry, const char *root) {
    Contents cgroups, contents;

    read_in(root, "proc/self/cgroup", &cgroups);
    for (const Hierarchy *h = hierarchies; h < hierarchies + N_ELEMENTS(hierarchies); h++) {
        const char *line = strstr(cgroups.text, h->marker), *path = line ? line + strlen(h->marker) : "";
        int length = snprintf(ancestry->directory, PATH_MAX, "%s%s", root, h->mount);

        if (*cgroups.text ? !line : !*read_in(ancestry->directory, "memory.stat", &contents))
            continue;
        ancestry->hierarchy = h;
        ancestry->path = ancestry->directory + length;
        path += text_starts_with(path, "/\n");
        snprintf(ancestry->path, (size_t)(PATH_MAX - length), "%.*s", (int)strcspn(path, "\n"), path);
        return true;
    }
    return false;
}

static bool ancestry_step(Ancestry *ancestry) {
    char *slash = strrchr(ancestry->path, '/');

    if (slash)
        *slash = '\0';
    return slash;
}

static bool is_limited(const Ancestry *at, uint64_t host_total) {
    Contents contents;
    uint64_t limit = number_in(read_in(at->directory, at->hierarchy->limit, &contents), "", UINT64_MAX);

    limit =
        MIN(limit, number_in(read_in(at->directory, at->hierarchy->soft_limit, &contents), "", UINT64_MAX));
    /* Only the true root of a v1 hierarchy has a release agent. */
    if (at->hierarchy == V1 && !*at->path && !*read_in(at->directory, "release_agent", &contents))
        limit = MIN(limit,
                    number_in(read_in(at->directory, "memory.stat", &contents), INHERITED_LIMIT, UINT64_MAX));
    return limit < host_total;
}

static void add_cgroup(MemoryGauge *gauge, const Ancestry *at) {
    MemoryLimit *limit = &gauge->limits[gauge->n_limits++];

    *limit = (MemoryLimit){
        .hierarchy = at->hierarchy,
        .limit = open_in(at->directory, at->hierarchy->limit),
        .soft_limit = open_in(at->directory, at->hierarchy->soft_limit),
        .usage = open_in(at->directory, at->hierarchy->usage),
        .stat = open_in(at->directory, "memory.stat"),
        .swap = open_in(at->directory, at->hierarchy->swap),
    };
    snprintf(limit->name, sizeof(limit->name), CGROUP_NAME "%s", *at->path ? at->path : "/");
}

void memory_gauge_open(MemoryGauge *gauge, const char *root) {
    MemoryLimit *host = gauge->limits;
    Ancestry at;

    lacked_descriptors = false;
    *host = (MemoryLimit){"the host", NULL, true, -1, -1, open_in(root, "proc/meminfo"), -1, -1};
    gauge->n_limits = 1;
    gauge->blind_spot = NULL;
    /* Containers hide a file by putting an empty one over it. */
    if (host->usage >= 0 && !memory_limit_read(host).total) {
        close(host->usage);
        host->usage = -1;
    }

    uint64_t host_total = memory_limit_read(host).total;
    bool has_cgroup = ancestry_begin(&at, root);
    for (bool more = has_cgroup; more; more = ancestry_step(&at))
        if (gauge->n_limits < MOST_MEMORY_LIMITS && is_limited(&at, host_total))
            add_cgroup(gauge, &at);
    if (has_cgroup && host->usage < 0) {
        host->hierarchy = at.hierarchy;
        host->stat = open_in(at.directory, "memory.stat");
    }

    int procs = has_cgroup ? open_in(at.directory, "cgroup.procs") : -1;
    if (procs >= 0)
        close(procs);
    else if (host->usage < 0)
        gauge->blind_spot =
            "the page cache or any cgroup's limit, as /proc/meminfo and /sys/fs/cgroup are hidden";
    else if (has_cgroup)
        gauge->blind_spot = "any cgroup's limit, as /sys/fs/cgroup is hidden";
    gauge->lacked_descriptors = lacked_descriptors;
}

void memory_gauge_close(MemoryGauge *gauge) {
    for (; gauge->n_limits; gauge->n_limits--) {
        const MemoryLimit *limit = &gauge->limits[gauge->n_limits - 1];
        int fds[] = {limit->limit, limit->soft_limit, limit->usage, limit->stat, limit->swap};

        for (size_t i = 0; i < N_ELEMENTS(fds); i++)
            if (fds[i] >= 0)
                close(fds[i]);
    }
}

MemorySummary memory_read(const char *root) {
    MemorySummary summary = {UINT64_MAX, UINT64_MAX};
    MemoryGauge gauge;

    memory_gauge_open(&gauge, root);
    for (size_t i = 0; i < gauge.n_limits; i++) {
        Memory memory = memory_limit_read(&gauge.limits[i]);

        if (memory.total <= summary.total)
            memcpy(summary.name, gauge.limits[i].name, sizeof(summary.name));
        summary.total = MIN(summary.total, memory.total);
        summary.available = MIN(summary.available, memory.available);
    }
    memory_gauge_close(&gauge);
    return summary;
}

uint64_t memory_oom_kills(const char *root) {
    uint64_t kills = UINT64_MAX;
    Contents contents;
    Ancestry at;

    for (bool more = ancestry_begin(&at, root); more && kills == UINT64_MAX; more = ancestry_step(&at))
        kills = number_in(read_in(at.directory, at.hierarchy->events, &contents), "oom_kill ", UINT64_MAX);
    return kills != UINT64_MAX ? kills : number_in(read_in(root, "proc/vmstat", &contents), "oom_kill ", 0);
}

bool memory_is_shared_with(pid_t pid) {
    MemorySummary tightest = memory_read("");
    char name[32], line[2 * MEMORY_NAME_BYTES];
    Contents cgroups;
    Ancestry at;

    if (!text_starts_with(tightest.name, CGROUP_NAME) || !ancestry_begin(&at, ""))
        return true;
    snprintf(name, sizeof(name), "proc/%d/cgroup", (int)pid);

    size_t length = (size_t)snprintf(line, sizeof(line), "%s%s", at.hierarchy->marker,
                                     tightest.name + strlen(CGROUP_NAME));
    const char *found = strstr(read_in("", name, &cgroups), line);
    /* A cgroup outside this process's namespace starts with two dots. */
    return found &&
           (line[length - 1] == '/' ? found[length] != '.' : found[length] == '/' || found[length] == '\n');
}
