#include <errno.h>
#include <string.h>

#include "base/error.h"
#include "client/ctl/output/json.h"
#include "client/ctl/output/overview.h"
#include "client/ctl/output/prometheus.h"
#include "client/ctl/remote/remote.h"
#include "client/ctl/verbs/verbs.h"

enum { JSON, HELP, PROMETHEUS, N_OPTIONS };

static int print_everything(FILE *to, const Wire__Stats *stats) {
    int r = 0;

    overview_totals(to, stats);
    if (stats->n_models) {
        fputc('\n', to);
        r = overview_models(to, stats);
    }
    if (r == 0 && stats->n_clients) {
        fputc('\n', to);
        r = overview_clients(to, stats);
    }
    return r;
}

typedef struct {
    const char *usage;
    const char *json_key; /* NULL for the whole */
    int (*print)(FILE *to, const Wire__Stats *stats);
} StatsView;

static int print_json(const Wire__Stats *stats, const char *key) {
    json_object *all = json_from_message(&stats->base);
    int r = json_print(json_object_get(key ? json_object_object_get(all, key) : all));

    json_object_put(all);
    return r;
}

static int show(int argc, char **argv, const StatsView *report) {
    Option options[N_OPTIONS] = {{"json"}, {"help"}, {"prometheus"}};
    int r = options_parse_all(argc, argv, options, report->json_key ? PROMETHEUS : N_OPTIONS, 0);
    Wire__ToClient *answer = NULL;
    Remote remote;

    if (options[JSON].value && options[PROMETHEUS].value)
        r = fail(EINVAL, "choose one of --json and --prometheus");

    int status = check_usage(r, &options[HELP], report->usage);
    if (status != KEEP_GOING)
        return status;
    r = remote_open(&remote);
    if (r == 0)
        r = remote_stats(&remote, &answer);
    if (r == 0 && options[PROMETHEUS].value)
        prometheus_print(answer->stats);
    else if (r == 0)
        r = options[JSON].value ? print_json(answer->stats, report->json_key)
                                : report->print(stdout, answer->stats);
    wire__to_client__free_unpacked(answer, NULL);
    remote_close(&remote);
    return conclude(r);
}

int verb_stats(int argc, char **argv) {
    return show(
        argc, argv,
        &(StatsView){"Usage: expertctl stats [--json | --prometheus]\n\n"
                     "Show the arena, its models and its clients. Totals are since the daemon started.\n",
                     NULL, print_everything});
}

int verb_models(int argc, char **argv) {
    return show(argc, argv,
                &(StatsView){"Usage: expertctl models [--json]\n\n"
                             "List the models that are in use or have experts in the arena.\n",
                             "models", overview_models});
}

int verb_clients(int argc, char **argv) {
    return show(argc, argv,
                &(StatsView){"Usage: expertctl clients [--json]\n\nList the connected clients.\n", "clients",
                             overview_clients});
}
