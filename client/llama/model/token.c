#include "client/llama/model/token.h"

#include <errno.h>
#include <string.h>

#include "base/error.h"
#include "client/llama/notice.h"
#include "client/llama/saver.h"

static _Thread_local const void *context;

static _Thread_local struct {
    /* The first experts that it used, or NULL between tokens. A host that gives up on a token may free the
     * model, so this is an address to look up. */
    const void *first;
    const PagedModel *model;
    Session *session;
    uint64_t loan;
} token;

static int end_if_lost(int result) {
    if (result == -ESTALE)
        notice_loss(error_text());
    return result;
}

static int end_token(void) {
    const MappedTensor *first = token.first ? registry_find(token.first) : NULL;

    token.first = NULL;
    if (!first || first->model != token.model ||
        !session_is_on_loan(&first->model->sessions, token.session, token.loan))
        return 0;
    session_end_request(token.session);
    expertd_flush(token.session->client);

    int r = slice_hashes_end_token(&token.session->hashes);
    session_give_back(token.session);
    return end_if_lost(r);
}

void token_enter_context(const void *backend) {
    if (context != backend)
        end_token();
    context = backend;
}

void token_leave_context(const void *backend) {
    if (context == backend)
        token_enter_context(NULL);
    registry_forget_context(backend);
}

static int begin_token(const MappedTensor *weights) {
    int r = session_borrow(&weights->model->sessions, context, &token.session);

    if (r < 0)
        return r;
    r = end_if_lost(slice_hashes_begin_token(&token.session->hashes, token.session->model));
    if (r < 0) {
        session_give_back(token.session);
        return r;
    }
    token.first = weights->start;
    token.model = weights->model;
    token.loan = token.session->loan;
    return 0;
}

int token_session(const MappedTensor *weights, Session **ret) {
    PagedModel *model = weights->model;
    int r = 0;

    /* The last token's end was not seen. If it was this model's, its result may be in use. */
    if (token.first &&
        (token.model != model || !session_is_on_loan(&model->sessions, token.session, token.loan)))
        end_token();
    else if (token.first == weights->start)
        r = end_token();

    if (r == 0 && !token.first)
        r = begin_token(weights);
    *ret = token.session;
    return r;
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
    if (status == STATUS_SUCCESS && !has_results(graph))
        return status;
    notice_flags_if_unsaid();
    saver_note_batch();
    if (!token.first || end_token() == 0)
        return status;
    if (status != STATUS_FAILED)
        notice_trouble("%s", error_text());
    return STATUS_FAILED;
}
