#include "client/ctl/bench/timed_run.h"

#include <errno.h>
#include <string.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"
#include "client/ctl/bench/llama_server.h"
#include "client/ctl/bench/prose.h"
#include "client/ctl/output/json.h"
#include "client/ctl/output/progress.h"

#define COMPARED_TOKENS 8
#define COMPARED_CHOICES 32

typedef struct {
    const Workload *work;
    PagedCommand *paged;
    LlamaServer server;
    unsigned request;
    TimedRun *result;
} Running;

static void draw(const Running *running, const char *activity, size_t n_tokens) {
    size_t each = running->work->generated_tokens;
    char label[64];

    snprintf(label, sizeof(label), "%s: %-16s", running->paged ? "expertd" : "Stock", activity);
    progress_draw_count(label, running->request * each + MIN(n_tokens, each), N_REQUESTS * each);
}

static void on_token(size_t n_tokens, void *running) {
    draw(running, "generating", n_tokens);
}

/* Sampling keeps the model out of loops, in which it would use the same few experts again and again. */
static json_object *make_request(const Running *running, json_object *tokens, unsigned request) {
    json_object *body =
        json_tokener_parse("{\"stream\": true, \"ignore_eos\": true, \"cache_prompt\": false, "
                           "\"temperature\": 0.8, \"seed\": 1, \"prompt\": [\"\"]}");
    size_t n = json_object_array_length(tokens), first = request * n / N_REQUESTS;

    /* The empty text in front makes the server begin with the model's start token. */
    for (size_t i = 1; i < running->work->prompt_tokens; i++)
        json_object_array_add(json_object_object_get(body, "prompt"),
                              json_object_get(json_object_array_get_idx(tokens, (first + i - 1) % n)));
    json_add_count(body, "n_predict", running->work->generated_tokens);
    return body;
}

static int read_events(const Running *running, json_object *events) {
    TimedRun *result = running->result;
    json_object *last = NULL;

    for (size_t i = 0; i < json_object_array_length(events); i++) {
        last = json_object_array_get_idx(events, i);

        const char *text = json_object_get_string(json_object_object_get(last, "content"));
        result->text_hash = XXH64(text, text ? strlen(text) : 0, result->text_hash);
    }

    json_object *timings = json_object_object_get(last, "timings");
    double *speeds = result->requests[running->request].speeds;
    speeds[PHASE_PROMPT] = json_object_get_double(json_object_object_get(timings, "prompt_per_second"));
    speeds[PHASE_GENERATION] =
        json_object_get_double(json_object_object_get(timings, "predicted_per_second"));
    return timings ? 0
                   : fail(EIO, "%s did not finish a request: %.300s", running->server.program,
                          json_object_to_json_string(last));
}

static int time_request(Running *running, json_object *tokens) {
    TimedRequest *request = &running->result->requests[running->request];
    RunStats none = {0}, *stats = running->paged ? running->paged->run_stats : &none;
    json_object *events = NULL;

    /* The server is idle, so nothing is being counted. */
    memset(stats->paces, 0, sizeof(stats->paces));
    stats->counters[RUN_HITS] = stats->counters[RUN_MISSES] = stats->counters[RUN_BYTES_READ] =
        stats->counters[RUN_BYTES_UPLOADED] = 0;
    draw(running, "reading a prompt", 0);

    int r = llama_server_ask(&running->server, "/completion", make_request(running, tokens, running->request),
                             on_token, running, &events);
    if (r == 0)
        r = read_events(running, events);
    request->hits = stats->counters[RUN_HITS];
    request->misses = stats->counters[RUN_MISSES];
    request->bytes_read = stats->counters[RUN_BYTES_READ];
    request->bytes_uploaded = stats->counters[RUN_BYTES_UPLOADED];
    json_object_put(events);
    return r;
}

/* Asking for probabilities slows the server down, so it is a request of its own. It goes on from the last
 * one's prompt, and so depends on all that was computed for that. */
static int hash_probabilities(Running *running, json_object *tokens) {
    json_object *body = make_request(running, tokens, N_REQUESTS - 1), *answer = NULL;

    json_object_object_add(body, "stream", json_object_new_boolean(false));
    json_object_object_add(body, "cache_prompt", json_object_new_boolean(true));
    json_add_count(body, "n_predict", MIN(running->work->generated_tokens, COMPARED_TOKENS));
    json_add_count(body, "n_probs", COMPARED_CHOICES);
    draw(running, "comparing", 0);

    int r = llama_server_ask(&running->server, "/completion", body, NULL, NULL, &answer);
    json_object *found = json_object_object_get(answer, "completion_probabilities");
    const char *text = json_object_to_json_string(found);
    if (r == 0 && (!json_object_is_type(found, json_type_array) || !json_object_array_length(found)))
        r = fail(EIO, "%s gave no probabilities", running->server.program);
    running->result->probability_hash = XXH64(text, strlen(text), 0);
    json_object_put(answer);
    return r;
}

static int judge(const Running *running) {
    TimedRun *result = running->result;

    if (!result->requests->hits && !result->requests->misses)
        return fail(ENOTSUP, "nothing was paged; `expertctl doctor -- %s` may say why",
                    text_quote(running->server.program).text);
    for (Phase phase = 0; phase < N_PHASES; phase++)
        result->verdicts[phase] = paged_command_verdict(running->paged, running->server.pid, phase);
    return 0;
}

static int note_build(Running *running) {
    json_object *properties = NULL;
    int r = llama_server_ask(&running->server, "/props", NULL, NULL, NULL, &properties);
    const char *build = json_object_get_string(json_object_object_get(properties, "build_info"));

    text_copy_plain(running->result->build, sizeof(running->result->build), build ? build : "unknown");
    json_object_put(properties);
    return r;
}

static int time_requests(Running *running) {
    json_object *body = json_object_new_object(), *answer = NULL;

    json_object_object_add(body, "content", json_object_new_string(bench_prose));

    int r = llama_server_ask(&running->server, "/tokenize", body, NULL, NULL, &answer);
    json_object *tokens = json_object_object_get(answer, "tokens");
    if (r == 0 && (!json_object_is_type(tokens, json_type_array) || !json_object_array_length(tokens)))
        r = fail(EIO, "%s cannot turn text into this model's tokens", running->server.program);
    for (; r == 0 && running->request < N_REQUESTS; running->request++)
        r = time_request(running, tokens);
    if (r == 0 && running->paged)
        r = judge(running);
    if (r == 0 && running->work->is_compared)
        r = hash_probabilities(running, tokens);
    json_object_put(answer);
    return r;
}

int timed_run(const Workload *work, PagedCommand *paged, TimedRun *ret) {
    Running running = {work, paged, .result = ret};
    uint64_t start = now_ns();

    draw(&running, "loading", 0);

    int r = llama_server_start(&running.server, work->command);
    *ret = (TimedRun){.loading_ns = now_ns() - start};
    if (r == 0)
        r = note_build(&running);
    if (r == 0)
        r = time_requests(&running);
    llama_server_stop(&running.server);
    progress_clear();
    return r;
}
