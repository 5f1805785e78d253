#include "client/llama/compute/session.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/size.h"
#include "base/text.h"
#include "client/llama/notice.h"

static atomic_bool has_gpu;

void sessions_expect_gpu(void) {
    has_gpu = true;
}

static void session_free(Session *session) {
    Scratch *scratches[] = {&session->nodes,    &session->dense,   &session->converted,
                            &session->inputs,   &session->outputs, &session->wave,
                            &session->gathered, &session->results, &session->streaming.all_experts};

    expertd_disconnect(session->client);
    kernels_deinit(&session->kernels);
    routing_deinit(&session->routing);
    lookahead_deinit(&session->lookahead);
    free(session->layers.by_group);
    free(session->upload.experts);
    for (size_t i = 0; i < N_ELEMENTS(scratches); i++)
        scratch_deinit(scratches[i]);
    free(session);
}

void session_pool_deinit(SessionPool *pool) {
    for (Session *session = pool->idle, *next; session; session = next) {
        next = session->next;
        session_free(session);
    }
    expertd_catalog_unref(pool->catalog);
}

void session_give_back(SessionPool *pool, Session *session) {
    session->next = pool->idle;
    while (!atomic_compare_exchange_weak(&pool->idle, &session->next, session))
        continue;
}

/* Taking the whole list needs no lock, which a fork could leave held. At worst a caller finds it empty for an
 * instant and opens a session more. */
static Session *pop(SessionPool *pool) {
    Session *first = atomic_exchange(&pool->idle, NULL);

    for (Session *rest = first ? first->next : NULL, *next; rest; rest = next) {
        next = rest->next;
        session_give_back(pool, rest);
    }
    return first;
}

static void pass_on_notice(const char *text, void *userdata) {
    /* Each stream of inference would say the same. The two branches keep a flag each. */
    if (text_starts_with(text, MIRROR_NOTICE_START)) /* NOLINT(bugprone-branch-clone) */
        NOTICE_ONCE("%s", text);
    else
        NOTICE_ONCE("%s", text);
}

/* The old model is closed last, so that the daemon keeps the model and its pins. */
static int open_model(Session *session, expertd_catalog *catalog, unsigned file_changes) {
    expertd_model *model = NULL;

    session_end_request(session);

    int r = expertd_open(session->client, catalog, &model);

    if (r < 0)
        return r;
    expertd_close(session->model);
    session->model = model;
    session->file_changes = file_changes;
    return 0;
}

/* It waits until a daemon has the model, so that the line is true. */
static void announce(SessionPool *pool, const Session *session) {
    if (!pool->is_announced && expertd_model_id(session->model) &&
        !atomic_exchange(&pool->is_announced, true))
        notice("paging %s: %s of experts, through an arena of %s", pool->name,
               size_format(pool->expert_bytes).text, size_format(expertd_arena_bytes(session->client)).text);
}

static Session *session_new(const SessionPool *pool) {
    uint32_t n_groups = expertd_catalog_n_groups(pool->catalog);
    Session *session = calloc(1, sizeof(*session));
    Layer *layers = session ? calloc(n_groups, sizeof(Layer)) : NULL;

    if (!layers) {
        free(session);
        return NULL;
    }
    session->pool = pool;
    session->layers = (Layers){layers, n_groups};
    return session;
}

int session_borrow(SessionPool *pool, unsigned file_changes, Session **ret) {
    Session *session = pop(pool);
    int r = 0;

    if (!session) {
        if (!(session = session_new(pool)))
            return fail_no_memory();
        r = expertd_connect(NULL, EXPERTD_OPTIONAL | (has_gpu ? EXPERTD_PARTIAL : 0), &session->client);
        expertd_on_notice(session->client, pass_on_notice, NULL);
    }
    if (r == 0 && (!session->model || session->file_changes != file_changes))
        r = open_model(session, pool->catalog, file_changes);
    if (r < 0) {
        session_free(session);
        return r;
    }
    announce(pool, session);
    *ret = session;
    return 0;
}

void session_stream(Session *session, const expertd_request *current, expertd_request next) {
    StreamedModel model = {session->pool->catalog, session->client, session->model,
                           session->pool->expert_bytes};

    streaming_read_next(&session->streaming, &model, current, next);
}

void session_end_request(Session *session) {
    expertd_cancel(session->model);
    session->upload.n_parts = session->upload.n_done = 0;
}

void session_pool_flush(SessionPool *pool) {
    for (Session *session = atomic_exchange(&pool->idle, NULL), *next; session; session = next) {
        next = session->next;
        session_end_request(session);
        expertd_flush(session->client);
        session_give_back(pool, session);
    }
}
