#include "client/ctl/launch/paged_command.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/size.h"
#include "client/ctl/launch/autostart.h"
#include "client/ctl/launch/installation.h"
#include "client/ctl/launch/program.h"
#include "client/ctl/output/console.h"
#include "client/ctl/prompts/store.h"
#include "client/flags/command.h"
#include "client/formats/gguf_model.h"

/* A look reads /proc for every descendant. The first bound catches a short run, and the second keeps the
 * cost low for a server that runs for days. */
#define SHORTEST_LOOK_INTERVAL (10 * MILLISECOND)
#define LONGEST_LOOK_INTERVAL (200 * MILLISECOND)

/* A daemon that is the administrator's, or the user's own service, keeps the size that it was given. */
static void apply_limit(PagedCommand *paged) {
    Remote *remote = &paged->remote;
    uint64_t before = remote->arena_limit;

    if (!remote->is_automatic)
        say("--arena has no effect: a daemon is already running, with an arena of %s",
            size_format(before).text);
    else if (remote_resize(remote, paged->arena_limit) < 0)
        say("--arena has no effect on the daemon that is running: %s", error_text());
    else if (remote->arena_limit != before)
        say("resized the running daemon's arena from %s to %s", size_format(before).text,
            size_format(remote->arena_limit).text);
}

static int find_daemon(PagedCommand *paged) {
    bool started;
    int r = autostart_or_connect(&paged->remote, paged->arena_limit, &started);

    /* The daemon is stalled, or old. The command reads its experts itself until that is mended, and says so.
     */
    if (r == -ETIMEDOUT || r == -EPROTONOSUPPORT)
        return 0;
    if (r == 0 && paged->arena_limit && !started)
        apply_limit(paged);
    return r;
}

void run_settings_take_arena(RunSettings *settings, const Remote *remote) {
    settings->arena_bytes = remote->arena_limit;
    settings->has_sized_arena = remote->arena_limit && !remote->limit_is_auto;
    settings->is_arena_apart = remote->arena_limit && !memory_is_shared_with(remote->pid);
    settings->kept_bytes = settings->is_arena_apart ? 0 : remote->min_bytes;
}

static int set_up_paging(PagedCommand *paged, const Command *command) {
    const char *program = paged->program ? paged->program : *command->words;
    RunStats *run_stats = NULL;

    if (command->is_llama && program_check_preloading(program) < 0)
        return fail(ENOTSUP, "%s cannot be paged: %s", program, error_text());

    int r = find_daemon(paged);
    if (r >= 0)
        r = run_stats_create(&run_stats);
    if (r >= 0 && paged->settings.prompt_bytes)
        r = installation_find(INSTALLED_SAVER, run_stats->saver);
    /* A launcher may clear the environment, and `expertctl prompts` must look in the same place. */
    if (r >= 0 && paged->settings.prompt_bytes && store_find_folder(run_stats->prompt_folder) < 0) {
        say("prompts are not kept: %s", error_text());
        paged->settings.prompt_bytes = 0;
    }
    if (r >= 0)
        r = installation_set_preload();
    if (r < 0)
        return r;
    run_stats->strict = paged->strict;
    run_settings_take_arena(&paged->settings, &paged->remote);
    run_stats->settings = paged->settings;
    paged->run_stats = run_stats;
    return 0;
}

int paged_command_prepare(PagedCommand *paged) {
    Command command = command_inspect(paged->command);
    /* A wrapper or a script may run llama.cpp in another folder, or among other files. The preload library
     * then judges the model. */
    bool sees_model = command.model && command.words == paged->command && command.is_llama &&
                      !paged->program && program_is_binary(*command.words);
    GgufModel model = {0};
    int r = sees_model ? gguf_model_open(&model, command.model) : 0;

    channel_init(&paged->remote.channel, -1);
    paged->supervisor.oom_kills = memory_oom_kills("");
    /* The last two mean a model that is whole, but has more files than can be paged. */
    if (r == 0 || r == -E2BIG || r == -EMFILE) {
        r = r < 0 ? r
            : sees_model && command_is_dense(&command) && !paged->settings.prompt_bytes
                ? fail(ENODATA, "%s is a dense model: it has no experts to page", model.name)
                : set_up_paging(paged, &command);
        /* What runs without expertd runs with it. */
        if (r < 0 && !paged->strict) {
            say("%s; the command runs untouched%s", error_text(),
                paged->settings.prompt_bytes ? ", and no prompts are kept" : "");
            remote_close(&paged->remote);
            paged->remote.is_automatic = false;
            r = 0;
        }
    }
    gguf_model_close(&model);
    return r;
}

static void set_timer(const PagedCommand *paged) {
    timerfd_settime(paged->timer, 0, &(struct itimerspec){.it_value = timespec_of(paged->look_interval)},
                    NULL);
}

int paged_command_start(PagedCommand *paged) {
    int r = paged->run_stats ? paged->mailbox = run_stats_open_mailbox(paged->run_stats) : 0;

    /* Processes whose parents have gone stay in sight. */
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    if (r >= 0)
        r = child_start(&paged->child, paged->program ? paged->program : *paged->command, paged->command);
    if (r < 0 || !paged->run_stats)
        return r;
    installation_unset_preload();
    paged->timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    paged->look_interval = SHORTEST_LOOK_INTERVAL;
    set_timer(paged);
    child_watch(&paged->child, paged->mailbox);
    child_watch(&paged->child, paged->timer);
    return 0;
}

static void start_own_daemon(PagedCommand *paged) {
    if (paged->run_stats->has_tried_own_daemon)
        return;
    remote_close(&paged->remote);
    remote_choose_own_daemon();
    if (find_daemon(paged) < 0)
        say("%s", error_text());
    else if (paged->on_own_daemon)
        paged->on_own_daemon(paged->userdata);
    paged->run_stats->has_tried_own_daemon = true;
}

static void read_mail(PagedCommand *paged) {
    for (Mail mail; read(paged->mailbox, &mail, sizeof(mail)) == sizeof(mail);)
        if (mail.kind == MAIL_REPEAT)
            say("%.*s", (int)sizeof(mail.text), mail.text);
        else
            start_own_daemon(paged);
}

static void on_unpaged(pid_t pid, const char *name, void *userdata) {
    PagedCommand *paged = userdata;

    /* A process of another user's is beyond reach, but sudo passes a signal on. */
    if (paged->strict && kill(pid, SIGKILL) < 0 && errno == EPERM)
        kill(paged->child.pid, SIGTERM);
    say("%s %s, process %d: %s", paged->strict ? "ending" : "not paging", name, (int)pid, error_text());
    paged->run_stats->explained = true;
    paged->has_refused |= paged->strict;
}

/* It looks often while processes come and go, and ever less often afterwards. */
static void look_for_unpaged(PagedCommand *paged) {
    uint64_t n_expiries;

    if (read(paged->timer, &n_expiries, sizeof(n_expiries)) < 0)
        return;
    paged->look_interval = descendants_find_unpaged(&paged->descendants, on_unpaged, paged)
                               ? SHORTEST_LOOK_INTERVAL
                               : MIN(paged->look_interval * 5 / 4, LONGEST_LOOK_INTERVAL);
    set_timer(paged);
}

bool paged_command_poll(PagedCommand *paged) {
    bool has_ended = child_poll(&paged->child);

    if (paged->run_stats)
        read_mail(paged);
    if (paged->run_stats && !has_ended)
        look_for_unpaged(paged);
    return has_ended;
}

static void supervise_daemon(void *userdata) {
    PagedCommand *paged = userdata;

    supervisor_begin(&paged->supervisor, &paged->remote);
}

void paged_command_wait(PagedCommand *paged) {
    paged->on_own_daemon = supervise_daemon;
    paged->userdata = paged;
    supervise_daemon(paged);
    /* When a whole unit is being stopped, a new daemon would only hold it up. */
    do
        supervisor_wait(&paged->supervisor, paged->child.events, !paged->child.is_ending);
    while (!paged_command_poll(paged));
}

/* It asks on a new connection, because the supervisor's takes no more questions. A daemon that has failed the
 * command is not asked, since it may not answer. */
SpeedVerdict paged_command_verdict(const PagedCommand *paged, pid_t pid, Phase phase) {
    RunStats *run_stats = paged->run_stats;
    Wire__Counters counters = {.bytes_uploaded = run_stats->counters[RUN_BYTES_UPLOADED]};
    Wire__ClientStats client = {.pid = (uint32_t)pid,
                                .counters = &counters,
                                .generation = &run_stats->paces[PHASE_GENERATION],
                                .prompt = &run_stats->paces[PHASE_PROMPT],
                                .threads = run_stats->n_threads,
                                .most_threads = run_stats->most_threads,
                                .model = run_stats->model};
    Wire__ToClient *answer = NULL;
    SpeedVerdict verdict = {0};
    Remote remote;

    if (run_stats->counters[RUN_PRIVATE_READS] || run_stats->paces[phase].tokens < PACE_LEAST_TOKENS)
        return verdict;
    if (remote_open_first(&remote) == 0 && remote_stats(&remote, &answer) == 0)
        verdict = verdict_on_phase(&client, answer->stats, phase);
    wire__to_client__free_unpacked(answer, NULL);
    remote_close(&remote);
    return verdict;
}

static void say_summary(const PagedCommand *paged) {
    const Wire__Pace *paces = paged->run_stats->paces;
    Phase longer =
        paces[PHASE_PROMPT].time_ns > paces[PHASE_GENERATION].time_ns ? PHASE_PROMPT : PHASE_GENERATION;

    say("%s", run_stats_summary(paged->run_stats, paged->is_verbose).text);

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
    bool ran_out = paged->child.status == STATUS_SIGNALLED + SIGKILL &&
                   memory_oom_kills("") > paged->supervisor.oom_kills;

    remote_close(&paged->remote);
    descendants_deinit(&paged->descendants);
    if (was_paged)
        say_summary(paged);
    else if (run_stats && needs_explaining(run_stats) && !ran_out)
        say("nothing was paged: %s", why_nothing_was_paged(run_stats));
    if (run_stats && paged->settings.prompt_bytes && run_stats->reached && !run_stats->met_server)
        say("no prompts were kept, since that needs a llama-server that can be paged");
    if (ran_out) {
        MemorySummary memory = memory_read("");

        say("%s was killed for lack of memory: %s has %s; %s, or raise the limit", paged->command[0],
            memory.name, size_format(memory.total).text,
            run_stats && run_stats->lacks_memory ? "give a smaller context (-c)"
                                                 : "close other programs, give a smaller context (-c)");
    }

    int status = paged->has_refused ? EXIT_FAILURE : child_exit_status(&paged->child);
    return status == EXIT_SUCCESS && paged->strict && !was_paged ? EXIT_FAILURE : status;
}
