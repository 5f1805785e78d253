#include "daemon/arena.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include "base/macros.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif

#define COMMIT_STEP (4 * HUGE_PAGE)

/* MADV_COLLAPSE works even where shmem_enabled is "never", but needs one page of the range to exist. */
static void commit(Job *job) {
    Arena *arena = CONTAINER_OF(job, Arena, job);

    for (uint64_t at = arena->committed; at < arena->target; at += HUGE_PAGE) {
        char *page = arena->memory.bytes + at;
        size_t size = MIN(HUGE_PAGE, arena->target - at);

        *(volatile char *)page = 0;
        if (size == HUGE_PAGE)
            madvise(page, size, MADV_COLLAPSE);
        madvise(page, size, MADV_POPULATE_WRITE);
    }
}

static void committed(Job *job) {
    Arena *arena = CONTAINER_OF(job, Arena, job);

    arena->committed = arena->target;
}

int arena_init(Arena *arena, uint64_t size) {
    *arena = (Arena){.job = {.run = commit, .done = committed}};

    int r = shared_init(&arena->memory, "expertd-arena", size);
    if (r == 0)
        madvise(arena->memory.bytes, size, MADV_HUGEPAGE);
    return r;
}

void arena_deinit(Arena *arena) {
    shared_deinit(&arena->memory);
}

void arena_commit_more(Arena *arena) {
    if (arena->target > arena->committed || arena->committed == arena->memory.size)
        return;
    arena->target = MIN(arena->committed + COMMIT_STEP, arena->memory.size);
    workers_submit(&arena->job);
}

uint64_t arena_real_size(const Arena *arena) {
    struct stat status;

    return fstat(arena->memory.fd, &status) < 0 ? 0 : (uint64_t)status.st_blocks * 512;
}
