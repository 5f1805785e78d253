#include "daemon/memory/arena.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/macros.h"
#include "base/system.h"

#define LEAST_COMMIT (4 * HUGE_PAGE)
#define LARGEST_COMMIT (16 * HUGE_PAGE)

/* MADV_COLLAPSE works even where shmem_enabled is "never", but needs one page of the range to exist. */
static void commit(Job *job) {
    const Lane *lane = CONTAINER_OF(job, Lane, job);

    for (uint64_t at = lane->start; at < lane->end; at = align_down(at, HUGE_PAGE) + HUGE_PAGE) {
        char *page = lane->arena->memory.bytes + at;
        size_t size = MIN(HUGE_PAGE - at % HUGE_PAGE, lane->end - at);

        *(volatile char *)page = 0;
        if (size == HUGE_PAGE)
            madvise(page, size, MADV_COLLAPSE);
        madvise(page, size, MADV_POPULATE_WRITE);
    }
}

static void release(Job *job) {
    const Lane *lane = CONTAINER_OF(job, Lane, job);

    madvise(lane->arena->memory.bytes + lane->start, lane->end - lane->start, MADV_REMOVE);
}

static void lane_finished(Job *job) {
    Arena *arena = CONTAINER_OF(job, Lane, job)->arena;

    if (--arena->n_running)
        return;
    arena->committed = arena->target;
    arena->releasing = false;
}

static void start_lane(Arena *arena, void (*run)(Job *), uint64_t start, uint64_t end) {
    Lane *lane = &arena->lanes[arena->n_running++];

    *lane = (Lane){{.run = run, .done = lane_finished}, arena, start, end};
    workers_submit(&lane->job);
}

static void start_release(Arena *arena, uint64_t kept) {
    arena->committed = arena->target = kept;
    arena->releasing = true;
    start_lane(arena, release, kept, arena->memory.size);
}

int arena_init(Arena *arena, uint64_t size) {
    *arena = (Arena){0};

    int r = sealed_memfd_init(&arena->memory, "expertd-arena", size);
    if (r == 0)
        madvise(arena->memory.bytes, size, MADV_HUGEPAGE);
    return r;
}

void arena_deinit(Arena *arena) {
    sealed_memfd_deinit(&arena->memory);
}

void arena_commit_more(Arena *arena, uint64_t budget, bool awaited) {
    uint64_t share = MIN(arena->committed / ARENA_LANES, LARGEST_COMMIT);
    bool together = awaited && share >= LEAST_COMMIT;

    if (arena->n_running)
        return;
    while (arena->n_running < (together ? ARENA_LANES : 1) && arena->target < budget) {
        uint64_t start = arena->target;

        arena->target = MIN(align_down(start + (together ? share : LEAST_COMMIT), HUGE_PAGE), budget);
        start_lane(arena, commit, start, arena->target);
    }
}

void arena_release_above(Arena *arena, uint64_t budget) {
    if (arena->n_running || arena->committed <= budget)
        return;
    start_release(arena, budget);
    arena->sweep_at = now_ns() + SECOND;
}

uint64_t arena_sweep(Arena *arena) {
    if (!arena->sweep_at || arena->n_running)
        return UINT64_MAX;
    if (now_ns() < arena->sweep_at)
        return arena->sweep_at;
    arena->sweep_at = 0;
    start_release(arena, arena->committed);
    return UINT64_MAX;
}

uint64_t arena_real_size(const Arena *arena) {
    struct stat status;

    return fstat(arena->memory.fd, &status) < 0 ? 0 : (uint64_t)status.st_blocks * 512;
}
