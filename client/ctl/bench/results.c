#include "client/ctl/bench/results.h"

#include <inttypes.h>
#include <string.h>
#include <sys/utsname.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/size.h"
#include "client/ctl/output/json.h"
#include "client/ctl/output/overview.h"
#include "client/ctl/output/table.h"
#include "client/flags/command.h"

/* The program, -m and the model come first. Their paths are left out, since the output is meant to be shared.
 */
#define FIRST_FLAG 3

static const char *const phase_names[] = {"generation", "prompt"};

typedef struct {
    char processor[128], flags[1024];
    struct utsname system;
    MemorySummary memory;
} Setting;

static Setting describe_setting(const BenchResults *results) {
    Setting setting = {.memory = memory_read("")};
    FILE *processors = fopen("/proc/cpuinfo", "re");
    char line[256];

    uname(&setting.system);
    snprintf(setting.processor, sizeof(setting.processor), "%s", setting.system.machine);
    while (processors && fgets(line, sizeof(line), processors) &&
           sscanf(line, "model name : %127[^\n]", setting.processor) != 1)
        continue;
    if (processors)
        fclose(processors);
    for (char **flag = results->work.command + FIRST_FLAG; *flag; flag++) {
        size_t length = strlen(setting.flags);

        snprintf(setting.flags + length, sizeof(setting.flags) - length, "%s%s", length ? " " : "",
                 flag_is_one_of(flag[-1], "--api-key") ? "..." : *flag);
    }
    return setting;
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

static int print_json(const BenchResults *results, const Setting *setting) {
    json_object *object = json_object_new_object(), *verdicts = json_object_new_object();

    json_add_text(object, "version", EXPERTD_VERSION);
    json_add_text(object, "llama_build", results->paged.build);
    json_add_text(object, "kernel", setting->system.release);
    json_add_text(object, "processor", setting->processor);
    json_add_count(object, "cores", results->machine.n_cores);
    json_add_count(object, "memory_bytes", setting->memory.total);
    json_add_count(object, "memory_speed", results->machine.memory_speed);
    json_add_count(object, "disk_speed", results->machine.disk_speed);
    json_add_text(object, "model", results->model.name);
    json_add_count(object, "expert_bytes", results->model.expert_bytes);
    json_add_count(object, "dense_bytes", results->model.dense_bytes);
    json_add_count(object, "arena_bytes", results->arena_bytes);
    json_add_text(object, "flags", setting->flags);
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
        json_object_object_add(verdicts, phase_names[phase],
                               overview_verdict_json(&results->paged.verdicts[phase]));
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

static int print_text(const BenchResults *results, const Setting *setting) {
    const Outline *model = &results->model;
    Table table;

    print_field(stdout, "Versions", "expertd " EXPERTD_VERSION ", llama.cpp %s, Linux %s",
                results->paged.build, setting->system.release);
    print_field(stdout, "Processor", "%s, %" PRIu64 " cores", setting->processor, results->machine.n_cores);
    print_field(stdout, "Memory", "%s at %s/s, with an arena of %s", size_format(setting->memory.total).text,
                size_format(results->machine.memory_speed).text, size_format(results->arena_bytes).text);
    print_field(stdout, "Disk", "%s/s", size_format(results->machine.disk_speed).text);
    print_field(stdout, "Model", "%s, with %s of experts and %s of dense weights", model->name,
                size_format(model->expert_bytes).text, size_format(model->dense_bytes).text);
    print_field(stdout, "Requests", "%" PRIu64 " prompt tokens and %" PRIu64 " generated, with %s",
                results->work.prompt_tokens, results->work.generated_tokens, setting->flags);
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
    Setting setting = describe_setting(results);

    return json ? print_json(results, &setting) : print_text(results, &setting);
}
