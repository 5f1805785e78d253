#include "daemon/model/layouts.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/io/workers.h"

typedef struct SharedLayout {
    Layout layout;
    size_t n_refs;
    LIST_ENTRY(SharedLayout) link;
} SharedLayout;

/* It may be held for long, so the event loop never takes it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, SharedLayout) layouts;

static bool are_equal(const Layout *a, const Layout *b) {
    return a->n_files == b->n_files && a->n_groups == b->n_groups && a->n_slices == b->n_slices &&
           memcmp(a->in_memory, b->in_memory, a->n_files * sizeof(bool)) == 0 &&
           memcmp(a->groups, b->groups, a->n_groups * sizeof(Group)) == 0 &&
           memcmp(a->extents, b->extents, a->n_slices * sizeof(Extent)) == 0;
}

const Layout *layouts_intern(Layout *draft) {
    SharedLayout *shared;

    pthread_mutex_lock(&lock);
    LIST_FOREACH (shared, &layouts, link)
        if (are_equal(&shared->layout, draft))
            break;
    if (!shared && layout_complete(draft) && (shared = calloc(1, sizeof(*shared)))) {
        shared->layout = *draft;
        *draft = (Layout){0};
        LIST_INSERT_HEAD(&layouts, shared, link);
    }
    if (shared)
        shared->n_refs++;
    pthread_mutex_unlock(&lock);
    layout_deinit(draft);
    return shared ? &shared->layout : NULL;
}

static void unref_on_worker(void *layout) {
    SharedLayout *shared = layout;

    pthread_mutex_lock(&lock);
    bool is_last = !--shared->n_refs;
    if (is_last)
        LIST_REMOVE(shared, link);
    pthread_mutex_unlock(&lock);
    if (is_last) {
        layout_deinit(&shared->layout);
        free(shared);
    }
}

void layouts_unref(const Layout *layout) {
    if (layout)
        workers_defer(unref_on_worker, (void *)layout);
}
