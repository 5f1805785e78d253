#include "daemon/io/comparison.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#define UNUSED_KEPT 4096

static void *all; /* a tsearch() tree */
static TAILQ_HEAD(, Comparison) unused = TAILQ_HEAD_INITIALIZER(unused);
static size_t n_unused;

static Comparison blank(const KnownFile *original, const KnownFile *copy) {
    return (Comparison){.files = {original->id, original->version, copy->id, copy->version}};
}

static int compare_keys(const void *a, const void *b) {
    return memcmp(&((const Comparison *)a)->files, &((const Comparison *)b)->files, sizeof(ComparedFiles));
}

Comparison *comparison_ref(const KnownFile *original, const KnownFile *copy) {
    Comparison *fresh = malloc(sizeof(*fresh));

    if (!fresh)
        return NULL;
    *fresh = blank(original, copy);

    Comparison **node = tsearch(fresh, &all, compare_keys), *found = node ? *node : NULL;
    if (found && !found->n_refs++ && found != fresh) {
        TAILQ_REMOVE(&unused, found, in_unused);
        n_unused--;
    }
    if (found != fresh)
        free(fresh);
    return found;
}

void comparison_unref(Comparison *comparison) {
    if (!comparison || --comparison->n_refs)
        return;
    TAILQ_INSERT_TAIL(&unused, comparison, in_unused);
    if (++n_unused <= UNUSED_KEPT)
        return;

    Comparison *oldest = TAILQ_FIRST(&unused);
    TAILQ_REMOVE(&unused, oldest, in_unused);
    n_unused--;
    tdelete(oldest, &all, compare_keys);
    free(oldest);
}

bool comparison_is_current(const Comparison *comparison, const KnownFile *original, const KnownFile *copy) {
    Comparison now = blank(original, copy);

    return comparison && compare_keys(comparison, &now) == 0;
}
