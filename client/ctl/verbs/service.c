/* The verbs resize, reload and stop, which change the daemon as a whole. */
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"
#include "base/size.h"
#include "client/ctl/output/json.h"
#include "client/ctl/output/statistics.h"
#include "client/ctl/remote/remote.h"
#include "client/ctl/verbs/verbs.h"
#include "proto/address.h"

/* An exiting daemon saves its files and frees its whole arena. */
#define EXIT_TIMEOUT_MS 60000

enum { JSON, HELP, N_OPTIONS };

/* Waits until the arena has reached its new size, and prints that. */
static int await_arena(Remote *remote, bool json) {
    Wire__ToClient *answer = NULL;
    uint64_t pause = 0;
    int r;

    while ((r = remote_stats(remote, &answer)) == 0 && answer->stats->resizing) {
        wire__to_client__free_unpacked(answer, NULL);
        remote_pause(&pause);
    }
    if (r < 0)
        return r;
    if (json) {
        json_object *object = json_object_new_object();

        json_add_count(object, "arena_bytes", answer->stats->arena_bytes);
        json_add_count(object, "target_bytes", answer->stats->target_bytes);
        json_add_count(object, "ceiling_bytes", answer->stats->ceiling_bytes);
        r = json_print(object);
    } else if (answer->stats->arena_bytes < answer->stats->target_bytes) {
        printf("The arena's size is %s.\n", stats_size(answer->stats).text);
    } else {
        printf("The arena's size is %s; its limit can be at most %s.\n",
               size_format(answer->stats->arena_bytes).text, size_format(answer->stats->ceiling_bytes).text);
    }
    wire__to_client__free_unpacked(answer, NULL);
    return r;
}

/* With an `arena_limit` of 0, it reloads. */
static int change_and_wait(uint64_t arena_limit, bool json) {
    Wire__Reload reload = WIRE__RELOAD__INIT;
    Remote remote;
    int r = remote_open(&remote);

    if (r == 0)
        r = arena_limit ? remote_resize(&remote, arena_limit)
                        : remote_tell(&remote, TO_DAEMON(RELOAD, reload, &reload));
    if (r == 0)
        r = await_arena(&remote, json);
    remote_close(&remote);
    return conclude(r);
}

int verb_resize(int argc, char **argv) {
    Option options[N_OPTIONS] = {{"json"}, {"help"}};
    uint64_t arena_limit = 0;
    int first = options_parse_all(argc, argv, options, N_OPTIONS, 1);

    if (first >= 0 && !options[HELP].value && size_parse_limit(argv[first], &arena_limit) < 0)
        first = -EINVAL;

    int status = check_usage(first, &options[HELP],
                             "Usage: expertctl resize SIZE [--json]\n\n"
                             "Set the arena's limit, until the next reload or restart.\n"
                             "SIZE is like 512M, 4G, 1.5GiB, 40% or auto, up to the daemon's ArenaMax.\n");
    return status != KEEP_GOING ? status : change_and_wait(arena_limit, options[JSON].value);
}

int verb_reload(int argc, char **argv) {
    Option options[N_OPTIONS] = {{"json"}, {"help"}};
    int status =
        check_usage(options_parse_all(argc, argv, options, N_OPTIONS, 0), &options[HELP],
                    "Usage: expertctl reload [--json]\n\n"
                    "Have the daemon read its configuration again. If it is wrong, the old one stays.\n");

    return status != KEEP_GOING ? status : change_and_wait(0, options[JSON].value);
}

/* Returns once the process has saved its state and gone, so that its memory is free. */
static int stop(Remote *remote) {
    Wire__Stop message = WIRE__STOP__INIT;

    if (!remote->is_automatic)
        return fail(EPERM, "expertctl did not start this daemon; use `systemctl [--user] stop expertd`, or "
                           "end it as it was started");

    struct pollfd process = {(int)syscall(SYS_pidfd_open, remote->pid, 0), POLLIN};
    int r = remote_tell(remote, TO_DAEMON(STOP, stop, &message));
    if (process.fd < 0)
        return r;
    if (r == 0 && poll(&process, 1, EXIT_TIMEOUT_MS) == 0)
        r = fail(ETIMEDOUT, "the daemon, process %d, has not ended yet", (int)remote->pid);
    close(process.fd);
    return r;
}

int verb_stop(int argc, char **argv) {
    Option options[N_OPTIONS] = {{"json"}, {"help"}};
    int status =
        check_usage(options_parse_all(argc, argv, options, N_OPTIONS, 0), &options[HELP],
                    "Usage: expertctl stop [--json]\n\n"
                    "End a daemon that expertctl started. Its pins and profiles are saved. Commands that\n"
                    "still run go on without it, more slowly.\n");
    Remote remote;

    if (status != KEEP_GOING)
        return status;

    int r = remote_open_first(&remote);
    if (r == 0 && remote.is_turned_away && remote_has_own_daemon()) {
        remote_close(&remote);
        remote_choose_own_daemon();
        r = remote_open_first(&remote);
    }

    bool was_running = !address_is_vacant(r);
    /* This is how an automatic daemon that has outlived an upgrade is restarted. */
    r = r == 0 || (r == -EPROTONOSUPPORT && remote.is_automatic) ? stop(&remote) : was_running ? r : 0;
    remote_close(&remote);
    if (r == 0 && options[JSON].value) {
        json_object *object = json_object_new_object();

        json_add_bool(object, "stopped", was_running);
        r = json_print(object);
    } else if (r == 0) {
        puts(was_running ? "Stopped the daemon." : "No daemon is running.");
    }
    return conclude(r);
}
