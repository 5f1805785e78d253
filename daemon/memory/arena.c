#include "daemon/memory/arena.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/macros.h"
#include "base/nodes.h"
#include "base/processors.h"
#include "base/system.h"

/* One core can be slower to get new memory than the drive is to fill it, above all in a virtual machine. */
#define MOST_COMMITS 8
/* A read waits for the first of these, and each is worth a worker's wake-up. */
#define AWAITED_COMMIT MAX(8 * MIB, huge_page_size())
/* Each takes a few milliseconds at most, so the count of committed bytes keeps up. */
#define QUICK_RELEASE MAX(32 * MIB, huge_page_size())
#define SLOW_RELEASE MAX(4 * MIB, huge_page_size())

typedef struct PageChange {
    Job job;
    Arena *arena;
    PageRange range;
    bool has_ended;
    uint64_t released;
    STAILQ_ENTRY(PageChange) in_commits;
} PageChange;

/* A collapsed page goes to the node of its first small page, and interleaving gives small pages to the nodes
 * in turn. Returns the offset of one whose turn it is at this huge page. */
static size_t first_touch(const Arena *arena, uint64_t offset) {
    uint64_t small_page = (uint64_t)getpagesize(), n = arena->n_nodes;

    return (offset / huge_page_size() % n + n - offset / small_page % n) % n * small_page % huge_page_size();
}

/* MADV_COLLAPSE works even where shmem_enabled is "never", but needs one page of the range to exist. Returns
 * whether the page is huge, which it is if its far end has come with that one. */
static bool commit_page(const Arena *arena, uint64_t offset, size_t size) {
    char *page = arena->memory.bytes + offset;
    size_t small_page = (size_t)getpagesize();
    unsigned char is_huge = 0;

    if (size == huge_page_size() && huge_pages_are_used()) {
        ((volatile char *)page)[first_touch(arena, offset)] = 0;
        madvise(page, size, MADV_COLLAPSE);
        mincore(page + size - small_page, 1, &is_huge);
    }
    /* Linux has had this advice since 5.14. */
    if (madvise(page, size, MADV_POPULATE_WRITE) < 0)
        for (size_t at = 0; at < size; at += small_page)
            ((volatile char *)page)[at] = 0;
    return is_huge & 1;
}

static uint64_t end_of_page(uint64_t at, uint64_t end) {
    return MIN(align_down(at, huge_page_size()) + huge_page_size(), end);
}

static void commit(Job *job) {
    PageChange *change = CONTAINER_OF(job, PageChange, job);
    Arena *arena = change->arena;
    uint64_t end = change->range.offset + change->range.size;

    for (uint64_t at = change->range.offset; at < end; at = end_of_page(at, end)) {
        uint64_t size = end_of_page(at, end) - at;
        bool is_huge = commit_page(arena, at, size);

        arena->committed += size;
        if (!is_huge && size == huge_page_size()) {
            arena->is_small[at / huge_page_size()] = true;
            arena->small_bytes += huge_page_size();
        }
    }
}

/* The cache gets them in order, so that the arena fills from its front, where pins belong. */
static void commit_done(Job *job) {
    PageChange *change = CONTAINER_OF(job, PageChange, job);
    Arena *arena = change->arena;

    change->has_ended = true;
    while ((change = STAILQ_FIRST(&arena->commits)) && change->has_ended) {
        STAILQ_REMOVE_HEAD(&arena->commits, in_commits);
        arena->n_commits--;
        cache_pages_done(arena->cache, &change->range, true);
        free(change);
    }
}

void arena_commit(Arena *arena, MemoryNeed need) {
    bool is_awaited = need == MEMORY_AWAITED;

    while (need != MEMORY_UNWANTED && arena->n_commits < (is_awaited ? arena->most_commits : 1)) {
        PageChange *change = malloc(sizeof(*change));
        PageRange range;

        if (!change ||
            !cache_next_commit(arena->cache, is_awaited ? AWAITED_COMMIT : huge_page_size(), &range)) {
            free(change);
            break;
        }
        *change = (PageChange){{.run = commit, .done = commit_done}, arena, range};
        arena->n_commits++;
        STAILQ_INSERT_TAIL(&arena->commits, change, in_commits);
        workers_submit(&change->job);
    }
}

/* Returns whether the whole range has now been released. */
static bool release_some(Arena *arena, PageChange *change, uint64_t most) {
    const PageRange *range = &change->range;
    uint64_t start = range->offset + change->released;
    uint64_t size = range->is_sweep ? range->size : MIN(range->size - change->released, most);

    madvise(arena->memory.bytes + start, size, MADV_REMOVE);
    change->released += size;
    if (range->is_sweep)
        return true;
    arena->committed -= size;
    for (uint64_t page = start / huge_page_size(); page * huge_page_size() < start + size; page++) {
        arena->small_bytes -= arena->is_small[page] ? huge_page_size() : 0;
        arena->is_small[page] = false;
    }
    return change->released == range->size;
}

static void *run_releaser(void *argument) {
    Arena *arena = argument;

    pthread_mutex_lock(&arena->lock);
    while (!arena->stopping) {
        JobList *queue = TAILQ_EMPTY(&arena->quick) ? &arena->slow : &arena->quick;
        JobList ended = TAILQ_HEAD_INITIALIZER(ended);
        Job *job = TAILQ_FIRST(queue);

        if (!job) {
            pthread_cond_wait(&arena->work_arrived, &arena->lock);
            continue;
        }
        pthread_mutex_unlock(&arena->lock);
        bool has_ended = release_some(arena, CONTAINER_OF(job, PageChange, job),
                                      queue == &arena->quick ? QUICK_RELEASE : SLOW_RELEASE);
        pthread_mutex_lock(&arena->lock);
        if (has_ended) {
            TAILQ_REMOVE(queue, job, link);
            TAILQ_INSERT_TAIL(&ended, job, link);
            workers_post(&ended);
        }
    }
    pthread_mutex_unlock(&arena->lock);
    return NULL;
}

static void release_done(Job *job) {
    PageChange *change = CONTAINER_OF(job, PageChange, job);

    change->arena->n_releases--;
    cache_pages_done(change->arena->cache, &change->range, false);
    free(change);
}

static bool is_slow(const Arena *arena, const PageRange *range) {
    return range->is_sweep ||
           memchr(arena->is_small + range->offset / huge_page_size(), true, range->size / huge_page_size());
}

void arena_release(Arena *arena) {
    size_t before = arena->n_releases;

    for (PageRange range; cache_next_release(arena->cache, &range);) {
        PageChange *change = malloc(sizeof(*change));

        if (!change) {
            release_some(arena, &(PageChange){.range = range}, UINT64_MAX);
            cache_pages_done(arena->cache, &range, false);
            continue;
        }
        *change = (PageChange){{.done = release_done}, arena, range};
        arena->n_releases++;

        JobList *queue = is_slow(arena, &range) ? &arena->slow : &arena->quick;
        pthread_mutex_lock(&arena->lock);
        TAILQ_INSERT_TAIL(queue, &change->job, link);
        pthread_mutex_unlock(&arena->lock);
    }
    if (arena->n_releases > before)
        pthread_cond_signal(&arena->work_arrived);
}

void arena_sweep(Arena *arena) {
    /* What is under way may or may not have memory. If a sweep is needless, it costs next to nothing. */
    if (!arena->n_releases &&
        arena_measure_committed(arena) > align_up(arena->committed, (uint64_t)getpagesize()))
        cache_sweep(arena->cache);
}

int arena_init(Arena *arena, uint64_t size) {
    *arena = (Arena){.lock = PTHREAD_MUTEX_INITIALIZER, .work_arrived = PTHREAD_COND_INITIALIZER};
    arena->most_commits = MIN(2 * processors_available(), MOST_COMMITS);
    STAILQ_INIT(&arena->commits);
    TAILQ_INIT(&arena->quick);
    TAILQ_INIT(&arena->slow);
    arena->is_small = calloc(size / huge_page_size() + 1, sizeof(bool));

    int r = arena->is_small ? sealed_memfd_init(&arena->memory, "expertd-arena", size) : fail_no_memory();
    if (r < 0)
        return r;
    /* Any thread of a client may need any slice, so each node should serve its share. */
    arena->n_nodes = nodes_interleave(arena->memory.bytes, size);
    madvise(arena->memory.bytes, size, huge_pages_are_used() ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    /* A core dump would fill every hole. */
    madvise(arena->memory.bytes, size, MADV_DONTDUMP);
    return thread_start(&arena->releaser, "expertd-release", run_releaser, arena);
}

void arena_deinit(Arena *arena) {
    pthread_mutex_lock(&arena->lock);
    arena->stopping = true;
    pthread_mutex_unlock(&arena->lock);
    pthread_cond_signal(&arena->work_arrived);
    pthread_join(arena->releaser, NULL);
    sealed_memfd_deinit(&arena->memory);
    free(arena->is_small);
}

uint64_t arena_measure_committed(const Arena *arena) {
    struct stat status;

    return fstat(arena->memory.fd, &status) < 0 ? 0 : (uint64_t)status.st_blocks * 512;
}
