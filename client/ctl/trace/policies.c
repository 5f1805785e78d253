#include "client/ctl/trace/policies.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "cache/cache.h"

/* Every expert is one slice of one unit. It returns false when out of memory. */
static bool lay_out(Layout *layout, const Trace *trace) {
    *layout = (Layout){
        .n_files = 1, .n_groups = trace->n_groups, .n_slices = (size_t)trace->n_groups * trace->n_experts};
    layout->groups = calloc(layout->n_groups, sizeof(Group));
    layout->extents = calloc(layout->n_slices, sizeof(Extent));
    layout->in_memory = calloc(1, sizeof(bool));
    if (!layout->groups || !layout->extents || !layout->in_memory)
        return false;
    for (uint32_t g = 0; g < trace->n_groups; g++)
        layout->groups[g] = (Group){.layer = g, .n_experts = trace->n_experts, .n_parts = 1};
    groups_number(layout->groups, layout->n_groups);
    for (size_t i = 0; i < layout->n_slices; i++)
        layout->extents[i] = (Extent){.offset = i, .length = 1};
    return layout_complete(layout);
}

/* It does as a client does, and releases its slices only when no more can be read. Reads take no time. */
static int serve(Cache *cache, CacheClient *client, const Step *step) {
    if (!cache_request_begin(client, step))
        return fail_no_memory();
    do {
        for (CacheRead read; cache_next_read(cache, 0, &read);)
            cache_read_done(cache, &read, 0, 0);
        for (uint32_t i = 0; i < step->n_experts; i++)
            if (!cache_client_misses(client, step, i))
                cache_request_advance(client, 0, &i, 1);
    } while (!cache_request_is_ready(client));
    return cache_request_error(client) ? fail_no_memory() : 0;
}

static int64_t replay(Cache *cache, CacheClient *client, const Trace *trace) {
    int64_t misses = 0;

    for (const TraceStep *s = trace->steps; s < trace->steps + trace->n_steps; s++) {
        Step step = {s->group,    1, trace->experts + s->first, &(uint32_t){0}, .n_experts = s->n_experts,
                     .n_parts = 1};

        for (size_t i = 0; i < step.n_experts; i++)
            misses += cache_client_misses(client, &step, i);
        cache_client_observe(client, &step);

        int r = serve(cache, client, &step);
        if (r < 0)
            return r;
    }
    return misses;
}

int64_t policy_live_misses(const Trace *trace, size_t n_slots) {
    static const ReadLimits device = {.window = READ_UNIT, .piece = READ_UNIT};
    size_t n_all = (size_t)trace->n_groups * trace->n_experts;
    Cache *cache =
        cache_new(MIN(n_slots, n_all) * block_size_of(1), READ_UNIT, NULL, (CacheHooks){free, free});
    DirectoryEntry *directory = calloc(n_all, sizeof(*directory));
    Layout layout;
    Model *model = lay_out(&layout, trace) && cache && directory
                       ? cache_model_new(cache, &layout, &(uint64_t){0}, directory, NULL)
                       : NULL;
    CacheClient *client = model ? cache_client_new(model, &(const ReadLimits *){&device}, NULL) : NULL;

    if (client)
        cache_commit_all(cache);

    int64_t misses = client && cache_stats(cache).committed ? replay(cache, client, trace) : fail_no_memory();
    if (client)
        cache_client_free(client);
    if (model)
        cache_model_remove(model);
    cache_free(cache);
    layout_deinit(&layout);
    free(directory);
    return misses;
}

/* A binary heap of the resident experts, with the next to be evicted on top. */
typedef struct {
    int64_t *rank;   /* by expert; the highest goes first */
    size_t *place;   /* by expert; 0 if it is absent */
    size_t *experts; /* counted from 1 */
    size_t n;
} EvictionHeap;

static void put(EvictionHeap *heap, size_t place, size_t expert) {
    heap->experts[place] = expert;
    heap->place[expert] = place;
}

static void rerank(EvictionHeap *heap, size_t expert, int64_t rank) {
    size_t place = heap->place[expert];

    heap->rank[expert] = rank;
    for (; place > 1 && heap->rank[heap->experts[place / 2]] < rank; place /= 2)
        put(heap, place, heap->experts[place / 2]);
    for (size_t child; (child = 2 * place) <= heap->n; place = child) {
        child += child < heap->n && heap->rank[heap->experts[child + 1]] > heap->rank[heap->experts[child]];
        if (heap->rank[heap->experts[child]] <= rank)
            break;
        put(heap, place, heap->experts[child]);
    }
    put(heap, place, expert);
}

static size_t expert_of(const Trace *trace, const TraceStep *step, size_t use) {
    return (size_t)step->group * trace->n_experts + trace->experts[use];
}

static int64_t count_misses(const Trace *trace, size_t n_slots, const int64_t *ranks, EvictionHeap *heap) {
    int64_t misses = 0;

    for (const TraceStep *step = trace->steps; step < trace->steps + trace->n_steps; step++) {
        size_t end = step->first + step->n_experts;

        for (size_t use = step->first; use < end; use++)
            if (heap->place[expert_of(trace, step, use)])
                rerank(heap, expert_of(trace, step, use), INT64_MIN);
            else
                misses++;
        for (size_t use = step->first; use < end; use++) {
            size_t expert = expert_of(trace, step, use);

            if (heap->place[expert])
                continue;
            if (heap->n == n_slots)
                heap->place[heap->experts[1]] = 0;
            put(heap, heap->n == n_slots ? 1 : ++heap->n, expert);
            rerank(heap, expert, INT64_MIN);
        }
        for (size_t use = step->first; use < end; use++)
            if (heap->place[expert_of(trace, step, use)])
                rerank(heap, expert_of(trace, step, use), ranks[use]);
    }
    return misses;
}

static int64_t ranked_misses(const Trace *trace, size_t n_slots, bool by_next_use) {
    size_t n_all = (size_t)trace->n_groups * trace->n_experts;
    EvictionHeap heap = {calloc(n_all, sizeof(int64_t)), calloc(n_all, sizeof(size_t)),
                         calloc(n_all + 1, sizeof(size_t))};
    int64_t *ranks = calloc(trace->n_uses, sizeof(int64_t)), misses;

    if (heap.rank && heap.place && heap.experts && ranks) {
        /* Backwards, with each expert's next use in its rank, or 0 if there is none. */
        for (const TraceStep *step = trace->steps + trace->n_steps; step-- > trace->steps;)
            for (size_t use = step->first; use < step->first + step->n_experts; use++) {
                int64_t *next = &heap.rank[expert_of(trace, step, use)];

                ranks[use] = !by_next_use ? -(int64_t)use : *next ? *next : INT64_MAX;
                *next = (int64_t)use;
            }
        misses = count_misses(trace, n_slots, ranks, &heap);
    } else {
        misses = fail_no_memory();
    }
    free(heap.rank);
    free(heap.place);
    free(heap.experts);
    free(ranks);
    return misses;
}

int64_t policy_lru_misses(const Trace *trace, size_t n_slots) {
    return ranked_misses(trace, n_slots, false);
}

int64_t policy_optimal_misses(const Trace *trace, size_t n_slots) {
    return ranked_misses(trace, n_slots, true);
}
