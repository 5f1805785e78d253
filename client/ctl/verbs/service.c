/* The verbs resize and reload, which change the daemon as a whole. */
#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "base/error.h"
#include "base/size.h"
#include "client/ctl/output/json.h"
#include "client/ctl/remote/remote.h"
#include "client/ctl/verbs/verbs.h"

#define POLL_MICROSECONDS 20000

enum { JSON, HELP, N_OPTIONS };

/* Waits until the arena has reached its new size, and prints that. */
static int await_arena(Remote *remote, bool json) {
    Wire__ToClient *answer = NULL;
    int r;

    while ((r = remote_stats(remote, &answer)) == 0 && answer->stats->resizing) {
        wire__to_client__free_unpacked(answer, NULL);
        usleep(POLL_MICROSECONDS);
    }
    if (r < 0)
        return r;
    if (json) {
        json_object *object = json_object_new_object();

        json_add_count(object, "arena_bytes", answer->stats->arena_bytes);
        json_add_count(object, "ceiling_bytes", answer->stats->ceiling_bytes);
        r = json_print(object);
    } else {
        printf("The arena is %s, of at most %s.\n", size_format(answer->stats->arena_bytes).text,
               size_format(answer->stats->ceiling_bytes).text);
    }
    wire__to_client__free_unpacked(answer, NULL);
    return r;
}

static int request_and_wait(const Wire__ToDaemon *message, bool json) {
    Wire__ToClient *answer = NULL;
    Remote remote;
    int r = remote_open(&remote);

    if (r == 0)
        r = remote_ask(&remote, message, WIRE__TO_CLIENT__BODY_DONE, &answer);
    if (r == 0)
        r = await_arena(&remote, json);
    wire__to_client__free_unpacked(answer, NULL);
    remote_close(&remote);
    return conclude(r);
}

int verb_resize(int argc, char **argv) {
    Option options[N_OPTIONS] = {{"json"}, {"help"}};
    Wire__Resize message = WIRE__RESIZE__INIT;
    int first = options_parse_all(argc, argv, options, N_OPTIONS, 1);

    if (first >= 0 && !options[HELP].value && size_parse_arena(argv[first], &message.arena_bytes) < 0)
        first = -EINVAL;

    int status = check_usage(first, &options[HELP],
                             "Usage: expertctl resize SIZE [--json]\n\n"
                             "Change the arena's size while clients run, until the next reload or restart.\n"
                             "SIZE is like 512M, 4G, 1.5GiB or 40%, up to the daemon's ArenaMax.\n");
    return status != KEEP_GOING ? status
                                : request_and_wait(TO_DAEMON(RESIZE, resize, &message), options[JSON].value);
}

int verb_reload(int argc, char **argv) {
    Option options[N_OPTIONS] = {{"json"}, {"help"}};
    Wire__Reload message = WIRE__RELOAD__INIT;
    int status =
        check_usage(options_parse_all(argc, argv, options, N_OPTIONS, 0), &options[HELP],
                    "Usage: expertctl reload [--json]\n\n"
                    "Have the daemon read its configuration again. If it is wrong, the old one stays.\n");

    return status != KEEP_GOING ? status
                                : request_and_wait(TO_DAEMON(RELOAD, reload, &message), options[JSON].value);
}
