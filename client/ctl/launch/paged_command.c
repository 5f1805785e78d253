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
#include "client/ctl/output/say.h"
#include "client/formats/gguf_model.h"

/* A daemon that is the administrator's, or the user's own service, keeps the size that it was given. */
static void apply_target(PagedCommand *paged) {
    Remote *remote = &paged->remote;
    uint64_t before = remote->target_bytes;

    if (!remote->is_automatic)
        say("--arena has no effect: a daemon is already running, with an arena of %s",
            size_format(before).text);
    else if (remote_resize(remote, paged->target) < 0)
        say("--arena has no effect on the daemon that is running: %s", error_text());
    else if (remote->target_bytes != before)
        say("resized the running daemon's arena from %s to %s", size_format(before).text,
            size_format(remote->target_bytes).text);
}

static int find_daemon(PagedCommand *paged) {
    bool started;
    int r = autostart_or_connect(&paged->remote, paged->target ? paged->target : ARENA_AUTO, &started);

    /* The daemon is stalled. The command then reads its experts itself, and says so. */
    if (r == -ETIMEDOUT)
        return 0;
    if (r == 0 && paged->target && !started)
        apply_target(paged);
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
        r = find_daemon(paged);
    if (r == 0)
        r = run_stats_create(&paged->run_stats);
    if (r < 0)
        return r;
    paged->run_stats->strict = paged->strict;
    paged->run_stats->kept_bytes = memory_is_shared_with(paged->remote.pid) ? paged->remote.min_bytes : 0;
    return installation_set_preload();
}

int paged_command_prepare(PagedCommand *paged) {
    Command command = command_inspect(paged->command);
    GgufModel model = {0};
    int r = command.model ? gguf_model_open(&model, command.model) : 0;

    channel_init(&paged->remote.channel, -1);
    paged->keeper.oom_kills = memory_oom_kills("");
    if (r == 0)
        r = prepare_for(paged, &command, &model);
    gguf_model_close(&model);
    return r;
}

void paged_command_wait(PagedCommand *paged) {
    if (paged->run_stats)
        installation_unset_preload();
    keeper_begin(&paged->keeper, &paged->remote);
    /* When a whole unit is being stopped, a new daemon would only hold it up. */
    do
        keeper_wait(&paged->keeper, paged->child.signals, !paged->child.is_ending);
    while (!child_poll(&paged->child));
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
    bool ran_out =
        paged->child.status == STATUS_SIGNALLED + SIGKILL && memory_oom_kills("") > paged->keeper.oom_kills;

    remote_close(&paged->remote);
    if (was_paged)
        say("%s", run_stats_summary(run_stats).text);
    else if (run_stats && !run_stats->explained && !ran_out)
        say("nothing was paged: %s", why_nothing_was_paged(run_stats));
    if (ran_out) {
        MemorySummary memory = memory_read("");

        say("%s was killed for lack of memory: %s has %s; try a smaller context (-c) or batch (-ub), or "
            "raise the limit",
            paged->command[0], memory.name, size_format(memory.total).text);
    }

    int status = child_exit_status(&paged->child);
    return status == EXIT_SUCCESS && paged->strict && !was_paged ? EXIT_FAILURE : status;
}
