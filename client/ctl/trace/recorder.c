#include "client/ctl/trace/recorder.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/error.h"
#include "base/kernel_files.h"
#include "client/ctl/remote/remote.h"
#include "client/ctl/trace/trace_file.h"
#include "proto/batch_sizes.h"
#include "proto/bounds.h"

static pid_t parent_of(pid_t pid) {
    KernelFile status;
    char folder[32];

    snprintf(folder, sizeof(folder), "/proc/%d", (int)pid);
    return (pid_t)kernel_file_number(kernel_file_read(folder, "status", &status), "PPid:", 0);
}

static bool descends_from(pid_t pid, pid_t ancestor) {
    while (pid > 1 && pid != ancestor)
        pid = parent_of(pid);
    return pid == ancestor;
}

/* It asks on a new connection, because the subscribed one may have routing queued in front of the answer. */
static int ask_for_model(uint64_t id, Wire__ToClient **ret) {
    Remote remote;
    int r = remote_open_first(&remote);

    if (r == 0)
        r = remote_usage(&remote, id, false, ret);
    remote_close(&remote);
    return r;
}

static int decide(RoutingFilter *filter, const Wire__Routed *routed) {
    Wire__ToClient *answer = NULL;

    if (filter->ancestor && !descends_from((pid_t)routed->pid, filter->ancestor))
        return 0;

    int r = ask_for_model(routed->model, &answer);
    if (r == 0 && filter->model) {
        r = strcmp(answer->usage->profile->fingerprint, filter->model->fingerprint) == 0;
    } else if (r == 0 && (!filter->wanted ||
                          model_is_called(answer->usage->profile->name, routed->model, filter->wanted))) {
        filter->answer = answer;
        filter->model = answer->usage->profile;
        filter->ancestor = filter->ancestor ? filter->ancestor : (pid_t)routed->pid;
        return 1;
    }
    wire__to_client__free_unpacked(answer, NULL);
    /* The model has gone since it routed. */
    return r == -ENOENT ? 0 : r;
}

/* Returns 1 if the decision belongs in the trace, and 0 if it does not. */
static int filter_admits(RoutingFilter *filter, const Wire__Routed *routed) {
    for (size_t i = filter->n_clients; i-- > 0;)
        if (filter->clients[i].client == routed->client && filter->clients[i].model == routed->model)
            return filter->clients[i].is_admitted;
    if (!RESERVE(filter->clients, filter->capacity, filter->n_clients + 1))
        return fail_no_memory();

    int r = decide(filter, routed);
    filter->clients[filter->n_clients++] = (FilteredClient){routed->client, routed->model, r > 0};
    return r;
}

static void filter_deinit(RoutingFilter *filter) {
    wire__to_client__free_unpacked(filter->answer, NULL);
    free(filter->clients);
}

/* A client that has not ended a pass after four visits to every possible layer never will. */
#define MOST_DECISIONS_HELD (4 * (size_t)MAX_GROUPS)

typedef struct {
    size_t n_layers, n_experts;
    bool numbers_groups; /* Some layer has two routers, so the trace numbers groups instead of layers. */
} TraceShape;

/* A shared expert or a dense layer is a group of one, and has no router. */
static bool is_routed(const Wire__GroupProfile *group) {
    return group->n_hits > 1;
}

static TraceShape shape_of(const Wire__Profile *model) {
    TraceShape shape = {0};
    uint32_t last_layer = 0;

    for (size_t g = 0; g < model->n_groups; g++) {
        if (!is_routed(model->groups[g]))
            continue;
        shape.numbers_groups |= shape.n_layers++ && model->groups[g]->layer <= last_layer;
        shape.n_experts = MAX(shape.n_experts, model->groups[g]->n_hits);
        last_layer = model->groups[g]->layer;
    }
    return shape;
}

static void write_header(FILE *to, const char *name, TraceShape shape, uint32_t top_k) {
    fputs(TRACE_FIRST_LINE "\n# model=", to);
    for (const char *c = name; *c; c++)
        fputc(*c == ' ' ? '_' : *c, to);
    fprintf(to, " layers=%zu experts=%zu top_k=%u\n", shape.n_layers, shape.n_experts, top_k);
}

/* llama.cpp's last layer routes only the tokens whose logits are wanted: all that are being decoded, and at
 * most the last of a prompt. Returns 0 for a prompt that has the pass to itself. */
static uint32_t count_decoded(const Recorder *recorder, const Decision *first, const Decision *last) {
    if (first->n_tokens == 1)
        return 1;

    uint32_t n = last->group == recorder->last_group ? last->n_tokens : 0;
    return n > 1 && n <= MOST_TRACED_OUTPUTS ? n : 0;
}

static void write_pass(Recorder *recorder, const uint32_t *experts, const Decision *first,
                       const Decision *last) {
    const Wire__Profile *model = recorder->filter.model;
    uint32_t n_tokens = count_decoded(recorder, first, last);
    TraceShape shape = shape_of(model);
    FILE *to = recorder->to;

    if (!n_tokens || recorder->full)
        return;
    if (!recorder->n_tokens)
        write_header(to, model->name, shape, first->top_k);
    if (n_tokens > 1)
        fprintf(to, "# a batch of %u tokens\n", n_tokens);
    for (const Decision *decision = first; decision <= last; decision++) {
        fprintf(to, "%" PRIu64 " %u", recorder->n_tokens,
                shape.numbers_groups ? decision->group : model->groups[decision->group]->layer);
        for (size_t i = 0; i < decision->n_experts; i++)
            fprintf(to, " %u", experts[decision->first + i]);
        fputc('\n', to);
    }
    recorder->n_tokens += n_tokens;
    if (fflush(to) != 0 || ferror(to))
        recorder->write_error = errno;
    recorder->full =
        recorder->write_error || (recorder->most_tokens && recorder->n_tokens >= recorder->most_tokens);
}

/* Without periods, a pass ends where the routing returns to its first layer. */
static bool returns_to_start(const Decision *first, const Decision *last, uint32_t group) {
    return group <= last->group && group <= first->group;
}

static void write_stream(Recorder *recorder, RoutingStream *stream) {
    const Decision *decisions = stream->decisions;

    for (size_t first = 0, end = 1; first < stream->n_decisions; end++) {
        if (end < stream->n_decisions &&
            (recorder->has_periods ||
             !returns_to_start(&decisions[first], &decisions[end - 1], decisions[end].group)))
            continue;
        if (!stream->lacks_start)
            write_pass(recorder, stream->experts, &decisions[first], &decisions[end - 1]);
        stream->lacks_start = false;
        first = end;
    }
    stream->n_decisions = stream->n_experts = 0;
}

/* A client may visit a layer several times in a pass, so turning back ends one only in a new period. */
static void end_pass_before(Recorder *recorder, RoutingStream *stream, const Wire__Routed *routed) {
    const Decision *last = &stream->decisions[stream->n_decisions - 1];
    bool is_marked = routed->group <= last->group && routed->period != stream->period;
    bool lacks_marks = stream->n_decisions >= MOST_DECISIONS_HELD;

    recorder->has_periods |= is_marked;
    if (is_marked || (lacks_marks && returns_to_start(stream->decisions, last, routed->group)))
        write_stream(recorder, stream);
}

static uint32_t first_routed_group(const Wire__Profile *model) {
    uint32_t group = 0;

    while (group < model->n_groups && !is_routed(model->groups[group]))
        group++;
    return group;
}

/* NULL when out of memory. */
static RoutingStream *stream_for(Recorder *recorder, const Wire__Routed *routed) {
    for (size_t i = 0; i < recorder->n_streams; i++)
        if (recorder->streams[i].client == routed->client)
            return &recorder->streams[i];
    /* The new client may be taking over from one whose last pass is still held. */
    for (size_t i = 0; i < recorder->n_streams; i++) {
        RoutingStream *other = &recorder->streams[i];

        if (other->n_decisions && other->decisions[other->n_decisions - 1].group == recorder->last_group)
            write_stream(recorder, other);
    }
    if (!RESERVE(recorder->streams, recorder->capacity, recorder->n_streams + 1))
        return NULL;
    recorder->streams[recorder->n_streams] = (RoutingStream){
        routed->client,
        .lacks_start = recorder->began_midway && routed->group > first_routed_group(recorder->filter.model)};
    return &recorder->streams[recorder->n_streams++];
}

int recorder_take(Recorder *recorder, const Wire__Routed *routed) {
    int r = filter_admits(&recorder->filter, routed);
    const Wire__Profile *model = recorder->filter.model;

    if (r <= 0 || routed->group >= model->n_groups || !is_routed(model->groups[routed->group]))
        return MIN(r, 0);

    RoutingStream *stream = stream_for(recorder, routed);
    if (stream && stream->n_decisions)
        end_pass_before(recorder, stream, routed);
    if (!stream || !RESERVE(stream->decisions, stream->decisions_capacity, stream->n_decisions + 1) ||
        !RESERVE(stream->experts, stream->experts_capacity, stream->n_experts + routed->n_experts))
        return fail_no_memory();

    uint32_t n_tokens = MAX(routed->n_tokens, 1);
    uint64_t top_k = MAX(routed->n_uses / n_tokens, 1);
    stream->decisions[stream->n_decisions++] =
        (Decision){routed->group, n_tokens, (uint32_t)routed->n_experts, (uint32_t)top_k, stream->n_experts};
    for (size_t i = 0; i < routed->n_experts; i++)
        stream->experts[stream->n_experts++] = routed->experts[i];
    stream->period = routed->period;
    recorder->last_group = MAX(recorder->last_group, routed->group);
    return 0;
}

void recorder_finish(Recorder *recorder) {
    for (size_t i = 0; i < recorder->n_streams; i++)
        write_stream(recorder, &recorder->streams[i]);
}

void recorder_deinit(Recorder *recorder) {
    for (size_t i = 0; i < recorder->n_streams; i++) {
        free(recorder->streams[i].decisions);
        free(recorder->streams[i].experts);
    }
    free(recorder->streams);
    filter_deinit(&recorder->filter);
}
