#include "client/ctl/launch/paged_command.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/size.h"
#include "client/ctl/launch/autostart.h"
#include "client/ctl/launch/installation.h"
#include "client/ctl/launch/program.h"
#include "client/ctl/output/say.h"
#include "client/flags/command.h"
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
    int r = autostart_or_connect(&paged->remote, paged->target, &started);

    /* The daemon is stalled. The command then reads its experts itself, and says so. */
    if (r == -ETIMEDOUT)
        return 0;
    if (r == 0 && paged->target && !started)
        apply_target(paged);
    return r;
}

static int set_up_paging(PagedCommand *paged, const Command *command) {
    RunStats *run_stats = NULL;

    if (command->is_llama && program_check_preloading(*command->words) < 0)
        return fail(ENOTSUP, "%s cannot be paged: %s", *command->words, error_text());

    int r = find_daemon(paged);
    if (r >= 0)
        r = run_stats_create(&run_stats);
    if (r >= 0)
        r = installation_set_preload();
    if (r < 0)
        return r;
    run_stats->strict = paged->strict;
    if (paged->remote.min_bytes && memory_is_shared_with(paged->remote.pid))
        run_stats->kept_bytes = paged->remote.min_bytes;
    paged->run_stats = run_stats;
    return 0;
}

int paged_command_prepare(PagedCommand *paged) {
    Command command = command_inspect(paged->command);
    GgufModel model = {0};
    int r = command.model ? gguf_model_open(&model, command.model) : 0;

    channel_init(&paged->remote.channel, -1);
    paged->keeper.oom_kills = memory_oom_kills("");
    if (r == 0) {
        r = command_is_dense(&command)
                ? fail(ENODATA, "%s is a dense model: it has no experts to page", model.name)
                : set_up_paging(paged, &command);
        /* What runs without expertd runs with it. */
        if (r < 0 && !paged->strict) {
            say("%s; the command runs untouched", error_text());
            remote_close(&paged->remote);
            paged->remote.is_automatic = false;
            r = 0;
        }
    }
    gguf_model_close(&model);
    return r;
}

void paged_command_wait(PagedCommand *paged) {
    if (paged->run_stats)
        installation_unset_preload();
    keeper_begin(&paged->keeper, &paged->remote);
    /* When a whole unit is being stopped, a new daemon would only hold it up. */
    do
        keeper_wait(&paged->keeper, paged->child.events, !paged->child.is_ending);
    while (!child_poll(&paged->child));
}

/* It asks on a new connection, because the keeper's takes no more questions. A daemon that has failed the
 * command is not asked, since it may not answer. */
SpeedVerdict paged_command_verdict(const PagedCommand *paged, pid_t pid, Phase phase) {
    RunStats *run_stats = paged->run_stats;
    Wire__ClientStats client = {.pid = (uint32_t)pid,
                                .generation = &run_stats->paces[PHASE_GENERATION],
                                .prompt = &run_stats->paces[PHASE_PROMPT],
                                .threads = run_stats->n_threads,
                                .model = run_stats->model};
    Wire__ToClient *answer = NULL;
    SpeedVerdict verdict = {0};
    Remote remote;

    if (run_stats->counters[RUN_PRIVATE_READS] || run_stats->paces[phase].tokens < PACE_LEAST_TOKENS)
        return verdict;
    if (remote_open(&remote) == 0 && remote_stats(&remote, &answer) == 0)
        verdict = verdict_on_phase(&client, answer->stats, phase);
    wire__to_client__free_unpacked(answer, NULL);
    remote_close(&remote);
    return verdict;
}

static void say_summary(const PagedCommand *paged) {
    const Wire__Pace *paces = paged->run_stats->paces;
    Phase longer =
        paces[PHASE_PROMPT].time_ns > paces[PHASE_GENERATION].time_ns ? PHASE_PROMPT : PHASE_GENERATION;

    say("%s", run_stats_summary(paged->run_stats).text);

    SpeedVerdict verdict = paged_command_verdict(paged, paged->child.pid, longer);
    if (verdict.limit)
        say("%s", verdict.text);
}

static const char *why_nothing_was_paged(const RunStats *run_stats) {
    if (run_stats->mapped)
        return "no expert was computed on the CPU";
    if (run_stats->reached)
        return "llama.cpp mapped no model with experts";
    return "the command opened no GGUF model through a llama.cpp that expertd can reach, and asked "
           "libexpertd for no expert";
}

/* After --help or a mistyped flag, llama.cpp has said all that there is to say. */
static bool needs_explaining(const RunStats *run_stats) {
    return !run_stats->explained && (run_stats->reached || !run_stats->started || run_stats->strict);
}

int paged_command_finish(PagedCommand *paged) {
    const RunStats *run_stats = paged->run_stats;
    bool was_paged = run_stats && run_stats_was_paged(run_stats);
    bool ran_out =
        paged->child.status == STATUS_SIGNALLED + SIGKILL && memory_oom_kills("") > paged->keeper.oom_kills;

    remote_close(&paged->remote);
    if (was_paged)
        say_summary(paged);
    else if (run_stats && needs_explaining(run_stats) && !ran_out)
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
