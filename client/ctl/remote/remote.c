#include "client/ctl/remote/remote.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/size.h"
#include "proto/address.h"

#define GREETING_TIMEOUT (3 * SECOND)
#define ANSWER_TIMEOUT (10 * SECOND)

static void note_welcome(Remote *remote, const Wire__Welcome *welcome) {
    struct ucred peer = {0};
    socklen_t size = sizeof(peer);

    getsockopt(remote->channel.fd, SOL_SOCKET, SO_PEERCRED, &peer, &size);
    remote->pid = peer.pid;
    remote->target_bytes = welcome->target_bytes;
    remote->min_bytes = welcome->min_bytes;
    remote->is_turned_away = welcome->turned_away;
    remote->has_clients = welcome->has_clients;
    remote->target_is_auto = welcome->auto_size;
    remote->is_automatic = welcome->automatic;
}

int remote_open_first(Remote *remote) {
    Wire__ToClient *answer = NULL;

    *remote = (Remote){0};

    int r = exchange_begin(&remote->channel, NULL, ROLE_OBSERVER);

    if (r == 0)
        r = exchange_receive(&remote->channel, now_ns() + GREETING_TIMEOUT, WIRE__TO_CLIENT__BODY_WELCOME,
                             &answer);
    if (r == 0) {
        note_welcome(remote, answer->welcome);
        r = exchange_check_version(answer->welcome);
    }
    wire__to_client__free_unpacked(answer, NULL);
    return r;
}

bool remote_has_own_daemon(void) {
    int probe = address_connect(address_of_user_daemon().text);

    if (probe >= 0)
        close(probe);
    return probe >= 0;
}

void remote_choose_own_daemon(void) {
    setenv("EXPERTD_SOCKET", address_of_user_daemon().text, true);
}

int remote_open(Remote *remote) {
    int r = remote_open_first(remote);

    if (r < 0 || !remote->is_turned_away || remote->has_clients || !remote_has_own_daemon())
        return r;
    remote_close(remote);
    remote_choose_own_daemon();
    return remote_open_first(remote);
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

int remote_usage(Remote *remote, uint64_t model, bool with_sizes, Wire__ToClient **ret) {
    Wire__GetUsage question = WIRE__GET_USAGE__INIT;

    question.model = model;
    question.with_sizes = with_sizes;

    int r = remote_ask(remote, TO_DAEMON(GET_USAGE, get_usage, &question), WIRE__TO_CLIENT__BODY_USAGE, ret);
    return r == 0 && !(*ret)->usage->profile ? fail(EPROTO, "the daemon sent no profile") : r;
}

int remote_resize(Remote *remote, uint64_t target) {
    Wire__Resize message = WIRE__RESIZE__INIT;
    Wire__ToClient *answer = NULL;

    message.auto_size = target == ARENA_AUTO;
    message.arena_bytes = message.auto_size ? 0 : target;

    int r = remote_ask(remote, TO_DAEMON(RESIZE, resize, &message), WIRE__TO_CLIENT__BODY_DONE, &answer);
    if (r == 0) {
        remote->target_bytes = answer->done->bytes;
        remote->target_is_auto = message.auto_size;
    }
    wire__to_client__free_unpacked(answer, NULL);
    return r;
}
