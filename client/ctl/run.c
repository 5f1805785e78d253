#include "client/ctl/run.h"

#include <errno.h>
#include <stdio.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/size.h"
#include "client/ctl/command.h"
#include "client/ctl/installation.h"
#include "client/ctl/launch.h"
#include "client/ctl/linkage.h"
#include "client/ctl/sizing.h"
#include "client/ctl/verbs.h"

static const char usage[] = "Usage: expertctl run [OPTIONS...] -- COMMAND...\n"
                            "\n"
                            "Run llama.cpp with its experts paged through the daemon. If none is running,\n"
                            "start one for this user, which exits after a minute without clients.\n"
                            "\n"
                            "  --arena SIZE  of that daemon: 512M, 4G, 1.5GiB or 40% (default: the memory\n"
                            "                available, less the dense weights, KV cache and a margin)\n"
                            "  --strict      fail if nothing is paged\n";

static int find_daemon(Run *run, const GgufModel *model, uint64_t n_tokens) {
    uint64_t arena = run->arena_bytes ? run->arena_bytes
                                      : sizing_for_gguf(model, n_tokens, memory_read("").available).arena;
    bool started;
    int r = launch_or_connect(&run->remote, arena, &started);

    /* The command can do without it, and will say so. */
    if (r == -ETIMEDOUT)
        return 0;
    if (r == 0 && run->arena_bytes && !started)
        say("--arena has no effect: a daemon is already running, with an arena of %s",
            size_format(run->remote.arena_bytes).text);
    return r;
}

static void tell_change(const char *what, const char *change) {
    say("%s %s", what, change);
}

static int prepare_for(Run *run, const Command *command, const GgufModel *model) {
    if (model->n_shards && !gguf_model_bytes(model, true) && !command->other_models) {
        if (run->strict)
            return fail(ENODATA, "%s is a dense model: it has no experts to page", model->name);
        say("%s is a dense model: it has no experts to page, and runs untouched", model->name);
        return 0;
    }

    if (command->program && linkage_of(command->program) == LINKAGE_STATIC)
        return fail(ENOTSUP, "%s cannot be hooked, as it is linked statically; " SHARED_BUILD_REMEDY,
                    command->program);

    int r = command_neutralise(command, run->command, tell_change);
    if (r == 0)
        r = find_daemon(run, model, command->n_tokens);
    if (r == 0)
        r = run_stats_create(&run->run_stats);
    if (r < 0)
        return r;
    run->run_stats->strict = run->strict;
    run->run_stats->arena_bytes = run->remote.arena_bytes;
    return installation_set_preload();
}

int run_prepare(Run *run) {
    Command command = command_inspect(run->command);
    GgufModel model = {0};
    int r = command.model ? gguf_model_open(&model, command.model) : 0;

    channel_init(&run->remote.channel, -1);
    if (r == 0)
        r = prepare_for(run, &command, &model);
    gguf_model_close(&model);
    return r;
}

static const char *why_nothing_was_paged(const RunStats *run_stats) {
    if (run_stats->mapped)
        return "no expert was computed on the CPU";
    if (run_stats->reached)
        return "llama.cpp mapped no model with experts";
    return "the command ran no model through a dynamically linked llama.cpp";
}

int run_finish(Run *run) {
    const RunStats *run_stats = run->run_stats;
    bool paged = run_stats && run_stats_paged_ops(run_stats);

    remote_close(&run->remote);
    if (paged)
        say("%s", run_stats_summary(run_stats).text);
    else if (run_stats && !run_stats->explained)
        say("nothing was paged: %s", why_nothing_was_paged(run_stats));

    int status = child_exit_status(&run->child);
    return status == EXIT_SUCCESS && run->strict && !paged ? EXIT_FAILURE : status;
}

int verb_run(int argc, char **argv) {
    enum { ARENA, STRICT, HELP };
    Option options[] = {{"arena", true}, {"strict"}, {"help"}};
    int first = options_parse_leading(argc, argv, options, N_ELEMENTS(options));
    Run run = {.strict = options[STRICT].value};

    if (first == argc && !options[HELP].value)
        first = fail(EINVAL, "run needs a command, as in: expertctl run -- llama-server -m model.gguf");
    if (first >= 0 && options[ARENA].value && size_parse_arena(options[ARENA].value, &run.arena_bytes) < 0)
        first = fail(EINVAL, "--arena: %s", error_text());

    int status = check_usage(first, &options[HELP], usage);
    if (status != KEEP_GOING)
        return status;
    run.command = argv + first;
    run.child.status = EXIT_FAILURE;
    if (run_prepare(&run) < 0 || child_start(&run.child, run.command) < 0) {
        say("%s", error_text());
        remote_close(&run.remote);
        return run.child.status;
    }
    while (!child_poll(&run.child))
        continue;
    return run_finish(&run);
}
