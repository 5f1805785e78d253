#include "base/memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "base/kernel_files.h"
#include "base/macros.h"
#include "base/text.h"

typedef struct Hierarchy {
    const char *limit, *soft_limit, *usage, *swap, *events;
    const char *active_file, *inactive_file, *mapped, *shared, *locked; /* keys of memory.stat */
} Hierarchy;

static const Hierarchy hierarchies[] = {
    {"memory.limit_in_bytes", NULL, "memory.usage_in_bytes", NULL, "memory.oom_control", "total_active_file ",
     "total_inactive_file ", "total_mapped_file ", "total_shmem ", "total_unevictable "},
    {"memory.max", "memory.high", "memory.current", "memory.swap.current", "memory.events", "active_file ",
     "inactive_file ", "file_mapped ", "shmem ", "unevictable "},
};

#define CGROUP_NAME "cgroup "

/* A v1 cgroup gives this for the least limit above it, even if it cannot see whose that is. */
#define INHERITED_LIMIT "hierarchical_memory_limit "

static void parse_stat(Memory *memory, const Hierarchy *h, const char *stat) {
    memory->active_cache = kernel_file_number(stat, h->active_file, 0);
    memory->cache = memory->active_cache + kernel_file_number(stat, h->inactive_file, 0);
    memory->mapped = kernel_file_number(stat, h->mapped, 0);
    memory->shared = kernel_file_number(stat, h->shared, 0);
    memory->locked = kernel_file_number(stat, h->locked, 0);
}

static Memory read_cgroup(const MemoryLimit *limit) {
    KernelFile contents;
    Memory memory = {.total =
                         kernel_file_number(kernel_file_reread(limit->limit, &contents), "", UINT64_MAX)};

    memory.total = MIN(memory.total,
                       kernel_file_number(kernel_file_reread(limit->soft_limit, &contents), "", UINT64_MAX));

    uint64_t usage = kernel_file_number(kernel_file_reread(limit->usage, &contents), "", 0);
    const char *stat = kernel_file_reread(limit->stat, &contents);
    parse_stat(&memory, limit->hierarchy, stat);
    memory.total = MIN(memory.total, kernel_file_number(stat, INHERITED_LIMIT, UINT64_MAX));

    uint64_t taken = usage - MIN(usage, memory.cache + kernel_file_number(stat, "slab_reclaimable ", 0));
    memory.available = memory.total - MIN(memory.total, taken);
    memory.unused = memory.total - MIN(memory.total, usage);
    memory.swapped = kernel_file_number(stat, "total_swap ", 0);
    memory.swapped = kernel_file_number(kernel_file_reread(limit->swap, &contents), "", memory.swapped);
    return memory;
}

/* Where /proc/meminfo is hidden, the topmost cgroup knows of some or all of the page cache. */
static Memory read_host_without_proc(const MemoryLimit *limit) {
    struct sysinfo system = {0};
    Memory memory = {0};
    KernelFile contents;

    if (limit->hierarchy)
        parse_stat(&memory, limit->hierarchy, kernel_file_reread(limit->stat, &contents));
    sysinfo(&system);
    memory.total = (uint64_t)system.totalram * system.mem_unit;
    memory.unused = (uint64_t)system.freeram * system.mem_unit;
    memory.available = memory.unused + memory.cache;
    memory.swapped = (uint64_t)(system.totalswap - system.freeswap) * system.mem_unit;
    return memory;
}

static uint64_t kib_of_node(const char *text, unsigned node, const char *name) {
    char key[64];

    snprintf(key, sizeof(key), "Node %u %s:", node, name);
    return kernel_file_number(text, key, 0) * KIB;
}

static Memory read_nodes(const MemoryLimit *limit) {
    Memory sum = {0};
    KernelFile contents;
    char path[64];

    for (unsigned node = 0; node < MOST_NODES; node++) {
        if (!bitmap_has(limit->nodes.bits, node))
            continue;
        snprintf(path, sizeof(path), "sys/devices/system/node/node%u/meminfo", node);

        const char *text = kernel_file_read(limit->root, path, &contents);
        sum.total += kib_of_node(text, node, "MemTotal");
        sum.unused += kib_of_node(text, node, "MemFree");
        sum.active_cache += kib_of_node(text, node, "Active(file)");
        sum.cache += kib_of_node(text, node, "Active(file)") + kib_of_node(text, node, "Inactive(file)");
        sum.mapped += kib_of_node(text, node, "Mapped");
        sum.shared += kib_of_node(text, node, "Shmem");
        sum.locked += kib_of_node(text, node, "Unevictable");
    }
    sum.available = sum.unused + sum.cache;
    /* Without a descriptor to spare, they set no limit for the moment. */
    return sum.total ? sum : (Memory){UINT64_MAX / 2, UINT64_MAX / 2};
}

/* A line is a name, the number 4 for its type, and a value. */
static uint64_t zfs_figure(const char *text, const char *line_start) {
    const char *line = strstr(text, line_start);
    char *value;

    return line && strtoul(line + strlen(line_start), &value, 10) ? strtoull(value, NULL, 10) : 0;
}

/* ZFS gives its cache back on demand, down to a least size, but the kernel counts it as used. */
static uint64_t zfs_reclaimable(const MemoryLimit *limit) {
    KernelFile contents;
    const char *text = kernel_file_reread(limit->zfs_cache, &contents);
    uint64_t size = zfs_figure(text, "\nsize ");

    return size - MIN(size, zfs_figure(text, "\nc_min "));
}

Memory memory_limit_read(const MemoryLimit *limit) {
    KernelFile contents;

    if (limit->root)
        return read_nodes(limit);
    if (!limit->is_host)
        return read_cgroup(limit);
    if (limit->usage < 0)
        return read_host_without_proc(limit);

    const char *text = kernel_file_reread(limit->usage, &contents);
    uint64_t active = kernel_file_number(text, "Active(file):", 0) * KIB;
    return (Memory){
        .total = kernel_file_number(text, "MemTotal:", 0) * KIB,
        .available = kernel_file_number(text, "MemAvailable:", 0) * KIB + zfs_reclaimable(limit),
        .cache = active + kernel_file_number(text, "Inactive(file):", 0) * KIB,
        .active_cache = active,
        .mapped = kernel_file_number(text, "Mapped:", 0) * KIB,
        .shared = kernel_file_number(text, "Shmem:", 0) * KIB,
        .locked = kernel_file_number(text, "Unevictable:", 0) * KIB,
        .unused = kernel_file_number(text, "MemFree:", 0) * KIB,
        .swapped =
            (kernel_file_number(text, "SwapTotal:", 0) - kernel_file_number(text, "SwapFree:", 0)) * KIB,
    };
}

static const Hierarchy *hierarchy_of(const Ancestry *at) {
    return &hierarchies[at->version - 1];
}

static bool is_limited(const Ancestry *at, uint64_t host_total) {
    KernelFile contents;
    uint64_t limit = kernel_file_number(kernel_file_read(at->directory, hierarchy_of(at)->limit, &contents),
                                        "", UINT64_MAX);

    limit = MIN(limit,
                kernel_file_number(kernel_file_read(at->directory, hierarchy_of(at)->soft_limit, &contents),
                                   "", UINT64_MAX));
    /* Only the true root of a v1 hierarchy has a release agent. */
    if (at->version == 1 && !*at->path && !*kernel_file_read(at->directory, "release_agent", &contents))
        limit = MIN(limit, kernel_file_number(kernel_file_read(at->directory, "memory.stat", &contents),
                                              INHERITED_LIMIT, UINT64_MAX));
    return limit < host_total;
}

static void add_cgroup(MemoryLimits *limits, const Ancestry *at) {
    MemoryLimit *limit = &limits->each[limits->n++];

    *limit = (MemoryLimit){
        .hierarchy = hierarchy_of(at),
        .limit = kernel_file_open(at->directory, hierarchy_of(at)->limit),
        .soft_limit = kernel_file_open(at->directory, hierarchy_of(at)->soft_limit),
        .usage = kernel_file_open(at->directory, hierarchy_of(at)->usage),
        .stat = kernel_file_open(at->directory, "memory.stat"),
        .swap = kernel_file_open(at->directory, hierarchy_of(at)->swap),
        .zfs_cache = -1,
    };
    snprintf(limit->name, sizeof(limit->name), CGROUP_NAME "%s", *at->path ? at->path : "/");
}

static void add_nodes(MemoryLimits *limits, const char *root) {
    Nodes all = nodes_listed(root, "has_memory"), own = nodes_in_both(nodes_allowed(), &all);

    if (nodes_count(&own) && nodes_count(&own) < nodes_count(&all))
        limits->each[limits->n++] =
            (MemoryLimit){"its NUMA nodes", NULL, false, -1, -1, -1, -1, -1, -1, root, own};
}

void memory_limits_open(MemoryLimits *limits, const char *root) {
    MemoryLimit *host = limits->each;
    Ancestry at;

    kernel_files_lacked_descriptors();
    *host = (MemoryLimit){"the host", NULL, true,
                          -1,         -1,   kernel_file_open(root, "proc/meminfo"),
                          -1,         -1,   kernel_file_open(root, "proc/spl/kstat/zfs/arcstats")};
    limits->n = 1;
    limits->blind_spot = NULL;
    /* Containers hide a file by putting an empty one over it. */
    if (host->usage >= 0 && !memory_limit_read(host).total) {
        close(host->usage);
        host->usage = -1;
    }

    add_nodes(limits, root);

    uint64_t host_total = memory_limit_read(host).total;
    bool has_cgroup = ancestry_begin(&at, root, "memory");
    for (bool more = has_cgroup; more; more = ancestry_step(&at))
        if (limits->n < MOST_MEMORY_LIMITS && is_limited(&at, host_total))
            add_cgroup(limits, &at);
    if (has_cgroup && host->usage < 0) {
        host->hierarchy = hierarchy_of(&at);
        host->stat = kernel_file_open(at.directory, "memory.stat");
    }

    int procs = has_cgroup ? kernel_file_open(at.directory, "cgroup.procs") : -1;
    if (procs >= 0)
        close(procs);
    else if (host->usage < 0)
        limits->blind_spot =
            "the page cache or any cgroup's limit, as /proc/meminfo and /sys/fs/cgroup are hidden";
    else if (has_cgroup)
        limits->blind_spot = "any cgroup's limit, as /sys/fs/cgroup is hidden";
    limits->lacked_descriptors = kernel_files_lacked_descriptors();
}

void memory_limits_close(MemoryLimits *limits) {
    for (; limits->n; limits->n--) {
        const MemoryLimit *limit = &limits->each[limits->n - 1];
        int fds[] = {limit->limit, limit->soft_limit, limit->usage,
                     limit->stat,  limit->swap,       limit->zfs_cache};

        for (size_t i = 0; i < N_ELEMENTS(fds); i++)
            if (fds[i] >= 0)
                close(fds[i]);
    }
}

MemorySummary memory_read(const char *root) {
    MemorySummary summary = {UINT64_MAX, UINT64_MAX};
    MemoryLimits limits;

    memory_limits_open(&limits, root);
    for (size_t i = 0; i < limits.n; i++) {
        Memory memory = memory_limit_read(&limits.each[i]);

        if (i == 0) {
            summary.host_total = memory.total;
            summary.host_available = memory.available;
        }
        if (memory.total <= summary.total)
            memcpy(summary.name, limits.each[i].name, sizeof(summary.name));
        summary.total = MIN(summary.total, memory.total);
        summary.available = MIN(summary.available, memory.available);
    }
    memory_limits_close(&limits);
    return summary;
}

uint64_t memory_oom_kills(const char *root) {
    uint64_t kills = UINT64_MAX;
    KernelFile contents;
    Ancestry at;

    for (bool more = ancestry_begin(&at, root, "memory"); more && kills == UINT64_MAX;
         more = ancestry_step(&at))
        kills = kernel_file_number(kernel_file_read(at.directory, hierarchy_of(&at)->events, &contents),
                                   "oom_kill ", UINT64_MAX);
    return kills != UINT64_MAX
               ? kills
               : kernel_file_number(kernel_file_read(root, "proc/vmstat", &contents), "oom_kill ", 0);
}

bool memory_is_shared_with(pid_t pid) {
    MemorySummary tightest = memory_read("");
    char name[32];
    KernelFile cgroups;

    if (!text_starts_with(tightest.name, CGROUP_NAME))
        return true;
    snprintf(name, sizeof(name), "proc/%d/cgroup", (int)pid);

    const char *limited = tightest.name + strlen(CGROUP_NAME);
    const char *path = cgroup_path_in(kernel_file_read("", name, &cgroups), "memory", &(int){0});
    if (!path || !text_starts_with(path, limited))
        return false;

    char next = path[strlen(limited)];
    /* A cgroup outside this process's namespace starts with two dots. */
    return strcmp(limited, "/") == 0 ? next != '.' : next == '/' || next == '\n';
}
