/* `trace` records routing, and `simulate` replays it. The file is replaced only when the recording ends. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <string.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/replacement.h"
#include "base/size.h"
#include "base/text.h"
#include "client/ctl/launch/paged_command.h"
#include "client/ctl/output/console.h"
#include "client/ctl/output/json.h"
#include "client/ctl/trace/policies.h"
#include "client/ctl/trace/recorder.h"
#include "client/ctl/trace/trace_file.h"
#include "client/ctl/verbs/verbs.h"

static const char usage[] =
    "Usage: expertctl trace [OPTIONS...] [-- COMMAND...]\n"
    "\n"
    "Record which experts a program chooses for each decoded token or batch, for `simulate`.\n"
    "With a command, run it as `run` does. Without, record until Ctrl-C.\n"
    "\n"
    "  --output FILE  where to write (default: standard output, unless there is a command)\n"
    "  --pid PID      that client, or one below it (default: the first that routes)\n"
    "  --model NAME   that model, by its name or id (default: the first that routes)\n"
    "  --tokens N     stop recording after this many\n"
    "  --arena SIZE   as for `run`\n"
    "  --json         print the number of tokens recorded; needs --output\n";

typedef struct {
    PagedCommand run; /* its command is NULL if there is none */
    Recorder recorder;
    Replacement output; /* its path is NULL for standard output */
    bool is_subscribed;
} Tracing;

/* Records one message. Returns 1 if it was the answer that drain() asks for. */
static int take_message(Tracing *tracing, uint64_t deadline) {
    ProtobufCMessage *received = NULL;
    int r = channel_await(&tracing->run.remote.channel, deadline, &wire__to_client__descriptor, &received);
    const Wire__ToClient *message = (Wire__ToClient *)received;

    if (r < 0)
        return r;
    if (message->body_case == WIRE__TO_CLIENT__BODY_ROUTED)
        r = recorder_take(&tracing->recorder, message->routed);
    else if (message->body_case == WIRE__TO_CLIENT__BODY_REFUSAL)
        r = exchange_failure(message->refusal->code, message->refusal->cause);
    else
        r = 1;
    protobuf_c_message_free_unpacked(received, NULL);
    return r;
}

static int take_what_has_come(Tracing *tracing) {
    int r = 0;

    while (r >= 0 && !tracing->recorder.full)
        r = take_message(tracing, 0);
    return r == -ETIMEDOUT ? 0 : MIN(r, 0);
}

/* The daemon may not have read all that a client said before it exited, so it is asked until it is silent.
 * One silent round proves little, since an answer can overtake what is read in the same turn. */
static int drain(Tracing *tracing) {
    Wire__GetStats question = WIRE__GET_STATS__INIT;
    int r = 0;

    for (int quiet = 0; r >= 0 && quiet < 3 && !tracing->recorder.full; quiet++) {
        r = channel_queue(&tracing->run.remote.channel, &TO_DAEMON(GET_STATS, get_stats, &question)->base);
        while (r == 0 && (r = take_message(tracing, now_ns() + REMOTE_TIMEOUT)) == 0)
            quiet = 0;
    }
    return MIN(r, 0);
}

static int watch_endings(void) {
    struct sigaction hangup;
    sigset_t endings;

    sigemptyset(&endings);
    sigaddset(&endings, SIGINT);
    sigaddset(&endings, SIGTERM);
    /* A signal that is blocked arrives even if nohup has it ignored. */
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN)
        sigaddset(&endings, SIGHUP);
    sigprocmask(SIG_BLOCK, &endings, NULL);
    return signalfd(-1, &endings, SFD_CLOEXEC);
}

/* A command runs to its end even if the recording stops. */
static int record(Tracing *tracing, int signals) {
    PagedCommand *run = &tracing->run;
    int r = 0;

    for (bool ended = false; !ended;) {
        if (tracing->is_subscribed && ((r = take_what_has_come(tracing)) < 0 || tracing->recorder.full)) {
            remote_close(&run->remote);
            tracing->is_subscribed = false;
            if (!run->command)
                break;
        }

        struct pollfd sources[] = {{signals, POLLIN},
                                   {tracing->is_subscribed ? run->remote.channel.fd : -1, POLLIN}};
        ended = poll(sources, N_ELEMENTS(sources), -1) > 0 && sources[0].revents &&
                (!run->command || paged_command_poll(run));
    }
    return !tracing->is_subscribed ? r : run->command ? drain(tracing) : take_what_has_come(tracing);
}

static int subscribe(Tracing *tracing) {
    Wire__Subscribe question = WIRE__SUBSCRIBE__INIT;
    int r = remote_tell(&tracing->run.remote, TO_DAEMON(SUBSCRIBE, subscribe, &question));

    tracing->is_subscribed = r == 0;
    return r;
}

static void subscribe_again(void *tracing) {
    if (subscribe(tracing) < 0)
        say("%s", error_text());
}

static int open_output(Tracing *tracing, const char *path) {
    int r = file_check_replaceable(path, "trace", trace_has_header);

    if (r == 0)
        r = replacement_open(&tracing->output, path);
    if (r == 0 && !(tracing->recorder.to = fdopen(fcntl(tracing->output.fd, F_DUPFD_CLOEXEC, 0), "w")))
        r = fail_errno("cannot write %s", path);
    return r;
}

/* `recorded` is how the recording ended. One that was cut short is kept only if it replaces nothing. */
static int finish_output(Tracing *tracing, int recorded) {
    Recorder *recorder = &tracing->recorder;
    const char *path = tracing->output.path;

    recorder_finish(recorder);
    if (recorder->write_error)
        return fail(recorder->write_error, "cannot write %s: %s", path ? path : "the trace",
                    strerror(recorder->write_error));
    if (recorded < 0 && (!recorder->n_tokens || tracing->output.has_old_contents))
        return recorded;
    if (!recorder->n_tokens)
        return fail(ENODATA, "no token%s%s was decoded, so there is no trace",
                    recorder->filter.wanted ? " of " : "",
                    recorder->filter.wanted ? recorder->filter.wanted : "");

    /* The command may have made a file of that name meanwhile. */
    int r =
        path && tracing->output.temporary[0] ? file_check_replaceable(path, "trace", trace_has_header) : 0;
    /* A trace tells a model's name and how it routes. */
    if (path && recorder->filter.answer->usage->is_private)
        replacement_make_private(&tracing->output);
    if (r == 0 && path)
        r = replacement_commit(&tracing->output);
    return r < 0 ? r : recorded;
}

static int sum_up(const Recorder *recorder, bool json) {
    if (!json) {
        say("recorded %" PRIu64 " tokens", recorder->n_tokens);
        return 0;
    }

    json_object *object = json_object_new_object();
    json_add_count(object, "tokens", recorder->n_tokens);
    return json_print(object);
}

static int trace(Tracing *tracing, const char *path, bool json) {
    Recorder *recorder = &tracing->recorder;
    PagedCommand *run = &tracing->run;
    int signals = -1;

    channel_init(&run->remote.channel, -1);
    tracing->output.fd = -1;
    recorder->to = path ? NULL : stdout;

    int r = path ? open_output(tracing, path) : 0;
    if (r == 0)
        r = run->command ? paged_command_prepare(run) : remote_open(&run->remote);
    if (r == 0)
        r = subscribe(tracing);
    if (r == 0 && run->command) {
        run->on_own_daemon = subscribe_again;
        run->userdata = tracing;
        r = paged_command_start(run);
        recorder->filter.ancestor = run->child.pid;
        signals = run->child.events;
    } else if (r == 0) {
        signals = watch_endings();
        say("recording; Ctrl-C stops");
    }

    bool running = r == 0 && run->command;
    if (r == 0)
        r = finish_output(tracing, record(tracing, signals));

    int status = conclude(r < 0 ? r : sum_up(recorder, json));
    if (path && recorder->to)
        fclose(recorder->to);
    replacement_close(&tracing->output);
    recorder_deinit(recorder);
    remote_close(&run->remote);

    int of_command = running ? paged_command_finish(run) : EXIT_SUCCESS;
    return of_command ? of_command : status;
}

int verb_trace(int argc, char **argv) {
    enum { OUTPUT, PID, MODEL, TOKENS, ARENA, JSON, HELP };
    Option options[] = {{"output", true}, {"pid", true}, {"model", true}, {"tokens", true},
                        {"arena", true},  {"json"},      {"help"}};
    int first = options_parse_leading(argc, argv, options, N_ELEMENTS(options));
    Tracing tracing = {.run = {.command = first >= 0 && first < argc ? argv + first : NULL, .strict = true}};
    uint64_t pid = 0;

    if (first >= 0 && (option_count(&options[PID], 1, INT32_MAX, &pid) < 0 ||
                       option_count(&options[TOKENS], 1, INT64_MAX, &tracing.recorder.most_tokens) < 0 ||
                       option_arena_limit(&options[ARENA], &tracing.run.arena_limit) < 0))
        first = -EINVAL;
    else if (first >= 0 && !options[OUTPUT].value && (tracing.run.command || options[JSON].value))
        first = fail(EINVAL, "with a command or --json, give --output FILE");
    else if (first >= 0 && (tracing.run.command ? options[PID].value : options[ARENA].value))
        first = fail(EINVAL, "--arena goes with a command, and --pid without one");
    tracing.recorder.filter.ancestor = (pid_t)pid;
    tracing.recorder.filter.wanted = options[MODEL].value;
    tracing.recorder.began_midway = !tracing.run.command;

    int status = check_usage(first, &options[HELP], usage);
    return status != KEEP_GOING ? status : trace(&tracing, options[OUTPUT].value, options[JSON].value);
}

static const char simulate_usage[] =
    "Usage: expertctl simulate TRACE [--slots N] [--json]\n"
    "\n"
    "Replay a trace through the daemon's policy, LRU and the optimum. Needs no daemon.\n"
    "\n"
    "  --slots N  experts that the cache holds, or a percentage of all\n"
    "             (default: 1%, 2%, 5%, 10%, 25% and 50%, which --json prints as an array)\n";

static const char *const usual_sizes[] = {"1%", "2%", "5%", "10%", "25%", "50%"};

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
    SimulationResult outcomes[N_ELEMENTS(usual_sizes)];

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
    Option options[] = {{"slots", true}, {"json"}, {"help"}};
    int first = options_parse_all(argc, argv, options, N_ELEMENTS(options), 1);
    const char *slots = options[SLOTS].value;
    uint64_t n;
    Trace trace;

    if (first >= 0 && slots &&
        (text_ends_with(slots, "%") ? size_parse(slots, 0, &n)
                                    : option_count(&options[SLOTS], 1, UINT32_MAX, &n)) < 0)
        first = -EINVAL;

    int status = check_usage(first, &options[HELP], simulate_usage);
    if (status != KEEP_GOING)
        return status;

    int r = trace_read(&trace, argv[first]);
    if (r == 0)
        r = simulate(&trace, slots ? &slots : usual_sizes, slots ? 1 : N_ELEMENTS(usual_sizes),
                     options[JSON].value);
    trace_deinit(&trace);
    return conclude(r);
}
