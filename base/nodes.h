/* The machine's NUMA nodes, as sets. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/bitmap.h"

/* This is the kernel's own limit. */
#define MOST_NODES 1024

typedef struct {
    uint64_t bits[MOST_NODES / 64];
} Nodes;

/* Those from which this thread may take memory, by its cpuset and its policy. None if that is not known. */
Nodes nodes_allowed(void);
/* Those that the kernel lists in the file of that name, such as "has_cpu". `root` is put before /sys. */
Nodes nodes_listed(const char *root, const char *name);
Nodes nodes_in_both(Nodes a, const Nodes *b);
unsigned nodes_count(const Nodes *nodes);

/* Spreads a mapping's future pages over the allowed nodes. Returns how many those are. */
unsigned nodes_interleave(void *address, size_t size);
