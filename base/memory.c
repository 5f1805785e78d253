#include "base/memory.h"

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "base/text.h"

typedef struct {
    const char *marker; /* in /proc/self/cgroup, before the path */
    const char *mount, *limit, *soft_limit, *usage, *active_file, *inactive_file;
} Hierarchy;

static const Hierarchy hierarchies[] = {
    {"::", "/sys/fs/cgroup", "memory.max", "memory.high", "memory.current", "active_file ", "inactive_file "},
    {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", NULL, "memory.usage_in_bytes",
     "total_active_file ", "total_inactive_file "},
};

static FILE *open_in(const char *directory, const char *name) {
    char path[PATH_MAX];

    if (snprintf(path, sizeof(path), "%s/%s", directory, name) >= (int)sizeof(path))
        return NULL;
    return fopen(path, "re");
}

/* The number after `key` on the first line that starts with it. */
static uint64_t read_number(const char *directory, const char *name, const char *key, uint64_t otherwise) {
    FILE *file = open_in(directory, name);
    uint64_t number = otherwise;
    char line[256], *end;

    if (!file)
        return otherwise;
    while (fgets(line, sizeof(line), file))
        if (text_starts_with(line, key)) {
            number = strtoull(line + strlen(key), &end, 10);
            if (end == line + strlen(key))
                number = otherwise;
            break;
        }
    fclose(file);
    return number;
}

static void apply_cgroup(Memory *memory, const Hierarchy *h, const char *directory) {
    uint64_t limit = read_number(directory, h->limit, "", UINT64_MAX);
    uint64_t usage = read_number(directory, h->usage, "", 0);
    uint64_t cache = read_number(directory, "memory.stat", h->active_file, 0) +
                     read_number(directory, "memory.stat", h->inactive_file, 0);
    uint64_t soft_limit = h->soft_limit ? read_number(directory, h->soft_limit, "", UINT64_MAX) : UINT64_MAX;
    uint64_t taken = usage - MIN(usage, cache);

    limit = MIN(limit, soft_limit);
    memory->total = MIN(memory->total, limit);
    memory->available = MIN(memory->available, limit - MIN(limit, taken));
}

/* Ends at the mount point, which is where a container finds its own limit. */
static void apply_ancestors(Memory *memory, const char *root, const Hierarchy *h, const char *cgroup) {
    char directory[PATH_MAX];
    size_t top = strlen(root) + strlen(h->mount);

    if (snprintf(directory, sizeof(directory), "%s%s%s", root, h->mount, cgroup) >= (int)sizeof(directory))
        return;
    for (;;) {
        apply_cgroup(memory, h, directory);
        char *slash = strrchr(directory + top, '/');
        if (!slash)
            return;
        *slash = '\0';
    }
}

Memory memory_read(const char *root) {
    Memory memory = {
        .total = read_number(root, "proc/meminfo", "MemTotal:", 0) * KIB,
        .available = read_number(root, "proc/meminfo", "MemAvailable:", 0) * KIB,
    };
    FILE *file = open_in(root, "proc/self/cgroup");
    char line[PATH_MAX];

    if (!file)
        return memory;
    while (fgets(line, sizeof(line), file)) {
        const char *after_id = line + strspn(line, "0123456789");

        line[strcspn(line, "\n")] = '\0';
        for (const Hierarchy *h = hierarchies; h < hierarchies + N_ELEMENTS(hierarchies); h++)
            if (text_starts_with(after_id, h->marker))
                apply_ancestors(&memory, root, h, after_id + strlen(h->marker));
    }
    fclose(file);
    return memory;
}
