/* `stats`, `models` and `clients` each print one answer of the daemon, or a part of it. */
#include <errno.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"
#include "client/ctl/output/json.h"
#include "client/ctl/output/statistics.h"
#include "client/ctl/remote/remote.h"
#include "client/ctl/verbs/verbs.h"
#include "proto/address.h"

enum { JSON, VERBOSE, HELP, PROMETHEUS, N_OPTIONS };

typedef struct {
    const char *usage;
    const char *json_key; /* the member that --json prints; NULL for all */
    StatsPrinter print;
} StatsView;

static int print_json(const Wire__Stats *stats, const char *key) {
    json_object *all = stats_json(stats);
    int r = json_print(json_object_get(key ? json_object_object_get(all, key) : all));

    json_object_put(all);
    return r;
}

static int show(int argc, char **argv, const StatsView *view) {
    Option options[N_OPTIONS] = {{"json"}, {"verbose"}, {"help"}, {"prometheus"}};
    int r = options_parse_all(argc, argv, options, view->json_key ? PROMETHEUS : N_OPTIONS, 0);
    Wire__ToClient *answer = NULL;
    Remote remote;

    if (options[JSON].value && options[PROMETHEUS].value)
        r = fail(EINVAL, "choose one of --json and --prometheus");

    int status = check_usage(r, &options[HELP], view->usage);
    if (status != KEEP_GOING)
        return status;
    r = remote_open_with_stats(&remote, &answer);
    if (r == 0 && options[PROMETHEUS].value)
        stats_print_prometheus(answer->stats);
    else if (r == 0)
        r = options[JSON].value ? print_json(answer->stats, view->json_key)
                                : view->print(stdout, answer->stats, options[VERBOSE].value);
    if (r == 0 && remote.is_turned_away && remote_has_own_daemon())
        say("you also have a daemon of your own; to see it, set EXPERTD_SOCKET=%s",
            text_quote(address_of_user_daemon().text).text);
    wire__to_client__free_unpacked(answer, NULL);
    remote_close(&remote);
    return conclude(r);
}

int verb_stats(int argc, char **argv) {
    return show(
        argc, argv,
        &(StatsView){"Usage: expertctl stats [--verbose | --json | --prometheus]\n\n"
                     "Show the arena, its devices, models and clients. Totals are since the daemon started.\n"
                     "For each client it also gives the recent speed, what limits it, and what would help.\n"
                     "--verbose adds the figures for developers.\n",
                     NULL, stats_print_all});
}

int verb_models(int argc, char **argv) {
    return show(argc, argv,
                &(StatsView){"Usage: expertctl models [--verbose | --json]\n\n"
                             "List the models that are in use or have experts in the arena, and then\n"
                             "the pins of models that are not loaded (in `stats --json`: absent_pins).\n",
                             "models", stats_print_models});
}

int verb_clients(int argc, char **argv) {
    return show(argc, argv,
                &(StatsView){"Usage: expertctl clients [--verbose | --json]\n\nList the connected clients.\n",
                             "clients", stats_print_clients});
}
