#include "client/llama/load/dense.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/macros.h"
#include "base/memory.h"
#include "client/llama/load/registry.h"

/* Memory that cannot be evicted can lead to an OOM kill, so this much is always left unlocked. */
#define MARGIN (96 * MIB)
#define WATCH_INTERVAL (250 * MILLISECOND)
#define BLOCKS_OF_PRESSURE (2 * MIB / 512)

enum { UNSEEN, WATCHED, SETTLED };

/* The memory that is neither in use nor promised to the arena. */
static int64_t measure_spare(const Session *session) {
    uint64_t to_come = expertd_model_arena_growth(session->model);

    return (int64_t)memory_read("").available - (int64_t)(to_come + MARGIN);
}

static bool is_under_pressure(DenseWatch *watch) {
    uint64_t now = now_ns();
    struct rusage usage;

    if (now < watch->next_look || getrusage(RUSAGE_SELF, &usage) < 0)
        return false;

    /* The first look only sets the baseline, because the first graph may have had to read the weights. */
    bool faulted = watch->next_look && usage.ru_majflt > watch->major_faults &&
                   usage.ru_inblock >= watch->blocks_read + (long)BLOCKS_OF_PRESSURE;
    watch->major_faults = usage.ru_majflt;
    watch->blocks_read = usage.ru_inblock;
    watch->next_look = now + WATCH_INTERVAL;
    return faulted;
}

/* The move is atomic, so other threads may be reading. Pages shared with a neighbour stay as they are. */
static void replace_with_copy(const MappedTensor *tensor) {
    size_t page = (size_t)getpagesize(),
           skipped = align_up((uintptr_t)tensor->start, page) - (uintptr_t)tensor->start;
    size_t size = align_down(tensor->size - MIN(skipped, tensor->size), page);
    char *start = tensor->start + skipped;
    void *copy = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (copy == MAP_FAILED)
        return;
    memcpy(copy, start, size);
    if (mprotect(copy, size, PROT_READ) < 0 ||
        mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) == MAP_FAILED)
        munmap(copy, size);
}

void dense_keep(const Ggml *ggml, const Graph *graph, Session *session) {
    DenseWatch *watch = &session->dense;
    bool pressed = watch->watching && is_under_pressure(watch);

    for (int i = 0; i < graph->n_nodes; i++) {
        MappedTensor *tensor =
            graph->nodes[i]->op == ggml->op_mul_mat ? registry_find(graph->nodes[i]->src[0]->data) : NULL;
        int state = tensor && !tensor->experts ? tensor->residence : SETTLED;

        if (state == SETTLED || (state == WATCHED && !pressed) ||
            !atomic_compare_exchange_strong(&tensor->residence, &state, SETTLED))
            continue;
        if (!watch->measured)
            watch->spare = measure_spare(session);
        watch->measured = true;
        if (state == WATCHED) {
            replace_with_copy(tensor);
        } else if ((watch->spare -= (int64_t)tensor->size) >= 0 && mlock(tensor->start, tensor->size) < 0) {
            tensor->residence = WATCHED;
            watch->watching = true;
        }
    }
    watch->watching &= !pressed;
}
