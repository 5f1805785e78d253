#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/size.h"
#include "client/ctl/hub/repository.h"
#include "client/ctl/model/naming.h"
#include "client/ctl/output/json.h"
#include "client/ctl/output/progress.h"
#include "client/ctl/output/table.h"
#include "client/ctl/plan/sizing.h"
#include "client/ctl/verbs/verbs.h"

#define MOST_SEQUENCES 256

static const char usage[] =
    "Usage: expertctl plan MODEL [OPTIONS...]\n"
    "\n"
    "Show whether a model fits in memory, and what is left for the arena. It reads only\n"
    "headers, so MODEL may also be an unfinished download, a URL, or a Hugging Face\n"
    "OWNER/NAME:QUANT. Without :QUANT, it compares all that the repository has.\n"
    "\n"
    "  --memory SIZE        to plan for (default: what is available now)\n"
    "  --context N          tokens, as with llama.cpp's -c (default: the model's, if it fits well)\n"
    "  --cache-type-k TYPE  as in llama.cpp, such as q8_0 (default: f16)\n"
    "  --cache-type-v TYPE  the same for the values\n"
    "  --parallel N         as in llama.cpp: sequences that divide the context (default: 1)\n"
    "  --json               for programs\n";

typedef struct {
    SizingRequest request;
    bool json;
    Http http;
} Planning;

typedef struct {
    Outline model;
    Sizing sizing;
} MemoryPlan;

static json_object *describe(const MemoryPlan *plan, uint64_t memory) {
    const Outline *model = &plan->model;
    const Sizing *sizing = &plan->sizing;
    json_object *object = json_object_new_object();

    json_add_text(object, "name", model->name);
    json_add_count(object, "groups", model->n_groups);
    json_add_count(object, "experts", model->n_experts);
    json_add_count(object, "top_k", model->top_k);
    json_add_count(object, "file_bytes", model->file_bytes);
    json_add_count(object, "expert_bytes", model->expert_bytes);
    json_add_count(object, "dense_bytes", model->dense_bytes);
    json_add_count(object, "token_bytes", model->token_bytes);
    json_add_count(object, "memory_bytes", memory);
    json_add_count(object, "context", sizing->n_tokens);
    json_add_count(object, "kv_cache_bytes", sizing->kv_cache);
    json_object_object_add(object, "kv_cache_known",
                           json_object_new_boolean(sizing->n_tokens && !sizing->is_kv_rough));
    json_add_count(object, "state_bytes", sizing->state);
    json_add_count(object, "margin_bytes", sizing->margin);
    json_add_count(object, "arena_bytes", sizing->arena);
    json_object_object_add(object, "fits", json_object_new_boolean(sizing->fits));
    json_add_count(object, "largest_context", sizing->largest_context);
    return object;
}

static Figure share_held(const MemoryPlan *plan) {
    return figure_share((double)MIN(plan->sizing.arena, plan->model.expert_bytes),
                        (double)plan->model.expert_bytes);
}

static void print_verdict(const MemoryPlan *plan) {
    const Sizing *sizing = &plan->sizing;

    if (!sizing->fits) {
        print_field(stdout, "Fits", "%sNo%s, it needs %s", style(STYLE_BAD), style(STYLE_PLAIN),
                    size_format(sizing->needed).text);
        if (sizing->largest_context)
            print_field(stdout, "Advice", "the largest context that fits is -c %" PRIu64,
                        sizing->largest_context);
        else
            print_field(
                stdout, "Advice",
                "the dense weights leave no room; choose a smaller quantisation, or put them on a GPU");
        return;
    }
    print_field(stdout, "Arena", "%" PRIu64 "M, which holds %s of the experts", sizing->arena / MIB,
                share_held(plan).text);
    if (sizing->is_shortened)
        print_field(stdout, "Fits",
                    "%sYes%s, with -c %" PRIu64 "; at most -c %" PRIu64 ", which leaves less for the arena",
                    style(STYLE_GOOD), style(STYLE_PLAIN), sizing->n_tokens, sizing->largest_context);
    else
        print_field(stdout, "Fits", "%sYes%s", style(STYLE_GOOD), style(STYLE_PLAIN));
    if (sizing->arena < plan->model.token_bytes)
        print_field(stdout, "Warning", "the arena is less than one token needs; expect the disk's speed");
}

static void print_text(const MemoryPlan *plan, uint64_t memory) {
    const Outline *model = &plan->model;
    const Sizing *sizing = &plan->sizing;

    print_field(stdout, "Model", "%s, %s", model->name, size_format(model->file_bytes).text);
    print_field(stdout, "Experts", "%s, %" PRIu64 " in %u groups", size_format(model->expert_bytes).text,
                model->n_experts, model->n_groups);
    print_field(stdout, "Dense", "%s", size_format(model->dense_bytes).text);
    if (model->top_k)
        print_field(stdout, "A token", "%s of experts, at top-%u", size_format(model->token_bytes).text,
                    model->top_k);
    if (sizing->n_tokens)
        print_field(stdout, "Context", "%s of KV cache, for %" PRIu64 " tokens",
                    size_format(sizing->kv_cache).text, sizing->n_tokens);
    else
        print_field(stdout, "Context", "the KV cache depends on the engine, and is not counted");
    if (sizing->is_kv_rough)
        print_field(stdout, "Warning", "that is only a rough figure for this architecture");
    if (sizing->state)
        print_field(stdout, "State", "%s, of recurrent layers", size_format(sizing->state).text);
    print_field(stdout, "Memory", "%s, with %s to spare", size_format(memory).text,
                size_format(sizing->margin).text);
    print_verdict(plan);
}

/* The plan keeps none of the model's headers. */
static int make_plan(Planning *planning, const char *path_or_url, MemoryPlan *ret) {
    int r = outline_read(&ret->model, &planning->http, path_or_url);

    if (r == 0)
        ret->sizing = sizing_for(&ret->model, &planning->request);
    outline_close(&ret->model);
    return r;
}

static int plan_one(Planning *planning, const char *path_or_url) {
    MemoryPlan plan;
    int r = make_plan(planning, path_or_url, &plan);

    if (r < 0)
        return r;
    if (plan.model.missing_bytes)
        say("%s is truncated or still being downloaded: %s of it are missing", path_or_url,
            size_format(plan.model.missing_bytes).text);
    if (planning->json)
        return json_print(describe(&plan, planning->request.memory));
    print_text(&plan, planning->request.memory);
    return 0;
}

static int compare_sizes(const void *left, const void *right) {
    const Outline *a = &((const MemoryPlan *)left)->model, *b = &((const MemoryPlan *)right)->model;

    return a->file_bytes != b->file_bytes ? (a->file_bytes < b->file_bytes ? -1 : 1)
                                          : strcmp(a->name, b->name);
}

static int print_comparison(const Planning *planning, const MemoryPlan *plans, size_t n) {
    Table table;

    if (planning->json) {
        json_object *array = json_object_new_array();

        for (size_t i = 0; i < n; i++)
            json_object_array_add(array, describe(&plans[i], planning->request.memory));
        return json_print(array);
    }
    printf("In %s of memory:\n\n", size_format(planning->request.memory).text);
    table_init(&table, "MODEL\t>DOWNLOAD\t>DENSE\t>A TOKEN\t>CONTEXT\t>ARENA\t>HOLDS\tFITS");
    for (const MemoryPlan *plan = plans; plan < plans + n; plan++) {
        const Sizing *sizing = &plan->sizing;

        table_add(&table, "%s", plan->model.name);
        table_add(&table, "%s", size_format(plan->model.file_bytes).text);
        table_add(&table, "%s", size_format(plan->model.dense_bytes).text);
        table_add(&table, "%s", size_format(plan->model.token_bytes).text);
        table_add(&table, "%" PRIu64, sizing->n_tokens);
        table_add(&table, "%s", sizing->fits ? size_format(sizing->arena).text : "-");
        table_add(&table, "%s", sizing->fits ? share_held(plan).text : "-");
        if (sizing->fits || !sizing->largest_context)
            table_add(&table, "%s", sizing->fits ? "yes" : "no");
        else
            table_add(&table, "only with -c %" PRIu64, sizing->largest_context);
    }
    return table_print(&table, stdout);
}

/* One damaged file does not hide the others. A refusal or a lost connection would only repeat itself. */
static int compare(Planning *planning, const RepositoryModels *models) {
    MemoryPlan *plans = calloc(models->n_urls, sizeof(*plans));
    size_t n = 0;
    int r = plans ? 0 : fail_no_memory();

    for (size_t i = 0; r == 0 && i < models->n_urls; i++) {
        progress_draw_count("Reading headers", i, models->n_urls);
        r = make_plan(planning, models->urls[i], &plans[n]);
        progress_clear();
        n += r == 0;
        if (r < 0 && r != -EACCES && r != -EAGAIN && r != -ENETUNREACH && (n || i + 1 < models->n_urls)) {
            say("%s", error_text());
            r = 0;
        }
    }
    if (r == 0) {
        qsort(plans, n, sizeof(*plans), compare_sizes);
        r = print_comparison(planning, plans, n);
    }
    free(plans);
    return r;
}

static int plan_repository(Planning *planning, const char *name) {
    RepositoryModels models;
    int r = repository_list(&planning->http, name, &models);

    if (r == 0)
        r = strchr(name, ':') ? plan_one(planning, models.urls[0]) : compare(planning, &models);
    repository_models_free(&models);
    return r;
}

static int plan(Planning *planning, const char *model) {
    char path[PATH_MAX];

    if (http_is_url(model))
        return plan_one(planning, model);

    /* Ollama's names have a repository's form, so what is on this machine comes first. */
    int r = naming_find_file(model, path);
    if (repository_is_named_by(model) && (r == -ENOENT || !naming_is_name(model)))
        return plan_repository(planning, model);
    return r < 0 ? r : plan_one(planning, path);
}

int verb_plan(int argc, char **argv) {
    enum { MEMORY, CONTEXT, KEYS, VALUES, PARALLEL, JSON, HELP };
    Option options[] = {{"memory", true},
                        {"context", true},
                        {"cache-type-k", true},
                        {"cache-type-v", true},
                        {"parallel", true},
                        {"json"},
                        {"help"}};
    int first = options_parse_all(argc, argv, options, N_ELEMENTS(options), 1);
    MemorySummary here = memory_read("");
    Planning planning = {{here.available, .cache.n_sequences = 1}, options[JSON].value};
    SizingRequest *request = &planning.request;

    if (first >= 0 && options[MEMORY].value &&
        size_parse(options[MEMORY].value, here.total, &request->memory) < 0)
        first = fail(EINVAL, "--memory: %s", error_text());
    if (first >= 0 && (option_count(&options[CONTEXT], 1, UINT32_MAX, &request->n_tokens) < 0 ||
                       option_count(&options[PARALLEL], 1, MOST_SEQUENCES, &request->cache.n_sequences) < 0 ||
                       cache_type_parse(options[KEYS].value, &request->cache.key_type) < 0 ||
                       cache_type_parse(options[VALUES].value, &request->cache.value_type) < 0))
        first = -EINVAL;

    int status = check_usage(first, &options[HELP], usage);
    if (status != KEEP_GOING)
        return status;

    int r = plan(&planning, argv[first]);
    http_close(&planning.http);
    return conclude(r);
}
