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

typedef struct View View;
struct View {
    void *bytes; /* NULL while unmapped */
    size_t size;
    LIST_ENTRY(View) link;
};

typedef struct {
    View arena;
    LIST_HEAD(, View) directories;
    pthread_mutex_t lock; /* between the owner and the watcher */
    pthread_t watcher;
    int socket;
    atomic_bool hung_up;
} Views;

/* These two close `fd`. */
int views_open(Views *views, int socket, int fd, size_t size);
int views_add(Views *views, View *directory, int fd, size_t size);
void views_remove(Views *views, View *directory);

/* Hangs up the socket, unless it is `inherited`: then it, and the watcher, are the parent process's. */
void views_close(Views *views, bool inherited);
