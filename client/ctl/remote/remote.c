#include "client/ctl/remote/remote.h"

#include "base/clock.h"

#define GREETING_TIMEOUT (3 * SECOND)
#define ANSWER_TIMEOUT (10 * SECOND)

int remote_open(Remote *remote) {
    Wire__ToClient *answer = NULL;
    int r = exchange_begin(&remote->channel, NULL, true);

    if (r == 0)
        r = exchange_receive(&remote->channel, now_ns() + GREETING_TIMEOUT, WIRE__TO_CLIENT__BODY_WELCOME,
                             &answer);
    remote->arena_bytes = !answer ? 0 : answer->welcome->budget_bytes;
    wire__to_client__free_unpacked(answer, NULL);
    return r;
}

void remote_close(Remote *remote) {
    channel_deinit(&remote->channel);
}

int remote_ask(Remote *remote, const Wire__ToDaemon *question, Wire__ToClient__BodyCase kind,
               Wire__ToClient **ret) {
    int r = channel_queue(&remote->channel, &question->base);

    return r < 0 ? r : exchange_receive(&remote->channel, now_ns() + ANSWER_TIMEOUT, kind, ret);
}

int remote_stats(Remote *remote, Wire__ToClient **ret) {
    Wire__GetStats question = WIRE__GET_STATS__INIT;

    return remote_ask(remote, TO_DAEMON(GET_STATS, get_stats, &question), WIRE__TO_CLIENT__BODY_STATS, ret);
}
