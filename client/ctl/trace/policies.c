#include "client/ctl/trace/policies.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "cache/cache.h"

/* Every expert is one slice of one unit. */
static Model *add_model(Cache *cache, const Trace *trace, DirectoryEntry *directory) {
    Catalog catalog = {.files = &(FileIdentity){0}, .n_files = 1, .n_groups = trace->n_groups};
    Model *model = NULL;

    catalog.n_extents = (size_t)trace->n_groups * trace->n_experts;
    catalog.groups = calloc(catalog.n_groups, sizeof(Group));
    catalog.extents = calloc(catalog.n_extents, sizeof(Extent));
    if (catalog.groups && catalog.extents) {
        for (uint32_t g = 0; g < trace->n_groups; g++)
            catalog.groups[g] = (Group){.layer = g, .n_experts = trace->n_experts, .n_parts = 1};
        groups_number(catalog.groups, catalog.n_groups);
        for (size_t i = 0; i < catalog.n_extents; i++)
            catalog.extents[i] = (Extent){.offset = i, .length = 1};
        model = store_add_model(&cache->store, &catalog, directory);
    }
    free(catalog.groups);
    free(catalog.extents);
    return model;
}

/* As a client does: it releases a wave only when no more can be read. */
static void serve(Cache *cache, CacheRequest *request) {
    for (bool waiting = true; waiting;) {
        for (CacheRead read; cache_next_read(cache, HOLD_RESERVATION, &read);)
            cache_read_done(cache, &read, 0);
        waiting = false;
        for (uint32_t i = 0; i < request->n_items; i++)
            if (request->items[i].ref->slice->state == SLICE_RESIDENT)
                request_advance(request, 0, &i, 1);
            else
                waiting |= !request->items[i].released;
    }
}

static int64_t replay(Cache *cache, CacheClient *client, const Trace *trace) {
    int64_t misses = 0;

    for (const TraceStep *s = trace->steps; s < trace->steps + trace->n_steps; s++) {
        Step step = {s->group,    1, trace->experts + s->first, &(uint32_t){0}, .n_experts = s->n_experts,
                     .n_parts = 1};

        misses += (int64_t)cache_client_count_absent(client, &step);
        cache_client_observe(cache, client, &step);
        if (!request_begin(cache, client, &step))
            return fail_no_memory();
        serve(cache, &client->request);
    }
    return misses;
}

int64_t policy_live_misses(const Trace *trace, size_t n_slots) {
    size_t n_all = (size_t)trace->n_groups * trace->n_experts;
    DirectoryEntry *directory = calloc(n_all, sizeof(*directory));
    Cache cache;

    cache_init(&cache, MIN(n_slots, n_all) * slice_block_size(&(Slice){.length = 1}));

    Model *model = directory && allocator_grow(&cache.store.allocator, cache.budget)
                       ? add_model(&cache, trace, directory)
                       : NULL;
    CacheClient *client = model ? cache_client_new(model) : NULL;
    int64_t misses = client ? replay(&cache, client, trace) : fail_no_memory();
    if (client)
        cache_client_free(&cache, client);
    if (model)
        store_remove_model(&cache.store, model);
    cache_deinit(&cache);
    free(directory);
    return misses;
}

/* A binary heap of the resident experts, with the next to be evicted on top. */
typedef struct {
    int64_t *rank; /* by expert; the highest goes first */
    size_t *place; /* by expert; 0 if it is absent */
    size_t *heap;  /* counted from 1 */
    size_t n;
} Queue;

static void put(Queue *queue, size_t place, size_t expert) {
    queue->heap[place] = expert;
    queue->place[expert] = place;
}

static void rerank(Queue *queue, size_t expert, int64_t rank) {
    size_t place = queue->place[expert];

    queue->rank[expert] = rank;
    for (; place > 1 && queue->rank[queue->heap[place / 2]] < rank; place /= 2)
        put(queue, place, queue->heap[place / 2]);
    for (size_t child; (child = 2 * place) <= queue->n; place = child) {
        child += child < queue->n && queue->rank[queue->heap[child + 1]] > queue->rank[queue->heap[child]];
        if (queue->rank[queue->heap[child]] <= rank)
            break;
        put(queue, place, queue->heap[child]);
    }
    put(queue, place, expert);
}

static size_t expert_of(const Trace *trace, const TraceStep *step, size_t use) {
    return (size_t)step->group * trace->n_experts + trace->experts[use];
}

static int64_t count_misses(const Trace *trace, size_t n_slots, const int64_t *ranks, Queue *queue) {
    int64_t misses = 0;

    for (const TraceStep *step = trace->steps; step < trace->steps + trace->n_steps; step++) {
        size_t end = step->first + step->n_experts;

        for (size_t use = step->first; use < end; use++)
            if (queue->place[expert_of(trace, step, use)])
                rerank(queue, expert_of(trace, step, use), INT64_MIN);
            else
                misses++;
        for (size_t use = step->first; use < end; use++) {
            size_t expert = expert_of(trace, step, use);

            if (queue->place[expert])
                continue;
            if (queue->n == n_slots)
                queue->place[queue->heap[1]] = 0;
            put(queue, queue->n == n_slots ? 1 : ++queue->n, expert);
            rerank(queue, expert, INT64_MIN);
        }
        for (size_t use = step->first; use < end; use++)
            if (queue->place[expert_of(trace, step, use)])
                rerank(queue, expert_of(trace, step, use), ranks[use]);
    }
    return misses;
}

static int64_t ranked_misses(const Trace *trace, size_t n_slots, bool by_next_use) {
    size_t n_all = (size_t)trace->n_groups * trace->n_experts;
    Queue queue = {calloc(n_all, sizeof(int64_t)), calloc(n_all, sizeof(size_t)),
                   calloc(n_all + 1, sizeof(size_t))};
    int64_t *ranks = calloc(trace->n_uses, sizeof(int64_t)), misses;

    if (queue.rank && queue.place && queue.heap && ranks) {
        /* Backwards, with each expert's next use in its rank, or 0 if there is none. */
        for (const TraceStep *step = trace->steps + trace->n_steps; step-- > trace->steps;)
            for (size_t use = step->first; use < step->first + step->n_experts; use++) {
                int64_t *next = &queue.rank[expert_of(trace, step, use)];

                ranks[use] = !by_next_use ? -(int64_t)use : *next ? *next : INT64_MAX;
                *next = (int64_t)use;
            }
        misses = count_misses(trace, n_slots, ranks, &queue);
    } else {
        misses = fail_no_memory();
    }
    free(queue.rank);
    free(queue.place);
    free(queue.heap);
    free(ranks);
    return misses;
}

int64_t policy_lru_misses(const Trace *trace, size_t n_slots) {
    return ranked_misses(trace, n_slots, false);
}

int64_t policy_optimal_misses(const Trace *trace, size_t n_slots) {
    return ranked_misses(trace, n_slots, true);
}
