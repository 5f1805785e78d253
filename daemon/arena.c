#include "daemon/arena.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/macros.h"
#include "base/system.h"

#define COMMIT_STEP (4 * HUGE_PAGE)

/* MADV_COLLAPSE works even where shmem_enabled is "never", but needs one page of the range to exist. */
static void commit(Job *job) {
    Arena *arena = CONTAINER_OF(job, Arena, job);

    for (uint64_t at = arena->committed; at < arena->target; at = align_down(at, HUGE_PAGE) + HUGE_PAGE) {
        char *page = arena->memory.bytes + at;
        size_t size = MIN(HUGE_PAGE - at % HUGE_PAGE, arena->target - at);

        *(volatile char *)page = 0;
        if (size == HUGE_PAGE)
            madvise(page, size, MADV_COLLAPSE);
        madvise(page, size, MADV_POPULATE_WRITE);
    }
}

static void release(Job *job) {
    Arena *arena = CONTAINER_OF(job, Arena, job);

    madvise(arena->memory.bytes + arena->committed, arena->memory.size - arena->committed, MADV_REMOVE);
}

static void job_finished(Job *job) {
    Arena *arena = CONTAINER_OF(job, Arena, job);

    arena->committed = arena->target;
    arena->releasing = false;
}

static bool is_busy(const Arena *arena) {
    return arena->target > arena->committed || arena->releasing;
}

static void start_job(Arena *arena, uint64_t target, bool releasing) {
    arena->target = target;
    arena->committed = MIN(arena->committed, target);
    arena->releasing = releasing;
    arena->job = (Job){.run = releasing ? release : commit, .done = job_finished};
    workers_submit(&arena->job);
}

int arena_init(Arena *arena, uint64_t size) {
    *arena = (Arena){0};

    int r = shared_init(&arena->memory, "expertd-arena", size);
    if (r == 0)
        madvise(arena->memory.bytes, size, MADV_HUGEPAGE);
    return r;
}

void arena_deinit(Arena *arena) {
    shared_deinit(&arena->memory);
}

void arena_commit_more(Arena *arena, uint64_t budget) {
    if (!is_busy(arena) && arena->committed < budget)
        start_job(arena, MIN(align_down(arena->committed + COMMIT_STEP, HUGE_PAGE), budget), false);
}

void arena_release_above(Arena *arena, uint64_t budget) {
    if (is_busy(arena) || arena->committed <= budget)
        return;
    start_job(arena, budget, true);
    arena->sweep_at = now_ns() + SECOND;
}

uint64_t arena_sweep(Arena *arena) {
    if (!arena->sweep_at || is_busy(arena))
        return UINT64_MAX;
    if (now_ns() < arena->sweep_at)
        return arena->sweep_at;
    arena->sweep_at = 0;
    start_job(arena, arena->committed, true);
    return UINT64_MAX;
}

uint64_t arena_real_size(const Arena *arena) {
    struct stat status;

    return fstat(arena->memory.fd, &status) < 0 ? 0 : (uint64_t)status.st_blocks * 512;
}
