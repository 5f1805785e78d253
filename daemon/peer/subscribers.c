#include "daemon/peer/subscribers.h"

#include <errno.h>

#include "base/error.h"
#include "daemon/peer/admission.h"

int subscribers_add(Peer *peer) {
    bool is_new = !peer->subscription.amount;
    int r = charge_set(&peer->subscription, 1);

    if (r == 0 && is_new)
        TAILQ_INSERT_TAIL(&peer->daemon->subscribers, peer, subscriber_link);
    peer->sees_everyone = peer_is_admin(peer);
    return r;
}

void subscribers_tell(const Peer *source, const Handle *handle, const Step *step) {
    Wire__Routed routed = WIRE__ROUTED__INIT;
    Channel packed;
    Peer *peer;

    if (TAILQ_EMPTY(&source->daemon->subscribers))
        return;
    routed.client = source->id;
    routed.pid = (uint32_t)source->credentials.pid;
    routed.model = handle->model->id;
    routed.group = step->group;
    routed.n_tokens = step->n_tokens;
    routed.n_experts = step->n_experts;
    routed.experts = (uint32_t *)step->experts;
    for (size_t i = 0; i < step->n_experts; i++)
        routed.n_uses += step->uses ? step->uses[i] : 1;
    routed.period = source->n_reports + 1;
    channel_init(&packed, -1);

    int r = channel_queue(&packed, &TO_CLIENT(ROUTED, routed, &routed)->base);
    TAILQ_FOREACH (peer, &source->daemon->subscribers, subscriber_link)
        if (!peer->left_behind &&
            (peer->user == source->user || (peer->sees_everyone && admission_may_read(peer, handle->model))))
            peer->left_behind = r < 0 || peer_answer_packed(peer, &packed) < 0;
    channel_deinit(&packed);
}

void subscribers_feed(Daemon *daemon) {
    for (Peer *peer = TAILQ_FIRST(&daemon->subscribers), *next; peer; peer = next) {
        next = TAILQ_NEXT(peer, subscriber_link);
        peer_conclude(peer, peer->left_behind ? fail(ENOBUFS, "it does not keep up with the routing") : 0);
    }
}
