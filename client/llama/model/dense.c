#include "client/llama/model/dense.h"

#include <sys/mman.h>
#include <unistd.h>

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

/* Only an input is known before the graph runs. A single row has nothing to be read beside. */
static bool is_list_of_inputs(const Tensor *ids) {
    return (ids->view_src ? ids->view_src : ids)->op == OP_NONE && ids->type == TYPE_I32 && ids->data &&
           ids->ne[0] > 1 && ids->ne[1] * ids->ne[2] * ids->ne[3] == 1;
}

static void read_rows(const MappedTensor *mapped, const Tensor *table, const Tensor *ids) {
    size_t page = (size_t)getpagesize(), row_bytes = table->nb[1];

    for (int64_t i = 0; i < ids->ne[0]; i++) {
        uint32_t row = *(const uint32_t *)((const char *)ids->data + (size_t)i * ids->nb[0]);

        if (row >= mapped->size / row_bytes)
            continue;

        char *start = mapped->start + row * row_bytes;
        size_t before = (uintptr_t)start % page;
        madvise(start - before, before + row_bytes, MADV_WILLNEED);
    }
}

void dense_prepare(const Ggml *ggml, const Graph *graph) {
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
        if (ggml_computes(ggml, node, ggml->op_get_rows) && is_list_of_inputs(node->src[1]))
            read_rows(table, node->src[0], node->src[1]);
    }
}
