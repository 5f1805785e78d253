#include <errno.h>
#include <inttypes.h>

#include "base/error.h"
#include "base/size.h"
#include "base/text.h"
#include "client/ctl/output/json.h"
#include "client/ctl/output/table.h"
#include "client/ctl/trace/policies.h"
#include "client/ctl/verbs/verbs.h"

static const char usage[] =
    "Usage: expertctl simulate TRACE [--slots N] [--json]\n"
    "\n"
    "Replay a trace through the daemon's policy, LRU and the optimum. Needs no daemon.\n"
    "\n"
    "  --slots N  experts that the cache holds, or a percentage of all\n"
    "             (default: 1%, 2%, 5%, 10%, 25% and 50%, which --json prints as an array)\n";

typedef struct {
    uint64_t slots;
    int64_t live, lru, optimal;
} SimulationResult;

static void add_row(Table *table, const Trace *trace, const SimulationResult *o) {
    double uses = (double)trace->n_uses;

    table_add(table, "%" PRIu64, o->slots);
    table_add(table, "%s", figure_share((double)o->slots, (double)trace->n_groups * trace->n_experts).text);
    table_add(table, "%s", figure_share(uses - (double)o->live, uses).text);
    table_add(table, "%" PRId64, o->live);
    table_add(table, "%" PRId64, o->lru);
    table_add(table, "%" PRId64, o->optimal);
    table_add(table, "%.3f", (double)o->live / (double)o->lru);
}

static json_object *describe(const Trace *trace, const SimulationResult *o) {
    json_object *object = json_object_new_object();

    json_add_count(object, "slots", o->slots);
    json_add_count(object, "hits", trace->n_uses - (uint64_t)o->live);
    json_add_count(object, "misses", (uint64_t)o->live);
    json_add_count(object, "lru_misses", (uint64_t)o->lru);
    json_add_count(object, "optimal_misses", (uint64_t)o->optimal);
    return object;
}

static int simulate(const Trace *trace, const char *const *sizes, size_t n_sizes, bool json) {
    SimulationResult outcomes[8];

    for (SimulationResult *o = outcomes; o < outcomes + n_sizes; o++) {
        size_parse(sizes[o - outcomes], (uint64_t)trace->n_groups * trace->n_experts, &o->slots);
        o->slots = MAX(o->slots, 1);
        o->live = policy_live_misses(trace, o->slots);
        o->lru = policy_lru_misses(trace, o->slots);
        o->optimal = policy_optimal_misses(trace, o->slots);
        if (o->live < 0 || o->lru < 0 || o->optimal < 0)
            return -ENOMEM;
    }
    if (json && n_sizes == 1)
        return json_print(describe(trace, outcomes));
    if (json) {
        json_object *array = json_object_new_array();

        for (size_t i = 0; i < n_sizes; i++)
            json_object_array_add(array, describe(trace, &outcomes[i]));
        return json_print(array);
    }

    Table table;
    table_init(&table, ">SLOTS\t>OF ALL\t>HITS\t>MISSES\t>LRU\t>OPTIMAL\t>TO LRU");
    for (size_t i = 0; i < n_sizes; i++)
        add_row(&table, trace, &outcomes[i]);
    return table_print(&table, stdout);
}

int verb_simulate(int argc, char **argv) {
    enum { SLOTS, JSON, HELP };
    static const char *const usual[] = {"1%", "2%", "5%", "10%", "25%", "50%"};
    Option options[] = {{"slots", true}, {"json"}, {"help"}};
    int first = options_parse_all(argc, argv, options, N_ELEMENTS(options), 1);
    const char *slots = options[SLOTS].value;
    uint64_t n;
    Trace trace;

    if (first >= 0 && slots &&
        (text_ends_with(slots, "%") ? size_parse(slots, 0, &n)
                                    : option_count(&options[SLOTS], 1, UINT32_MAX, &n)) < 0)
        first = -EINVAL;

    int status = check_usage(first, &options[HELP], usage);
    if (status != KEEP_GOING)
        return status;

    int r = trace_read(&trace, argv[first]);
    if (r == 0)
        r = simulate(&trace, slots ? &slots : usual, slots ? 1 : N_ELEMENTS(usual), options[JSON].value);
    trace_deinit(&trace);
    return conclude(r);
}
