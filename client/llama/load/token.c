#include "client/llama/load/token.h"

#include <string.h>

#include "base/error.h"
#include "client/llama/notice.h"

static _Thread_local struct {
    /* The first experts that it used, or NULL between tokens. A host that gives up on a token may free the
     * model, so this is an address to look up. */
    const void *first;
    const PagedModel *model;
    FileVersion version;
} token;

static int end_token(void) {
    const MappedTensor *first = token.first ? registry_find(token.first) : NULL;

    token.first = NULL;
    if (!first || first->model != token.model)
        return 0;
    session_pool_flush(&first->model->sessions);
    return file_watch_confirm(&first->model->watch, token.version);
}

int token_borrow(const MappedTensor *weights, Session **ret) {
    PagedModel *model = weights->model;
    int r = 0;

    /* The last token's end was not seen. If it was this model's, its result may be in use. */
    if (token.first && token.model != model)
        end_token();
    else if (token.first == weights->start)
        r = end_token();

    if (r == 0 && !token.first && (r = file_watch_admit(&model->watch, &token.version)) == 0) {
        token.first = weights->start;
        token.model = model;
    }
    return r < 0 ? r : session_borrow(&model->sessions, token.version.changes, ret);
}

/* Older builds flag no outputs, but have always named them so. */
static bool has_results(const Graph *graph) {
    for (int i = graph->n_nodes; i-- > 0;)
        if (graph->nodes[i]->flags & FLAG_OUTPUT)
            return true;
    return graph->n_nodes &&
           strncmp(graph->nodes[graph->n_nodes - 1]->name, "result_", strlen("result_")) == 0;
}

int token_note_graph(const Graph *graph, int status) {
    if (!token.first || (status == STATUS_SUCCESS && !has_results(graph)) || end_token() == 0)
        return status;
    if (status != STATUS_FAILED)
        notice("%s", error_text());
    return STATUS_FAILED;
}
