#include "client/llama/compute/session.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/size.h"
#include "base/text.h"
#include "client/llama/notice.h"

/* If a batch uses less of a layer, reading all of the next would waste more than it gains. */
#define LEAST_PERCENT_STREAMED 80

enum { PLACE_UNKNOWN, PLACE_MAPPING, PLACE_ARENA };

static atomic_bool has_gpu;

void sessions_expect_gpu(void) {
    has_gpu = true;
}

static void session_free(Session *session) {
    Scratch *scratches[] = {
        &session->all_experts, &session->matmuls, &session->dense,          &session->dense_inputs,
        &session->converted,   &session->inputs,  &session->outputs,        &session->gathering,
        &session->gathered,    &session->results, &session->routing.memory, &session->replacements.saved,
    };

    expertd_disconnect(session->client);
    slice_hashes_deinit(&session->hashes);
    kernels_deinit(&session->kernels);
    attention_nodes_deinit(&session->attention);
    lookahead_deinit(&session->lookahead);
    free(session->upload.experts);
    for (size_t i = 0; i < N_ELEMENTS(scratches); i++)
        scratch_deinit(scratches[i]);
    free(session);
}

void session_pool_deinit(SessionPool *pool) {
    for (Session *session = pool->all, *next; session; session = next) {
        next = session->next;
        session_free(session);
    }
    expertd_catalog_unref(pool->catalog);
}

static void pass_on_notice(const char *text, void *userdata) {
    /* Each context would say the same. The branches keep a flag each. */
    if (text_starts_with(text, MIRROR_NOTICE_START))
        NOTICE_ONCE("%s", text);
    else if (text_starts_with(text, OWN_DAEMON_NOTICE_START)) /* NOLINT(bugprone-branch-clone) */
        TROUBLE_ONCE("%s", text);
    else
        TROUBLE_ONCE("%s", text);
}

/* It waits until a daemon has the model, so that the line is true. A model that moves gets a second one. */
static void announce(SessionPool *pool, const Session *session) {
    int place = expertd_is_mapped(session->model) ? PLACE_MAPPING : PLACE_ARENA, told = pool->announced;

    if (told >= place || !expertd_model_id(session->model) ||
        !atomic_compare_exchange_strong(&pool->announced, &told, place))
        return;

    const RunSettings *settings = &notice_run_stats()->settings;
    /* Only a size that the user has set stays true. */
    if (place == PLACE_MAPPING)
        notice_start("mapping %s: %s of experts, which fit in memory", pool->name,
                     size_format(pool->expert_bytes).text);
    else if (told == PLACE_MAPPING)
        notice("paging %s through the arena from now on", pool->name);
    else
        notice_start("paging %s: %s of experts, through %s%s", pool->name,
                     size_format(pool->expert_bytes).text,
                     settings->has_sized_arena ? "an arena of at most " : "the arena",
                     settings->has_sized_arena ? size_format(settings->arena_bytes).text : "");
}

static int session_new(SessionPool *pool, const void *context, uint64_t loan, Session **ret) {
    uint32_t n_groups = expertd_catalog_n_groups(pool->catalog);
    Session *session = calloc(1, sizeof(*session));

    if (!session)
        return fail_no_memory();
    session->pool = pool;
    session->context = context;
    session->loan = loan;
    session->lookahead = (Lookahead){calloc(n_groups, sizeof(LayerRecord)), n_groups};

    int r = session->lookahead.layers
                ? expertd_connect(NULL, EXPERTD_OPTIONAL | (has_gpu ? EXPERTD_PARTIAL : 0), &session->client)
                : fail_no_memory();
    expertd_on_notice(session->client, pass_on_notice, NULL);
    if (r == 0)
        r = expertd_open(session->client, pool->catalog, &session->model);
    if (r < 0) {
        session_free(session);
        return r;
    }
    session->next = pool->all;
    while (!atomic_compare_exchange_weak(&pool->all, &session->next, session))
        continue;
    *ret = session;
    return 0;
}

static Session *take_idle(SessionPool *pool, const void *context, uint64_t loan) {
    Session *session = pool->all;

    while (session && (session->context != context ||
                       !atomic_compare_exchange_strong(&session->loan, &(uint64_t){0}, loan)))
        session = session->next;
    return session;
}

int session_borrow(SessionPool *pool, const void *context, Session **ret) {
    static _Atomic uint64_t n_loans;
    uint64_t loan = ++n_loans;
    Session *session = take_idle(pool, context, loan);

    if (!session && (session = take_idle(pool, NULL, loan)))
        session->context = context;

    int r = session ? 0 : session_new(pool, context, loan, &session);
    if (r < 0)
        return r;
    announce(pool, session);
    *ret = session;
    return 0;
}

bool session_is_on_loan(const SessionPool *pool, const Session *session, uint64_t loan) {
    const Session *each = pool->all;

    while (each && each != session)
        each = each->next;
    return each && each->loan == loan;
}

void session_give_back(Session *session) {
    session->loan = 0;
}

void session_pool_forget(SessionPool *pool, const void *context) {
    for (Session *session = pool->all; session; session = session->next)
        atomic_compare_exchange_strong(&session->context, &(const void *){context}, NULL);
}

void session_stream(Session *session, const expertd_request *current, expertd_request next) {
    const expertd_catalog *catalog = session->pool->catalog;

    if (current->n_tokens < LEAST_STREAMED_TOKENS ||
        current->n_experts * 100 <
            expertd_catalog_n_experts(catalog, current->group) * LEAST_PERCENT_STREAMED)
        return;
    next.n_experts = expertd_catalog_n_experts(catalog, next.group);

    uint32_t *experts = scratch_reserve(&session->all_experts, next.n_experts * sizeof(uint32_t));
    for (uint32_t i = 0; experts && i < next.n_experts; i++)
        experts[i] = i;
    next.experts = experts;
    expertd_prefetch(session->model, &next, NULL);
}

void session_end_request(Session *session) {
    expertd_cancel(session->model);
    session->upload.n_parts = session->upload.n_done = 0;
}

int held_take(HeldSlices *held, SliceHashes *hashes, size_t most_bytes, const uint32_t *n_rows,
              uint32_t most_rows) {
    size_t bytes = 0, rows = 0;

    held->n_slices = held->n_unhashed = 0;
    while (held->n_slices < MOST_HELD_SLICES && bytes < most_bytes && (!n_rows || rows < most_rows)) {
        expertd_slice *slice = &held->slices[held->n_slices];
        int r = expertd_wait(hashes->model, slice);

        if (r == 0 || r == -EAGAIN)
            break;
        if (r < 0)
            return r;
        held->n_slices++;
        if (slice_hashes_hold(hashes, slice))
            held->unhashed[held->n_unhashed++] = slice;
        bytes += slice->size;
        rows += n_rows ? n_rows[slice->index] : 0;
    }
    return (int)held->n_slices;
}
