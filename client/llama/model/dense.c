#include "client/llama/model/dense.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/macros.h"
#include "client/llama/model/registry.h"

/* The kernel maps 64 KiB around each row that is read, so these are about 16 MiB. */
#define MOST_ROWS_MAPPED 256

/* Pages that are shared with a neighbour stay as they are. */
static void unmap_pages(MappedTensor *tensor) {
    size_t page = (size_t)getpagesize(),
           skipped = align_up((uintptr_t)tensor->start, page) - (uintptr_t)tensor->start;

    tensor->n_rows_read = 0;
    madvise(tensor->start + skipped, align_down(tensor->size - MIN(skipped, tensor->size), page),
            MADV_DONTNEED);
}

void dense_unmap_unused(const Ggml *ggml, const Graph *graph) {
    if (registry_is_empty())
        return;
    registry_visit_new_tensors(unmap_pages);
    for (int i = 0; i < graph->n_nodes; i++) {
        const Tensor *node = graph->nodes[i];
        MappedTensor *table = node->op == ggml->op_get_rows ? registry_find(node->src[0]->data) : NULL;

        if (!table)
            continue;
        if (table->n_rows_read >= MOST_ROWS_MAPPED)
            unmap_pages(table);
        table->n_rows_read += (uint64_t)(node->ne[1] * node->ne[2] * node->ne[3]);
    }
}
