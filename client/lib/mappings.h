/* A connection's mappings of the daemon's memory: the arena, and a directory for each model.
 *
 * An arena stays allocated while anyone maps it, so a process that no longer has the connection must let go,
 * even if it never calls the library again. It puts zero pages in place of every mapping, the directories
 * first. Whoever is reading at that moment sees a changed generation, exactly as after an eviction, and needs
 * no lock. Two things set this off:
 *
 * - A thread waits for the socket to hang up, or to be closed by the host.
 * - A forked child does it at once. It also closes the socket, which would keep its parent among the daemon's
 *   clients. */
#pragma once

#include <pthread.h>
#include <stddef.h>
#include <sys/queue.h>

#include "client/files/descriptor.h"

typedef struct Mapping Mapping;
struct Mapping {
    void *bytes; /* NULL while it is not mapped. */
    size_t size;
    LIST_ENTRY(Mapping) in_list;
};

typedef struct Mappings Mappings;
struct Mappings {
    LIST_ENTRY(Mappings) in_process;
    Descriptor *socket;
    Mapping arena;
    LIST_HEAD(, Mapping) directories;
    pthread_t thread;
    bool has_thread;
    atomic_bool blanked;
};

/* Call this as soon as the socket exists, because the arena's descriptor may be waiting in its queue. */
void mappings_init(Mappings *mappings, Descriptor *socket);
/* Hangs up the socket, and unmaps everything. It accepts a zeroed structure, and leaves one. */
void mappings_deinit(Mappings *mappings);

/* These two close `fd`. */
int mappings_add_arena(Mappings *mappings, int fd, size_t size);
int mappings_add(Mappings *mappings, Mapping *directory, int fd, size_t size);
void mappings_remove(Mapping *directory);
