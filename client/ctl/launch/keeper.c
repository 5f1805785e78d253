#include "client/ctl/launch/keeper.h"

#include <poll.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/size.h"
#include "client/ctl/launch/autostart.h"
#include "client/ctl/output/say.h"

/* The pause doubles with each daemon that does not last. */
#define SHORTEST_PAUSE (500 * MILLISECOND)
#define LONGEST_PAUSE (64 * SECOND)
#define LASTING (60 * SECOND)

static void watch(Keeper *keeper) {
    Wire__AwaitStop message = WIRE__AWAIT_STOP__INIT;
    Remote *remote = keeper->remote;

    keeper->connected_at = now_ns();
    keeper->target = remote->target_is_auto ? ARENA_AUTO : remote->target_bytes;
    keeper->is_watching =
        remote->is_automatic &&
        channel_queue(&remote->channel, &TO_DAEMON(AWAIT_STOP, await_stop, &message)->base) == 0;
    if (keeper->is_watching)
        channel_flush(&remote->channel);
}

void keeper_begin(Keeper *keeper, Remote *remote) {
    keeper->remote = remote;
    watch(keeper);
}

static void plan_restart(Keeper *keeper) {
    bool has_lasted = keeper->connected_at && now_ns() >= keeper->connected_at + LASTING;

    keeper->pause = has_lasted || !keeper->pause ? SHORTEST_PAUSE : MIN(2 * keeper->pause, LONGEST_PAUSE);
    keeper->restart_at = now_ns() + keeper->pause;
    keeper->connected_at = 0;
    remote_close(keeper->remote);
}

static void hear(Keeper *keeper) {
    Wire__ToClient *answer = NULL;
    int r =
        exchange_receive(&keeper->remote->channel, now_ns() + SECOND, WIRE__TO_CLIENT__BODY_DONE, &answer);

    wire__to_client__free_unpacked(answer, NULL);
    keeper->is_watching = false;
    if (r == 0)
        return;
    if (memory_oom_kills("") > keeper->oom_kills) {
        MemorySummary memory = memory_read("");

        keeper->oom_kills++;
        say("the daemon was killed for lack of memory: %s has %s", memory.name,
            size_format(memory.total).text);
    }
    plan_restart(keeper);
}

static void restart(Keeper *keeper) {
    bool started;

    keeper->restart_at = 0;
    if (autostart_or_connect(keeper->remote, keeper->target, &started) < 0) {
        say("%s", error_text());
        plan_restart(keeper);
        return;
    }
    if (started)
        say("started the daemon again");
    watch(keeper);
}

void keeper_wait(Keeper *keeper, int fd, bool may_restart) {
    for (;;) {
        struct pollfd sources[] = {{fd, POLLIN},
                                   {keeper->is_watching ? keeper->remote->channel.fd : -1, POLLIN}};
        bool is_due = keeper->restart_at && may_restart;
        uint64_t now = now_ns(), left = keeper->restart_at - MIN(keeper->restart_at, now);

        poll(sources, N_ELEMENTS(sources), is_due ? (int)(left / MILLISECOND) + 1 : -1);
        if (sources[1].revents)
            hear(keeper);
        if (sources[0].revents)
            return;
        if (is_due && now_ns() >= keeper->restart_at)
            restart(keeper);
    }
}
