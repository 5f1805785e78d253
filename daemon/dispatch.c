#include "daemon/dispatch.h"

#include <errno.h>

#include "base/error.h"
#include "daemon/admin.h"
#include "daemon/greeting.h"
#include "daemon/leases.h"
#include "daemon/mapped.h"
#include "daemon/opening.h"
#include "daemon/stats.h"
#include "daemon/subscribers.h"
#include "daemon/usage.h"
#include "daemon/watchers.h"

static void end_request(Peer *peer) {
    watchers_remove(peer);
    if (peer->busy)
        cache_request_end(peer->busy->client);
    peer->busy = NULL;
}

static Handle *find_handle(const Peer *peer, uint32_t number) {
    return number < MAX_MODELS_PER_CLIENT ? peer->handles[number] : NULL;
}

static int on_close_model(Peer *peer, const Wire__CloseModel *message) {
    Handle *handle = find_handle(peer, message->handle);

    if (!handle)
        return fail(EBADF, "there is no model with handle %u", message->handle);
    if (peer->busy == handle)
        end_request(peer);
    if (peer->latest == handle)
        peer->latest = NULL;
    peer->handles[message->handle] = NULL;
    handle_close(handle);
    return 0;
}

static void count_guesses(Peer *peer, Handle *handle) {
    GuessCounts counts = cache_client_take_guesses(handle->client);

    stats_count(peer->daemon, peer, handle,
                &(Wire__Counters){.guesses_used = counts.used, .guesses_wasted = counts.wasted});
}

static void count_step(Peer *peer, Handle *handle, const Step *step, bool is_request) {
    size_t misses = 0;

    for (size_t i = 0; is_request && i < step->n_experts; i++)
        misses += cache_client_misses(handle->client, step, i);
    stats_count(peer->daemon, peer, handle,
                &(Wire__Counters){.hits = step->n_experts * step->n_parts - misses, .misses = misses});

    bool is_decision = cache_client_observe(handle->client, step);
    count_guesses(peer, handle);
    if (!is_decision)
        return;
    handle_count_decision(handle, step);
    subscribers_tell(peer, handle, step);
}

/* `handle` may be NULL. */
static int check_step(const Handle *handle, uint32_t number, const Step *step, size_t n_per_expert) {
    if (!handle || step->group >= handle->model->layout->n_groups)
        return fail(EBADF, "there is no group %u in a model with handle %u", step->group, number);

    const Group *group = &handle->model->layout->groups[step->group];
    if (!indices_are_distinct(step->experts, step->n_experts, group->n_experts) ||
        !indices_are_distinct(step->parts, step->n_parts, group->n_parts) ||
        (n_per_expert && n_per_expert != step->n_experts))
        return fail(EINVAL, "a step must name distinct experts and parts of its group");
    return 0;
}

static int on_prefetch(Peer *peer, const Wire__Prefetch *message) {
    Handle *handle = find_handle(peer, message->handle);
    Step step = {message->group,  1, message->experts, message->parts, NULL, message->n_experts,
                 message->n_parts};
    int r = check_step(handle, message->handle, &step, message->n_chances);

    if (r < 0)
        return r;
    if (!chances_are_valid(message->chances, message->n_chances))
        return fail(EINVAL, "a guess needs a chance above 0 and up to 1");
    leases_apply_yielding(peer, handle);
    cache_client_prefetch(handle->client, &step, message->n_chances ? message->chances : NULL);
    count_guesses(peer, handle);
    return 0;
}

static int on_step(Peer *peer, const Wire__Step *message) {
    Handle *handle = find_handle(peer, message->handle);
    Step step = {
        .group = message->group,
        .n_tokens = MIN(MAX(message->n_tokens, 1), MAX_TOKENS),
        .experts = message->experts,
        .parts = message->parts,
        .uses = message->n_uses ? message->uses : NULL,
        .n_experts = message->n_experts,
        .n_parts = message->n_parts,
    };
    int r = check_step(handle, message->handle, &step, message->n_uses);

    if (r < 0)
        return r;
    peer->latest = handle;
    if (message->request)
        mapped_note_request(handle->model);
    if (!message->repeated)
        count_step(peer, handle, &step, message->request);
    if (!message->request)
        return 0;
    end_request(peer);
    leases_apply_yielding(peer, handle);
    if (!cache_request_begin(handle->client, &step))
        return fail_no_memory();
    peer->busy = handle;
    if (message->watched)
        watchers_add(peer, message->watched);
    return 0;
}

static int on_progress(Peer *peer, const Wire__Progress *progress) {
    int r = 0;

    watchers_remove(peer);
    if (peer->busy) {
        leases_apply_yielding(peer, peer->busy);
        r = cache_request_advance(peer->busy->client, progress->stage, progress->released,
                                  progress->n_released);
    }
    if (r == -ERANGE)
        return fail(EINVAL, "stage %u is past or does not exist", progress->stage);
    if (r < 0)
        return fail(EINVAL, "a released expert is not in the request");
    if (progress->wait)
        leases_begin_waiting(peer);
    return 0;
}

int dispatch(Peer *peer) {
    const Wire__ToDaemon *message = peer->message;

    if (peer->greeted == (message->body_case == WIRE__TO_DAEMON__BODY_HELLO))
        return fail(EPROTO, "Hello must come first, and once");

    /* A peer that speaks has stopped waiting. It still gets its answer, so that both sides keep count. */
    int r = peer->waiting ? leases_end_waiting(peer) : 0;
    if (r < 0)
        return r;

    switch (message->body_case) {
    case WIRE__TO_DAEMON__BODY_HELLO:
        return greeting_begin(peer);
    case WIRE__TO_DAEMON__BODY_CATALOG_PIECE:
        return opening_add_piece(peer);
    case WIRE__TO_DAEMON__BODY_CLOSE_MODEL:
        return on_close_model(peer, message->close_model);
    case WIRE__TO_DAEMON__BODY_STEP:
        return on_step(peer, message->step);
    case WIRE__TO_DAEMON__BODY_PREFETCH:
        return on_prefetch(peer, message->prefetch);
    case WIRE__TO_DAEMON__BODY_PROGRESS:
        return on_progress(peer, message->progress);
    case WIRE__TO_DAEMON__BODY_FINISH:
        end_request(peer);
        return 0;
    case WIRE__TO_DAEMON__BODY_REPORT:
        stats_take_report(peer, message->report);
        return 0;
    case WIRE__TO_DAEMON__BODY_GET_STATS:
        return stats_answer(peer);
    case WIRE__TO_DAEMON__BODY_GET_USAGE:
        return usage_answer(peer);
    default:
        return admin_dispatch(peer);
    }
}
