#include "client/lib/file_view.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/macros.h"
#include "base/memory.h"
#include "base/system.h"

/* A look at the limits reads several of the kernel's files, which is too much for each request. A late one
 * only costs speed, since the kernel can take the page cache back by itself. */
#define LOOK_INTERVAL (250 * MILLISECOND)
/* It is long enough for the kernel's largest reads, and short enough for the filling to stop promptly. */
#define FILL_CHUNK (32 * MIB)

/* The mapping is private so that the preload library does not take it for a loader's. */
static bool map_file(FileView *view, uint32_t number) {
    WeightsFile *file = &view->weights[number];
    char *memory = file->memory ? MAP_FAILED
                                : mmap(NULL, file->size, PROT_READ, MAP_PRIVATE | MAP_NORESERVE,
                                       weights_file_fd(file), 0);

    if (memory == MAP_FAILED)
        return false;
    madvise(memory, file->size, MADV_DONTDUMP);
    view->files[number] = memory;
    return true;
}

void file_view_init(FileView *view, WeightsFile *weights, size_t n_files, const expertd_extent *ranges,
                    size_t n_ranges, uint64_t other_bytes) {
    struct rlimit addresses = {0};
    size_t n_chunks = 0;

    *view = (FileView){weights, calloc(n_files, sizeof(char *)), n_files, .bytes = other_bytes};
    for (size_t i = 0; i < n_ranges; i++) {
        n_chunks += ranges[i].length / FILL_CHUNK + 1;
        view->bytes += ranges[i].length;
    }
    view->ranges = calloc(n_chunks + 1, sizeof(*ranges));

    /* The view must not take addresses that the program would need. */
    getrlimit(RLIMIT_AS, &addresses);
    bool is_whole = view->files && view->ranges && n_ranges && addresses.rlim_cur == RLIM_INFINITY &&
                    file_view_is_usable(view);
    for (const expertd_extent *range = ranges; is_whole && range < ranges + n_ranges; range++) {
        is_whole = view->files[range->file] || map_file(view, range->file);
        for (uint64_t at = 0; at < range->length; at += FILL_CHUNK)
            view->ranges[view->n_ranges++] =
                (expertd_extent){range->offset + at, MIN(FILL_CHUNK, range->length - at), range->file};
    }
    if (!is_whole)
        file_view_deinit(view);
}

void file_view_deinit(FileView *view) {
    for (size_t i = 0; view->files && i < view->n_files; i++)
        if (view->files[i])
            munmap(view->files[i], view->weights[i].size);
    free(view->files);
    free(view->ranges);
    *view = (FileView){0};
}

bool file_view_is_usable(FileView *view) {
    if (!view->files || view->is_left)
        return false;
    if (now_ns() < view->fits_until)
        return true;
    if (memory_read("").available < view->bytes)
        return false;
    view->fits_until = now_ns() + LOOK_INTERVAL;
    return true;
}

static int advise(const FileView *view, const expertd_extent *range, int advice) {
    uint64_t start = align_down(range->offset, (uint64_t)getpagesize());

    return madvise(view->files[range->file] + start, range->offset + range->length - start, advice);
}

typedef struct {
    FileView *view;
    const _Atomic uint32_t *go_on;
    atomic_bool has_stopped;
    _Atomic uint64_t bytes_read;
} FillJob;

static uint64_t bytes_read_by_thread(void) {
    struct rusage usage = {0};

    getrusage(RUSAGE_THREAD, &usage);
    return (uint64_t)usage.ru_inblock * DEV_BSIZE;
}

static void fill_chunk(const void *argument, size_t chunk, unsigned thread) {
    FillJob *job = (FillJob *)argument;

    if (job->has_stopped || !*job->go_on || !file_view_is_usable(job->view)) {
        job->has_stopped = true;
        return;
    }

    uint64_t before = bytes_read_by_thread();
    /* A page that cannot be read would kill the process later, where the arena gives an error. Before Linux
     * 5.14 the advice is unknown, and faults do the reading. */
    if (advise(job->view, &job->view->ranges[chunk], MADV_POPULATE_READ) < 0 && errno != EINVAL)
        job->view->is_left = true;
    job->bytes_read += bytes_read_by_thread() - before;
}

/* With huge pages, a fault reads a whole one, and on some file systems maps it as one. Only a view in
 * use may ask for them, since khugepaged then reads the huge page around every cached page of the file. */
static void want_huge_pages(const FileView *view, bool wanted) {
    for (size_t i = 0; i < view->n_files; i++)
        if (view->files[i])
            madvise(view->files[i], view->weights[i].size,
                    wanted && huge_pages_are_used() ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

uint64_t file_view_fill(FileView *view, const _Atomic uint32_t *go_on) {
    FillJob job = {view, go_on};

    if (!atomic_exchange(&view->is_filled, true)) {
        want_huge_pages(view, true);
        weights_files_share_reads("expertd-fill", fill_chunk, &job, view->n_ranges);
    }
    return job.bytes_read;
}

/* The kernel drops a huge page only if nothing maps it and the advice covers it whole. The dense weights that
 * are in use are mapped, so they stay. */
void file_view_leave(FileView *view) {
    view->is_left = true;
    if (!view->is_filled)
        return;

    const expertd_extent *end = view->ranges + view->n_ranges;
    want_huge_pages(view, false);
    for (const expertd_extent *range = view->ranges; range < end; range++)
        advise(view, range, MADV_DONTNEED);
    for (const expertd_extent *range = view->ranges; range < end; range++) {
        uint64_t start = align_down(range->offset, huge_page_size());

        posix_fadvise(weights_file_fd(&view->weights[range->file]), (off_t)start,
                      (off_t)(align_up(range->offset + range->length, huge_page_size()) - start),
                      POSIX_FADV_DONTNEED);
    }
}
