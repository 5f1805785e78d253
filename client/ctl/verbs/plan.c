#include <errno.h>
#include <inttypes.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/size.h"
#include "client/ctl/model/checkpoint.h"
#include "client/ctl/model/naming.h"
#include "client/ctl/output/json.h"
#include "client/ctl/output/table.h"
#include "client/ctl/verbs/verbs.h"

static const char usage[] =
    "Usage: expertctl plan MODEL [OPTIONS...]\n"
    "\n"
    "Show what a model needs in memory, and what is left for the arena. Needs no daemon.\n"
    "\n"
    "  --memory SIZE  to plan for (default: what is available now)\n"
    "  --context N    tokens, as with llama.cpp's -c (default: the model's)\n"
    "  --json         for programs\n";

typedef struct {
    uint64_t memory, expert_bytes, token_bytes, n_experts;
    Sizing sizing;
} MemoryPlan;

static MemoryPlan make_plan(const Checkpoint *model, uint64_t memory, uint64_t n_tokens) {
    MemoryPlan plan = {.memory = memory, .sizing = checkpoint_sizing(model, n_tokens, memory)};
    uint64_t n_slices = 0;

    for (uint32_t group = 0; group < expertd_catalog_n_groups(model->catalog); group++) {
        uint32_t n_experts = expertd_catalog_n_experts(model->catalog, group);
        uint64_t bytes = 0;

        for (uint32_t expert = 0; expert < n_experts; expert++)
            bytes += checkpoint_expert_bytes(model, group, expert);
        plan.expert_bytes += bytes;
        plan.token_bytes += bytes * MIN(model->top_k, n_experts) / MAX(n_experts, 1);
        plan.n_experts += n_experts;
        n_slices += (uint64_t)n_experts * expertd_catalog_n_parts(model->catalog, group);
    }
    /* Each slice may take two pages more than its length. */
    plan.sizing.arena = MIN(plan.sizing.arena, align_up(plan.expert_bytes + n_slices * 8 * KIB, HUGE_PAGE));
    return plan;
}

static int print_json(const Checkpoint *model, const MemoryPlan *plan) {
    json_object *object = json_object_new_object();

    json_add_text(object, "name", model->name);
    json_add_count(object, "groups", expertd_catalog_n_groups(model->catalog));
    json_add_count(object, "experts", plan->n_experts);
    json_add_count(object, "top_k", model->top_k);
    json_add_count(object, "expert_bytes", plan->expert_bytes);
    json_add_count(object, "dense_bytes", plan->sizing.dense);
    json_add_count(object, "token_bytes", plan->token_bytes);
    json_add_count(object, "memory_bytes", plan->memory);
    json_add_count(object, "kv_cache_bytes", plan->sizing.kv_cache);
    json_object_object_add(object, "kv_cache_known", json_object_new_boolean(!model->safetensors));
    json_add_count(object, "margin_bytes", plan->sizing.margin);
    json_add_count(object, "arena_bytes", plan->sizing.arena);
    return json_print(object);
}

static void print_text(const Checkpoint *model, const MemoryPlan *plan) {
    const Sizing *sizing = &plan->sizing;

    print_field(stdout, "Model", "%s", model->name);
    print_field(stdout, "Experts", "%s, %" PRIu64 " in %u groups", size_format(plan->expert_bytes).text,
                plan->n_experts, expertd_catalog_n_groups(model->catalog));
    print_field(stdout, "Dense", "%s", size_format(sizing->dense).text);
    if (model->top_k)
        print_field(stdout, "A token", "%s of experts, at top-%u", size_format(plan->token_bytes).text,
                    model->top_k);
    if (model->safetensors)
        print_field(stdout, "Memory",
                    "%s, with %s to spare; the KV cache depends on the engine, and is not counted",
                    size_format(plan->memory).text, size_format(sizing->margin).text);
    else
        print_field(stdout, "Memory", "%s, with %s for the KV cache and %s to spare",
                    size_format(plan->memory).text, size_format(sizing->kv_cache).text,
                    size_format(sizing->margin).text);
    print_field(
        stdout, "Arena", "%s%" PRIu64 "M%s, which holds %s of the experts", style(STYLE_GOOD),
        sizing->arena / MIB, style(STYLE_PLAIN),
        figure_share((double)MIN(sizing->arena, plan->expert_bytes), (double)plan->expert_bytes).text);
    if (sizing->dense + sizing->arena > plan->memory)
        print_field(stdout, "Warning", "the dense weights leave no room; it will be very slow");
    else if (sizing->arena < plan->token_bytes)
        print_field(stdout, "Warning", "that is less than one token needs; expect the disk's speed");
}

int verb_plan(int argc, char **argv) {
    enum { MEMORY, CONTEXT, JSON, HELP };
    Option options[] = {{"memory", true}, {"context", true}, {"json"}, {"help"}};
    int first = options_parse_all(argc, argv, options, N_ELEMENTS(options), 1);
    MemorySummary here = memory_read("");
    uint64_t memory = here.available, n_tokens = 0;
    Checkpoint model = {0};
    char path[PATH_MAX];

    if (first >= 0 && options[MEMORY].value && size_parse(options[MEMORY].value, here.total, &memory) < 0)
        first = fail(EINVAL, "--memory: %s", error_text());
    if (first >= 0 && option_count(&options[CONTEXT], 1, UINT32_MAX, &n_tokens) < 0)
        first = -EINVAL;

    int status = check_usage(first, &options[HELP], usage);
    if (status != KEEP_GOING)
        return status;

    int r = naming_find_file(argv[first], path);
    if (r == 0)
        r = checkpoint_open(&model, path);
    if (r == 0) {
        MemoryPlan plan = make_plan(&model, memory, n_tokens);

        if (options[JSON].value)
            r = print_json(&model, &plan);
        else
            print_text(&model, &plan);
    }
    checkpoint_close(&model);
    return conclude(r);
}
