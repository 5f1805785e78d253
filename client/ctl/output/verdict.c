#include "client/ctl/output/verdict.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/macros.h"
#include "base/processors.h"
#include "base/size.h"
#include "base/text.h"
#include "client/ctl/output/json.h"
#include "client/ctl/remote/remote.h"

/* These two are estimates, which `scripts/bench verdict` compares with real gains. They keep a doubling from
 * promising a whole factor of two. */

/* A layer that misses waits so many seconds on top of the transfer, for the daemon and for the drive to
 * begin. */
#define MISS_LATENCY 350e-6
/* More threads do not shorten this share of the computing. */
#define SERIAL_SHARE 0.3

/* Slices leave gaps, so an arena is never quite full. This errs on the high side, so that advice suffices. */
#define GAPS_IN(bytes) ((bytes) / 4)

typedef struct {
    const Wire__Stats *stats;
    const Wire__ClientStats *client;
    const Wire__ModelStats *model;
    const Wire__Pace *pace;
    uint64_t other_threads; /* of other clients */
    uint64_t held_cores;    /* by any process but the client and the daemon */

    /* The first three are in seconds, and add up to the client's time. */
    double waiting, computing;
    double displaced; /* The daemon had a core that the client wanted. */
    double serving;   /* The daemon's processor time for the client's reads, wherever it ran. */
} Evidence;

typedef struct {
    const char *limit, *cause;
    double seconds; /* that the same tokens would take after the change */
    char change[sizeof(QuotedText) + 64];
} Remedy;

static bool has_mirror(const Evidence *seen) {
    for (size_t i = 0; i < seen->stats->n_mirrors; i++)
        if (seen->stats->mirrors[i]->model == seen->model->id && !*seen->stats->mirrors[i]->problem)
            return true;
    return false;
}

static Remedy faster_reads(const Evidence *seen) {
    double latency = fmin((double)seen->pace->missing_requests * MISS_LATENCY, seen->waiting);
    Remedy remedy = {"disk", "the disk",
                     seen->computing + seen->displaced + latency + (seen->waiting - latency) / 2};

    snprintf(remedy.change, sizeof(remedy.change), "%s (expertctl mirror)",
             has_mirror(seen) ? "twice as many drives" : "a copy on a second drive");
    return remedy;
}

/* The share of reads that remains with `extra` more bytes of the model in the arena. Misses fall as a power
 * of the share that is absent, and the present miss rate gives the exponent. */
static double reads_left(const Evidence *seen, uint64_t extra) {
    double all = (double)seen->model->expert_bytes, absent = 1 - (double)seen->model->resident_bytes / all;
    double miss_rate = (double)seen->pace->bytes_read / (double)MAX(seen->pace->bytes_used, 1);

    if (seen->model->resident_bytes + extra >= seen->model->expert_bytes)
        return 0;
    return pow(1 - (double)extra / all / absent, fmax(log(miss_rate) / log(absent), 1));
}

static Remedy fewer_reads(const Evidence *seen) {
    const Wire__Stats *stats = seen->stats;
    uint64_t absent = seen->model->expert_bytes - MIN(seen->model->resident_bytes, seen->model->expert_bytes);
    uint64_t room = stats->arena_bytes - MIN(stats->resident_bytes, stats->arena_bytes);
    bool is_filling = !absent || room > GAPS_IN(stats->arena_bytes);
    uint64_t extra = is_filling ? room : MIN(stats->arena_bytes, absent + GAPS_IN(absent));
    Remedy remedy = {is_filling ? "disk" : "memory", is_filling ? "the disk while the arena fills" : "memory",
                     seen->computing + (seen->waiting + seen->displaced) * reads_left(seen, extra)};

    if (is_filling)
        snprintf(remedy.change, sizeof(remedy.change), "a full arena (expertctl load %s%s)",
                 *seen->model->name == '-' ? "-- " : "", text_quote(seen->model->name).text);
    else if (strcmp(stats->limited_by, "Arena") == 0 || strcmp(stats->limited_by, "ArenaMax") == 0)
        snprintf(remedy.change, sizeof(remedy.change), "an arena of %" PRIu64 "M",
                 align_up(stats->arena_bytes + extra, MIB) / MIB);
    else
        snprintf(remedy.change, sizeof(remedy.change), "%s more free memory", size_format(extra).text);
    return remedy;
}

/* `ns` is a total for the client's model, which this shares out by the bytes read. */
static double seconds_of_its_reads(const Evidence *seen, uint64_t ns) {
    return (double)seen->pace->bytes_read / (double)MAX(seen->model->counters->bytes_read, 1) * (double)ns /
           SECOND;
}

/* If llama.cpp has a thread on every processor, all of them wait for the one that the daemon interrupts. */
static bool leaves_no_processor(const Evidence *seen, uint64_t n_threads) {
    return n_threads + MAX(seen->other_threads, seen->held_cores) >= processors_available();
}

static Remedy more_threads(const Evidence *seen) {
    uint64_t n_cores = cores_available(), now = seen->client->threads;
    uint64_t taken = MAX(seen->other_threads, seen->held_cores);
    /* A client that leaves some of its threads idle has found that they do not help. */
    uint64_t then = now < seen->client->most_threads ? now : MIN(2 * now, n_cores - MIN(taken, n_cores));
    bool frees_cores = then <= now && seen->held_cores;
    double share = then > now    ? (double)now / (double)then
                   : frees_cores ? fmax(1 - (double)seen->held_cores / processors_allowed(), 0.5)
                                 : 0.5;
    double shortened = SERIAL_SHARE + (1 - SERIAL_SHARE) * share;
    double displaced = then > now && leaves_no_processor(seen, then) ? seen->serving : seen->displaced;
    /* Reads that are now hidden behind the computing would no longer all be. */
    double reading = fmin(seconds_of_its_reads(seen, seen->model->counters->disk_ns),
                          seen->waiting + seen->displaced + seen->computing);
    Remedy remedy = {"compute", "compute",
                     fmax(seen->waiting + displaced + seen->computing * shortened, reading)};

    if (then > now)
        snprintf(remedy.change, sizeof(remedy.change), "more threads (-t %" PRIu64 ")", then);
    else
        snprintf(remedy.change, sizeof(remedy.change),
                 frees_cores ? "freeing those cores" : "twice the cores");
    return remedy;
}

/* Cores do not help a prompt that a GPU computes. Each batch uploads the experts again, and at best that is
 * all of its time. */
static Remedy fewer_uploads(const Evidence *seen) {
    return (Remedy){"compute", "the GPU and its uploads",
                    seen->waiting + seen->displaced + seen->computing / 2,
                    "half as many experts on the CPU (--n-cpu-moe)"};
}

static void divide_time(Evidence *seen, double seconds) {
    for (size_t i = 0; i < seen->stats->n_clients; i++)
        if (seen->stats->clients[i]->pid != seen->client->pid)
            seen->other_threads += seen->stats->clients[i]->threads;
    seen->waiting = fmin((double)seen->pace->stall_ns / SECOND, seconds);

    double serving = fmin(seconds_of_its_reads(seen, seen->model->counters->serving_ns), seconds);
    double held = ((double)seen->pace->held_ns / SECOND - serving) / seconds;
    seen->held_cores = (uint64_t)fmin(fmax(held + 0.5, 0), processors_allowed());
    /* The daemon does some of its work while the client waits anyway. */
    seen->serving = serving * (1 - seen->waiting / seconds);
    seen->displaced = leaves_no_processor(seen, seen->client->threads) ? seen->serving : 0;
    seen->computing = seconds - seen->waiting - seen->displaced;
}

SpeedVerdict verdict_on_phase(const Wire__ClientStats *client, const Wire__Stats *stats, Phase phase) {
    bool is_prompt = phase == PHASE_PROMPT;
    Evidence seen = {stats, client, stats_find_model(stats, client->model),
                     is_prompt ? client->prompt : client->generation};

    if (!seen.model || seen.pace->tokens < PACE_LEAST_TOKENS || !seen.pace->time_ns)
        return (SpeedVerdict){0};

    double seconds = (double)seen.pace->time_ns / SECOND;
    divide_time(&seen, seconds);

    bool uses_gpu = is_prompt && client->counters->bytes_uploaded;
    Remedy remedies[] = {uses_gpu ? fewer_uploads(&seen) : more_threads(&seen), faster_reads(&seen),
                         fewer_reads(&seen)},
           *best = remedies;
    for (Remedy *remedy = remedies; remedy < remedies + N_ELEMENTS(remedies); remedy++)
        best = remedy->seconds < best->seconds ? remedy : best;

    /* A client may report that it did nothing but wait. */
    SpeedVerdict verdict = {best->limit, seconds / fmax(best->seconds, seconds / 1000)};
    char crowd[80] = "";
    if (seen.held_cores)
        snprintf(crowd, sizeof(crowd), ", while other programs hold %" PRIu64 " of the %u cores",
                 seen.held_cores, processors_allowed());
    /* The memory's bandwidth is not known here, and may keep more threads from helping. */
    snprintf(verdict.text, sizeof(verdict.text), "%s limited by %s%s; %s would make %s %s %.1fx as fast",
             is_prompt ? "prompts are" : "generation is", best->cause, crowd, best->change,
             is_prompt ? "them" : "it", best == remedies ? "up to" : "about", verdict.gain);
    return verdict;
}

SpeedVerdict verdict_on(const Wire__ClientStats *client, const Wire__Stats *stats) {
    const Wire__Counters *counters = client->counters;

    return verdict_on_phase(client, stats,
                            counters->prompt_ns > counters->generation_ns ? PHASE_PROMPT : PHASE_GENERATION);
}

json_object *verdict_json(const SpeedVerdict *verdict) {
    json_object *object = verdict->limit ? json_object_new_object() : NULL;

    if (object) {
        json_add_text(object, "limit", verdict->limit);
        json_add_real(object, "gain", verdict->gain);
        json_add_text(object, "text", verdict->text);
    }
    return object;
}
