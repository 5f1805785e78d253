/* A connection's mappings of the daemon's memory: the arena, and a directory for each model.
 *
 * A dead daemon's arena stays allocated while anyone maps it. So a thread waits for the socket to hang up
 * and then puts zero pages in place of every mapping, the directories first. Whoever is reading at that
 * moment sees a changed generation, exactly as after an eviction, and needs no lock. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/queue.h>

typedef struct Mapping Mapping;
struct Mapping {
    void *bytes; /* NULL while unmapped */
    size_t size;
    LIST_ENTRY(Mapping) in_list;
};

typedef struct {
    Mapping arena;
    LIST_HEAD(, Mapping) directories;
    pthread_mutex_t lock; /* between the owner and the watcher */
    pthread_t watcher;
    int socket;
    atomic_bool hung_up;
} Mappings;

/* These two close `fd`. */
int mappings_open(Mappings *mappings, int socket, int fd, size_t size);
int mappings_add(Mappings *mappings, Mapping *directory, int fd, size_t size);
void mappings_remove(Mappings *mappings, Mapping *directory);

/* Hangs up the socket, unless it is `inherited`: then it, and the watcher, are the parent process's. */
void mappings_close(Mappings *mappings, bool inherited);
