#include "base/nodes.h"

#include <ctype.h>
#include <linux/mempolicy.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/kernel_files.h"
#include "base/macros.h"

/* The kernel takes one bit fewer than it is told. */
#define MASK_BITS ((unsigned long)MOST_NODES + 1)

Nodes nodes_allowed(void) {
    Nodes in_cpuset = {0}, of_policy = {0};
    int mode = MPOL_DEFAULT;

    syscall(SYS_get_mempolicy, NULL, in_cpuset.bits, MASK_BITS, NULL, (long)MPOL_F_MEMS_ALLOWED);
    syscall(SYS_get_mempolicy, &mode, of_policy.bits, MASK_BITS, NULL, 0L);
    mode &= ~MPOL_MODE_FLAGS;
    return mode == MPOL_BIND || mode == MPOL_INTERLEAVE ? nodes_in_both(in_cpuset, &of_policy) : in_cpuset;
}

/* A list is like "0-3,8". */
Nodes nodes_listed(const char *root, const char *name) {
    char path[64], *at;
    KernelFile list;
    Nodes nodes = {0};

    snprintf(path, sizeof(path), "sys/devices/system/node/%s", name);
    kernel_file_read(root, path, &list);
    for (at = list.text; isdigit((unsigned char)*at); at += *at == ',') {
        unsigned long node = strtoul(at, &at, 10), last = *at == '-' ? strtoul(at + 1, &at, 10) : node;

        for (; node <= last && node < MOST_NODES; node++)
            bitmap_add(nodes.bits, node);
    }
    return nodes;
}

Nodes nodes_in_both(Nodes a, const Nodes *b) {
    for (size_t i = 0; i < N_ELEMENTS(a.bits); i++)
        a.bits[i] &= b->bits[i];
    return a;
}

unsigned nodes_count(const Nodes *nodes) {
    unsigned n = 0;

    for (size_t i = 0; i < N_ELEMENTS(nodes->bits); i++)
        n += (unsigned)__builtin_popcountll(nodes->bits[i]);
    return n;
}

/* A node without processors is a GPU's memory, or slow. The kernel falls back on it by itself. */
unsigned nodes_interleave(void *address, size_t size) {
    Nodes near = nodes_listed("", "has_cpu"), nodes = nodes_in_both(nodes_allowed(), &near);
    unsigned n = nodes_count(&nodes);

    return n > 1 && syscall(SYS_mbind, address, size, (long)MPOL_INTERLEAVE, nodes.bits, MASK_BITS, 0L) == 0
               ? n
               : 1;
}
