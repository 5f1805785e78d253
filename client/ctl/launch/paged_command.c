#include "client/ctl/launch/paged_command.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/size.h"
#include "client/ctl/launch/autostart.h"
#include "client/ctl/launch/command.h"
#include "client/ctl/launch/installation.h"
#include "client/ctl/launch/linkage.h"
#include "client/ctl/launch/sizing.h"
#include "client/ctl/output/say.h"

static int find_daemon(PagedCommand *paged, const GgufModel *model, uint64_t n_tokens) {
    uint64_t arena = paged->arena_bytes ? paged->arena_bytes
                                        : sizing_for_gguf(model, n_tokens, memory_read("").available).arena;
    bool started;
    int r = autostart_or_connect(&paged->remote, arena, &started);

    /* The daemon is stalled. The command then reads its experts itself, and says so. */
    if (r == -ETIMEDOUT)
        return 0;
    if (r == 0 && paged->arena_bytes && !started)
        say("--arena has no effect: a daemon is already running, with an arena of %s",
            size_format(paged->remote.arena_bytes).text);
    return r;
}

static void tell_change(const char *what, const char *change) {
    say("%s %s", what, change);
}

static int prepare_for(PagedCommand *paged, const Command *command, const GgufModel *model) {
    if (model->n_shards && !gguf_model_bytes(model, true) && !command->other_models) {
        if (paged->strict)
            return fail(ENODATA, "%s is a dense model: it has no experts to page", model->name);
        say("%s is a dense model: it has no experts to page, and runs untouched", model->name);
        return 0;
    }

    if (command->program && linkage_of(command->program) == LINKAGE_STATIC)
        return fail(ENOTSUP, "%s cannot be hooked, as it is linked statically; " SHARED_BUILD_REMEDY,
                    command->program);

    int r = command_neutralise(command, paged->command, tell_change);
    if (r == 0)
        r = find_daemon(paged, model, command->n_tokens);
    if (r == 0)
        r = run_stats_create(&paged->run_stats);
    if (r < 0)
        return r;
    paged->run_stats->strict = paged->strict;
    paged->run_stats->arena_bytes = paged->remote.arena_bytes;
    return installation_set_preload();
}

int paged_command_prepare(PagedCommand *paged) {
    Command command = command_inspect(paged->command);
    GgufModel model = {0};
    int r = command.model ? gguf_model_open(&model, command.model) : 0;

    channel_init(&paged->remote.channel, -1);
    if (r == 0)
        r = prepare_for(paged, &command, &model);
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

int paged_command_finish(PagedCommand *paged) {
    const RunStats *run_stats = paged->run_stats;
    bool was_paged = run_stats && run_stats_paged_ops(run_stats);

    remote_close(&paged->remote);
    if (was_paged)
        say("%s", run_stats_summary(run_stats).text);
    else if (run_stats && !run_stats->explained)
        say("nothing was paged: %s", why_nothing_was_paged(run_stats));

    int status = child_exit_status(&paged->child);
    return status == EXIT_SUCCESS && paged->strict && !was_paged ? EXIT_FAILURE : status;
}
