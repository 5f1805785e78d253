#include "client/ctl/bench/benchmark.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/utsname.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/size.h"
#include "base/text.h"
#include "client/ctl/bench/llama_server.h"
#include "client/ctl/output/console.h"
#include "client/ctl/output/json.h"
#include "client/flags/command.h"

/* Ordinary text on several subjects. A model routes random tokens far less steadily than it routes language.
 */
static const char bench_prose[] =
    "The village stood where the river left the hills, and for three hundred years it had lived on what"
    " the water brought. In spring the snow melted, the fields along the bank went under, and the "
    "farmers waited on the high road until the flood had laid down its silt. Nobody thought of this as "
    "a disaster. It was simply the first month of the working year, and the children were taught to row"
    " before they were taught to read. Then a dam was built upstream, the floods stopped, and within a "
    "generation the soil had grown so poor that most families had left for the coast.\n\n"
    "To make a good loaf you need only flour, water, salt and time. Mix five hundred grams of flour "
    "with three hundred and fifty of warm water, and let it rest for half an hour. Add the salt and a "
    "little yeast, fold the dough over itself a few times, and leave it in a cool place overnight. In "
    "the morning, shape it gently so that the bubbles stay in, and bake it in a covered pot in the "
    "hottest oven that you have. Take the lid off after twenty minutes. The crust should be darker than"
    " seems wise.\n\n"
    "A hash table finds a record by computing its position from its key. When two keys land in the same"
    " place, the table must either keep a list there or try the next free slot. The second way is "
    "usually faster, because neighbouring slots share a line of the processor's cache, but it slows "
    "down sharply as the table fills. In C, the search looks like this:\n\n"
    "for (size_t i = hash(key) % size; slots[i].used; i = (i + 1) % size)\n"
    "    if (strcmp(slots[i].key, key) == 0)\n"
    "        return &slots[i];\n\n"
    "What happens if every slot is in use and the key is absent? The loop never ends, so the table has "
    "to grow before that.\n\n"
    "Why is the sky blue, while clouds are white? Sunlight is a mixture of all colours. The molecules "
    "of the air are far smaller than its wavelength, and such small things scatter short waves much "
    "more strongly than long ones: halve the wavelength, and sixteen times as much is scattered. So "
    "blue light reaches us from every direction. The droplets in a cloud are larger than the "
    "wavelength, and they scatter all colours alike. At sunset the light has crossed so much air that "
    "little blue is left in it, and the same clouds turn orange.\n\n"
    "Dear tenant, thank you for your letter about the heating. I am sorry that the flat has been cold "
    "since the start of the month. An engineer will come on Thursday between eight and noon to replace "
    "the pump, and she will need to get into the cellar as well as the kitchen. If that time does not "
    "suit you, please tell me by tomorrow evening. I will take a week's rent off your next payment, and"
    " I will also pay for the electricity that the portable heater has used. Please keep the receipt.\n\n"
    "A train leaves the station at nine and travels at eighty kilometres an hour. A second one follows "
    "it at half past nine, at a hundred. When does it catch up? By half past nine the first train is "
    "forty kilometres ahead, and the gap closes by twenty kilometres in each hour. So the two meet two "
    "hours later, at half past eleven, two hundred kilometres down the line. Many problems of this kind"
    " become easy once you think about the difference between two quantities, and not about each of "
    "them.\n\n"
    "She had not meant to stay past the autumn, but the last ferry had gone, and the keeper of the "
    "lighthouse needed someone who could mend a radio. They spoke little. He played chess against "
    "himself and lost, he said, about half of the time. One night in January the lamp went out in a "
    "storm, and they took turns on the gallery with a lantern until dawn, although neither believed "
    "that any ship was near. In April a letter came from a captain whom they had never met. It began "
    "with these words:\n\n"
    "When a central bank raises its interest rate, borrowing becomes dearer, and firms put off "
    "investments that they would otherwise have made. Households with mortgages have less to spend, "
    "demand falls, and prices rise more slowly. The trouble is that all this takes a year or two, so "
    "the bank must act on a forecast. If it waits until inflation is plain to everyone, it is too late."
    " If it acts early and is right, it will seem to have caused hardship for no reason.\n\n";

/* A few are enough, since each probability depends on all of its token's logits. */
#define COMPARED_TOKENS 8
#define COMPARED_CHOICES 32

typedef struct {
    const Workload *work;
    PagedCommand *paged;
    LlamaServer server;
    unsigned request;
    TimedRun *result;
} RunInProgress;

static void draw(const RunInProgress *running, const char *activity, size_t n_tokens) {
    size_t each = running->work->generated_tokens;
    char label[64];

    snprintf(label, sizeof(label), "%s: %-16s", running->paged ? "expertd" : "Stock", activity);
    progress_draw_count(label, running->request * each + MIN(n_tokens, each), N_REQUESTS * each);
}

static void on_token(size_t n_tokens, void *running) {
    draw(running, "generating", n_tokens);
}

/* Sampling keeps the model out of loops, in which it would use the same few experts again and again. */
static json_object *make_request(const RunInProgress *running, json_object *tokens, unsigned request) {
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

static int read_events(const RunInProgress *running, json_object *events) {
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

static int time_request(RunInProgress *running, json_object *tokens) {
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
static int hash_probabilities(RunInProgress *running, json_object *tokens) {
    json_object *body = make_request(running, tokens, N_REQUESTS - 1), *answer = NULL;

    json_add_bool(body, "stream", false);
    json_add_bool(body, "cache_prompt", true);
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

static int take_verdicts(const RunInProgress *running) {
    TimedRun *result = running->result;

    if (!result->requests->hits && !result->requests->misses)
        return fail(ENOTSUP, "nothing was paged; `expertctl doctor -- %s` may say why",
                    text_quote(running->server.program).text);
    for (Phase phase = 0; phase < N_PHASES; phase++)
        result->verdicts[phase] = paged_command_verdict(running->paged, running->server.pid, phase);
    return 0;
}

static int note_build(RunInProgress *running) {
    json_object *properties = NULL;
    int r = llama_server_ask(&running->server, "/props", NULL, NULL, NULL, &properties);
    const char *build = json_object_get_string(json_object_object_get(properties, "build_info"));

    text_copy_plain(running->result->build, sizeof(running->result->build), build ? build : "unknown");
    json_object_put(properties);
    return r;
}

static int time_requests(RunInProgress *running) {
    json_object *body = json_object_new_object(), *answer = NULL;

    json_object_object_add(body, "content", json_object_new_string(bench_prose));

    int r = llama_server_ask(&running->server, "/tokenize", body, NULL, NULL, &answer);
    json_object *tokens = json_object_object_get(answer, "tokens");
    if (r == 0 && (!json_object_is_type(tokens, json_type_array) || !json_object_array_length(tokens)))
        r = fail(EIO, "%s cannot turn text into this model's tokens", running->server.program);
    for (; r == 0 && running->request < N_REQUESTS; running->request++)
        r = time_request(running, tokens);
    if (r == 0 && running->paged)
        r = take_verdicts(running);
    if (r == 0 && running->work->is_compared)
        r = hash_probabilities(running, tokens);
    json_object_put(answer);
    return r;
}

int timed_run(const Workload *work, PagedCommand *paged, TimedRun *ret) {
    RunInProgress running = {work, paged, .result = ret};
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

/* The program, -m and the model come first. Their paths are left out, since the output is meant to be shared.
 */
#define FIRST_FLAG 3

static const char *const phase_names[] = {"generation", "prompt"};

typedef struct {
    char processor[128], flags[1024];
    struct utsname system;
    MemorySummary memory;
} BenchHost;

static BenchHost describe_host(const BenchResults *results) {
    BenchHost host = {.memory = memory_read("")};
    FILE *processors = fopen("/proc/cpuinfo", "re");
    char line[256];

    uname(&host.system);
    snprintf(host.processor, sizeof(host.processor), "%s", host.system.machine);
    while (processors && fgets(line, sizeof(line), processors) &&
           sscanf(line, "model name : %127[^\n]", host.processor) != 1)
        continue;
    if (processors)
        fclose(processors);
    for (char **flag = results->work.command + FIRST_FLAG; *flag; flag++) {
        size_t length = strlen(host.flags);

        snprintf(host.flags + length, sizeof(host.flags) - length, "%s%s", length ? " " : "",
                 flag_is_one_of(flag[-1], "--api-key") ? "..." : *flag);
    }
    return host;
}

static json_object *run_json(const TimedRun *run, bool is_paged) {
    json_object *object = json_object_new_object(), *requests = json_object_new_array();

    json_add_real(object, "loading_seconds", (double)run->loading_ns / SECOND);
    for (const TimedRequest *request = run->requests; request < run->requests + N_REQUESTS; request++) {
        json_object *each = json_object_new_object();

        json_add_real(each, "prompt_speed", request->speeds[PHASE_PROMPT]);
        json_add_real(each, "generation_speed", request->speeds[PHASE_GENERATION]);
        if (is_paged) {
            json_add_count(each, "hits", request->hits);
            json_add_count(each, "misses", request->misses);
            json_add_count(each, "bytes_read", request->bytes_read);
            json_add_count(each, "bytes_uploaded", request->bytes_uploaded);
        }
        json_object_array_add(requests, each);
    }
    json_object_object_add(object, "requests", requests);
    return object;
}

static bool has_same_text(const BenchResults *results) {
    return results->stock.text_hash == results->paged.text_hash;
}

static bool has_same_logits(const BenchResults *results) {
    return has_same_text(results) && results->stock.probability_hash == results->paged.probability_hash;
}

static int print_json(const BenchResults *results, const BenchHost *host) {
    json_object *object = json_object_new_object(), *verdicts = json_object_new_object();

    json_add_text(object, "version", EXPERTD_VERSION);
    json_add_text(object, "llama_build", results->paged.build);
    json_add_text(object, "kernel", host->system.release);
    json_add_text(object, "processor", host->processor);
    json_add_count(object, "cores", results->machine.n_cores);
    json_add_count(object, "memory_bytes", host->memory.total);
    json_add_count(object, "memory_speed", results->machine.memory_speed);
    json_add_count(object, "disk_speed", results->machine.disk_speed);
    json_add_text(object, "model", results->model.name);
    json_add_count(object, "expert_bytes", results->model.expert_bytes);
    json_add_count(object, "dense_bytes", results->model.dense_bytes);
    json_add_count(object, "arena_bytes", results->arena_bytes);
    json_add_text(object, "flags", host->flags);
    json_add_count(object, "prompt_tokens", results->work.prompt_tokens);
    json_add_count(object, "generated_tokens", results->work.generated_tokens);
    json_object_object_add(object, "expertd", run_json(&results->paged, true));
    json_object_object_add(object, "stock",
                           results->work.is_compared ? run_json(&results->stock, false) : NULL);
    json_object_object_add(object, "same_text",
                           results->work.is_compared ? json_object_new_boolean(has_same_text(results))
                                                     : NULL);
    json_object_object_add(object, "same_logits",
                           results->work.is_compared ? json_object_new_boolean(has_same_logits(results))
                                                     : NULL);
    for (Phase phase = 0; phase < N_PHASES; phase++)
        json_object_object_add(verdicts, phase_names[phase], verdict_json(&results->paged.verdicts[phase]));
    json_object_object_add(object, "verdicts", verdicts);
    return json_print(object);
}

/* `base` is stock's run, or NULL. */
static void add_rows(Table *table, const char *name, const TimedRun *run, const TimedRun *base) {
    for (size_t i = 0; i < N_REQUESTS; i++) {
        const TimedRequest *request = &run->requests[i];

        table_add(table, "%s", name);
        table_add(table, "%s", i ? "second" : "first");
        table_add(table, "%s", i ? "-" : figure_duration(run->loading_ns).text);
        for (int phase = PHASE_PROMPT; phase >= PHASE_GENERATION; phase--)
            if (base && base->requests[i].speeds[phase] > 0)
                table_add(table, "%s (%.2fx)", speed_format(request->speeds[phase]).text,
                          request->speeds[phase] / base->requests[i].speeds[phase]);
            else
                table_add(table, "%s", speed_format(request->speeds[phase]).text);
        table_add(table, "%s",
                  figure_share((double)request->hits, (double)(request->hits + request->misses)).text);
        table_add(table, "%s", request->hits + request->misses ? size_format(request->bytes_read).text : "-");
    }
}

static int print_text(const BenchResults *results, const BenchHost *host) {
    const ModelSummary *model = &results->model;
    Table table;

    print_field(stdout, "Versions", "expertd " EXPERTD_VERSION ", llama.cpp %s, Linux %s",
                results->paged.build, host->system.release);
    print_field(stdout, "Processor", "%s, %" PRIu64 " cores", host->processor, results->machine.n_cores);
    print_field(stdout, "Memory", "%s at %s/s, with an arena of %s", size_format(host->memory.total).text,
                size_format(results->machine.memory_speed).text, size_format(results->arena_bytes).text);
    print_field(stdout, "Disk", "%s/s", size_format(results->machine.disk_speed).text);
    print_field(stdout, "Model", "%s, with %s of experts and %s of dense weights", model->name,
                size_format(model->expert_bytes).text, size_format(model->dense_bytes).text);
    print_field(stdout, "Requests", "%" PRIu64 " prompt tokens and %" PRIu64 " generated, with %s",
                results->work.prompt_tokens, results->work.generated_tokens, host->flags);
    putchar('\n');
    table_init(&table, "RUN\tREQUEST\t>LOADING\t>PROMPT TOKENS/S\t>GENERATED TOKENS/S\t>HITS\t>READ");
    if (results->work.is_compared)
        add_rows(&table, "stock", &results->stock, NULL);
    add_rows(&table, "expertd", &results->paged, results->work.is_compared ? &results->stock : NULL);

    int r = table_print(&table, stdout);
    putchar('\n');
    if (results->paged.requests[N_REQUESTS - 1].bytes_uploaded)
        print_field(stdout, "Uploaded", "%s in the second request",
                    size_format(results->paged.requests[N_REQUESTS - 1].bytes_uploaded).text);
    if (results->work.is_compared) {
        print_field(stdout, "Text", "%s stock's", has_same_text(results) ? "the same as" : "not the same as");
        print_field(stdout, "Logits", "%s stock's",
                    has_same_logits(results) ? "the same as" : "not the same as");
    }
    for (Phase phase = 0; phase < N_PHASES; phase++)
        if (results->paged.verdicts[phase].limit)
            print_field(stdout, "Verdict", "%s", results->paged.verdicts[phase].text);
    return r;
}

int results_print(const BenchResults *results, bool json) {
    BenchHost host = describe_host(results);

    return json ? print_json(results, &host) : print_text(results, &host);
}
