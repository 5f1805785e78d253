/* `bench` measures the machine, builds one command for llama-server, and times that with and without
 * expertd. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "client/ctl/bench/benchmark.h"
#include "client/ctl/launch/program.h"
#include "client/ctl/model/checkpoint.h"
#include "client/ctl/verbs/verbs.h"
#include "client/flags/tuned_command.h"
#include "client/sizing/context.h"
#include "proto/bounds.h"

#define MOST_TOKENS 1000000

static const char usage[] =
    "Usage: expertctl bench MODEL [OPTIONS...] [-- FLAGS OF LLAMA-SERVER...]\n"
    "\n"
    "Measure this machine, and time two requests to llama-server with the model paged.\n"
    "The output has what a bug report about speed needs.\n"
    "\n"
    "  --stock            compare speed and logits with llama-server alone; both get --no-repack\n"
    "  --server PROGRAM   the llama-server to run (default: the one in $PATH)\n"
    "  --arena SIZE       as for `run`\n"
    "  --no-tune          as for `run`; otherwise both sides get the flags that it adds\n"
    "  --prompt-tokens N  in each request (default: 512)\n"
    "  --tokens N         to generate for each (default: 64)\n"
    "  --json             for programs\n";

static int examine(BenchResults *results, const char *path) {
    ModelSummary *model = &results->model;
    int r = model_summary_read(model, NULL, path);

    if (r == 0 && !model->gguf.n_shards)
        r = fail(ENOTSUP, "%s is no GGUF model; expertd-mlp times the layers of FP8 checkpoints", path);
    else if (r == 0 && !model->is_complete)
        r = fail(ENODATA, "%s is truncated or still being downloaded", path);
    if (r == 0)
        r = machine_measure(&results->machine, model_summary_largest_file(model));
    if (r == 0 && machine_disturbance(&results->machine))
        say(DISTURBANCE_NOTICE, machine_disturbance(&results->machine));
    model_summary_close(model);
    return r;
}

/* Nobody listens for the server's call for a daemon of its own, so the shared one is asked beforehand. */
static void choose_daemon(const char *path) {
    Checkpoint model;

    if (checkpoint_open(&model, path) == 0 && checkpoint_try_in_daemon(&model) == -EPERM) {
        say(OWN_DAEMON_NOTICE, error_text());
        remote_choose_own_daemon();
    }
    checkpoint_close(&model);
}

/* Stock goes first, while the arena has not yet taken the memory that it needs for the page cache. */
static int run_both(BenchResults *results, const char *path, uint64_t arena_limit) {
    PagedCommand paged = {results->work.command, arena_limit, .strict = true, .settings.is_untuned = true};
    Wire__ToClient *answer = NULL;
    int r = results->work.is_compared ? timed_run(&results->work, NULL, &results->stock) : 0;

    if (r < 0)
        return r;
    choose_daemon(path);
    r = paged_command_prepare(&paged);
    if (r == 0)
        r = timed_run(&results->work, &paged, &results->paged);
    if (r == 0 && paged.run_stats->counters[RUN_PRIVATE_READS])
        say("the daemon failed during the run, so these figures are too low; `expertctl doctor` may say why");
    else if (r == 0 && remote_stats(&paged.remote, &answer) == 0)
        results->arena_bytes = answer->stats->arena_bytes;
    wire__to_client__free_unpacked(answer, NULL);
    remote_close(&paged.remote);
    return r;
}

typedef struct {
    const char *server, *model;
    char **flags; /* They come last, and so override bench's own. */
    size_t n_flags;
    uint64_t arena_limit;
    bool json, is_untuned;
} BenchRequest;

/* Both sides get the flags that `run` would add, so that they differ in nothing but expertd. */
static AddedFlags choose_flags(char **words, uint64_t arena_limit) {
    RunSettings settings = {0};
    BuildReport build;
    Remote remote;
    bool is_running = remote_open_first(&remote) == 0;

    run_settings_take_arena(&settings, &remote);
    if (arena_limit && (!is_running || remote.is_automatic))
        settings.arena_bytes = arena_limit;
    remote_close(&remote);
    program_probe(*words, true, &build);

    TunedCommand tuned = tuned_command(&(Command){words}, *words, &build, &settings);
    return tuning_flags(&tuned.tuning);
}

static int bench(BenchResults *results, const BenchRequest *asked) {
    char path[PATH_MAX], context[24];
    Workload *work = &results->work;
    const char *own[] = {asked->server, "-m", path, "-c", context, "-np", "1", "--no-repack"};
    size_t n_own = N_ELEMENTS(own) - !results->work.is_compared;
    int r = http_is_url(asked->model) ? fail(EINVAL, "bench needs the model's file; `plan` takes a URL")
                                      : checkpoint_find(asked->model, path);

    if (r < 0 || (r = examine(results, path)) < 0)
        return r;
    snprintf(context, sizeof(context), "%" PRIu64,
             align_up(work->prompt_tokens + work->generated_tokens + 1, CONTEXT_STEP));
    work->command = calloc(n_own + asked->n_flags + MOST_ADDED_WORDS + 1, sizeof(char *));
    if (!work->command)
        return fail_no_memory();
    memcpy(work->command, own, n_own * sizeof(char *));
    memcpy(work->command + n_own, asked->flags, asked->n_flags * sizeof(char *));

    AddedFlags added = asked->is_untuned ? (AddedFlags){""} : choose_flags(work->command, asked->arena_limit);
    added_flags_split(&added, work->command + n_own + asked->n_flags);
    r = run_both(results, path, asked->arena_limit);
    if (r == 0)
        r = results_print(results, asked->json);
    free(work->command);
    return r;
}

int verb_bench(int argc, char **argv) {
    enum { STOCK, SERVER, ARENA, NO_TUNE, PROMPT_TOKENS, TOKENS, JSON, HELP };
    Option options[] = {
        {"stock"},        {"server", true}, {"arena", true}, {"no-tune"}, {"prompt-tokens", true},
        {"tokens", true}, {"json"},         {"help"}};
    BenchResults results = {.work = {.prompt_tokens = 512, .generated_tokens = 64}};
    uint64_t arena_limit = 0;
    int end = 1;

    while (end < argc && strcmp(argv[end], "--") != 0)
        end++;

    int first = options_parse_all(end, argv, options, N_ELEMENTS(options), 1), flags = MIN(end + 1, argc);
    if (first >= 0 &&
        (option_arena_limit(&options[ARENA], &arena_limit) < 0 ||
         option_count(&options[PROMPT_TOKENS], 2, MOST_TOKENS, &results.work.prompt_tokens) < 0 ||
         option_count(&options[TOKENS], 2, MOST_TOKENS, &results.work.generated_tokens) < 0))
        first = -EINVAL;

    int status = check_usage(first, &options[HELP], usage);
    if (status != KEEP_GOING)
        return status;
    results.work.is_compared = options[STOCK].value;

    /* A wrapper would page stock's run too. */
    ProgramPath server = program_unwrapped(options[SERVER].value ? options[SERVER].value : "llama-server");
    return conclude(
        bench(&results, &(BenchRequest){server.text, argv[first], argv + flags, (size_t)(argc - flags),
                                        arena_limit, options[JSON].value, options[NO_TUNE].value}));
}
