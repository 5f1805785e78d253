#include "client/ctl/plan/plan.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/size.h"
#include "client/ctl/output/console.h"
#include "client/ctl/output/json.h"
#include "client/ctl/remote/remote.h"
#include "client/flags/tuned_command.h"
#include "proto/pace.h"

/* A running daemon may have filled all free memory, and its arena is part of the plan. */
uint64_t plan_default_memory(void) {
    uint64_t available = memory_read("").available;
    Wire__ToClient *answer = NULL;
    Remote remote;

    if (remote_open(&remote) == 0 && memory_is_shared_with(remote.pid) && remote_stats(&remote, &answer) == 0)
        available += answer->stats->committed_bytes;
    wire__to_client__free_unpacked(answer, NULL);
    remote_close(&remote);
    return available;
}

static int predict(Planner *planner, ModelPlan *plan) {
    const ModelSummary *model = &plan->model;
    ModelSizes sizes = model_summary_sizes(model);
    uint32_t batch = (uint32_t)plan->tuning.values[SETTING_UBATCH];
    MissCurve misses;
    int r = miss_curve_read(&misses, model, planner->profile);

    if (r < 0)
        return r;
    /* Whether the model fits is still worth knowing. */
    if (machine_measure(&planner->machine, model_summary_largest_file(model)) < 0) {
        say("no speed is predicted: %s; --disk-speed spares the measurement", error_text());
        planner->predicts = false;
    } else {
        SizingRequest doubled = {2 * planner->request.memory, plan->sizing.n_tokens,
                                 2 * planner->request.arena, planner->request.cache};

        plan->has_speed = true;
        plan->has_profile = misses.uses;
        plan->speed = speed_predict(model, &planner->machine, &misses, plan->sizing.arena, batch);
        plan->with_twice_the_memory =
            speed_predict(model, &planner->machine, &misses, sizing_for(&sizes, &doubled).arena, batch);

        Machine mirrored = planner->machine;
        mirrored.disk_speed *= 2;
        plan->with_second_drive = speed_predict(model, &mirrored, &misses, plan->sizing.arena, batch);
    }
    miss_curve_deinit(&misses);
    return 0;
}

int plan_make(Planner *planner, const char *path_or_url, ModelPlan *ret) {
    *ret = (ModelPlan){0};

    int r = model_summary_read(&ret->model, &planner->http, path_or_url);
    ModelSizes sizes = model_summary_sizes(&ret->model);
    if (r == 0)
        ret->sizing = sizing_for(&sizes, &planner->request);
    ret->sizing.fits &= !*ret->model.excess;
    if (r == 0 && ret->sizing.fits && ret->model.gguf.n_shards) {
        TuningRequest request = tuning_default_request(planner->request);

        request.sizing.memory = planner->memory_limit;
        request.sizing.cache.n_sequences = planner->n_slots;
        request.sizing.n_tokens = ret->sizing.n_tokens;
        ret->tuning = tuning_for(&sizes, &request);
    }
    if (r == 0 && planner->predicts && ret->sizing.fits && ret->model.gguf.n_shards && ret->model.top_k)
        r = predict(planner, ret);
    model_summary_close(&ret->model);
    return r;
}

static const char *const limit_names[] = {"disk", "memory bandwidth", "cores"};

static void add_range(json_object *object, const char *key, double speed) {
    json_object *range = json_object_new_object();

    json_add_real(range, "low", speed / SPEED_SPREAD);
    json_add_real(range, "high", speed * SPEED_SPREAD);
    json_object_object_add(object, key, range);
}

static json_object *describe_speed(const Machine *machine, const ModelPlan *plan) {
    json_object *object = json_object_new_object();

    add_range(object, "generation", plan->speed.generation);
    add_range(object, "prompt", plan->speed.prompt);
    json_add_real(object, "hit_rate", 1 - plan->speed.miss_rate);
    json_add_bool(object, "from_profile", plan->has_profile);
    json_add_text(object, "limited_by", limit_names[plan->speed.limit]);
    json_add_real(object, "gain_twice_the_memory",
                  plan->with_twice_the_memory.generation / plan->speed.generation);
    json_add_real(object, "gain_second_drive", plan->with_second_drive.generation / plan->speed.generation);
    json_add_bool(object, "disturbed", machine_disturbance(machine) != NULL);
    json_add_count(object, "cores", machine->n_cores);
    json_add_count(object, "disk_speed", machine->disk_speed);
    json_add_count(object, "memory_speed", machine->memory_speed);
    return object;
}

static Figure figure_range(double speed) {
    Figure range;

    snprintf(range.text, sizeof(range.text), "%.11s-%.11s", speed_format(speed / SPEED_SPREAD).text,
             speed_format(speed * SPEED_SPREAD).text);
    return range;
}

static void print_speed(const Machine *machine, const ModelPlan *plan) {
    const Speed *speed = &plan->speed;

    print_field(stdout, "Machine", "%" PRIu64 " cores, memory at %s/s, a disk at %s/s", machine->n_cores,
                size_format(machine->memory_speed).text, size_format(machine->disk_speed).text);
    print_field(stdout, "Hits", "about %.0f%%, %s", 100 * (1 - speed->miss_rate),
                plan->has_profile ? "by this model's profile" : "if it routes as most models do");
    print_field(stdout, "Speed",
                "%s tokens/s generating from a short context, and %s on a prompt of %d tokens",
                figure_range(speed->generation).text, figure_range(speed->prompt).text, PROMPT_TOKENS);
    if (speed->miss_rate == 0)
        print_field(stdout, "Verdict", "limited by the %s; more memory or a second drive would not help",
                    limit_names[speed->limit]);
    else
        print_field(
            stdout, "Verdict",
            "limited by the %s; twice the memory would generate %.1fx as fast, and a second drive %.1fx",
            limit_names[speed->limit], plan->with_twice_the_memory.generation / speed->generation,
            plan->with_second_drive.generation / speed->generation);
}

static json_object *describe(const Planner *planner, const ModelPlan *plan) {
    const ModelSummary *model = &plan->model;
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
    json_add_count(object, "memory_bytes", planner->request.memory);
    json_add_count(object, "context", sizing->n_tokens);
    json_add_count(object, "kv_cache_bytes", sizing->kv_cache);
    json_add_bool(object, "kv_cache_known", sizing->n_tokens && !sizing->is_kv_rough);
    json_add_count(object, "state_bytes", sizing->state);
    json_add_count(object, "margin_bytes", sizing->margin);
    json_add_count(object, "arena_bytes", sizing->arena);
    json_add_bool(object, "fits", sizing->fits);
    json_object_object_add(object, "past_limit",
                           *model->excess ? json_object_new_string(model->excess) : NULL);
    json_add_text(object, "added_flags", tuning_flags(&plan->tuning).text);
    json_add_count(object, "largest_context", sizing->largest_context);
    json_object_object_add(object, "speed", plan->has_speed ? describe_speed(&planner->machine, plan) : NULL);
    return object;
}

static Figure share_held(const ModelPlan *plan) {
    return figure_share((double)MIN(plan->sizing.arena, plan->model.expert_bytes),
                        (double)plan->model.expert_bytes);
}

static void print_fit(const ModelPlan *plan) {
    const Sizing *sizing = &plan->sizing;

    if (*plan->model.excess) {
        print_field(stdout, "Fits", "%sNo%s, it has %s", style(STYLE_BAD), style(STYLE_PLAIN),
                    plan->model.excess);
        return;
    }
    if (!sizing->fits) {
        print_field(stdout, "Fits", "%sNo%s, it needs %s", style(STYLE_BAD), style(STYLE_PLAIN),
                    size_format(sizing->needed).text);
        print_field(stdout, "Advice", "%s", sizing_advice(sizing).text);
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
    if (*tuning_flags(&plan->tuning).text)
        print_field(stdout, "Flags", "`expertctl run` would give llama-server %s",
                    tuning_flags(&plan->tuning).text);
    if (sizing->arena < plan->model.token_bytes)
        print_field(stdout, "Warning", "the arena is less than one token needs; expect the disk's speed");
}

static void print_sizes(const ModelPlan *plan, uint64_t memory) {
    const ModelSummary *model = &plan->model;
    const Sizing *sizing = &plan->sizing;

    print_field(stdout, "Model", "%s, %s", model->name, size_format(model->file_bytes).text);
    print_field(stdout, "Experts", "%s, %" PRIu64 " in %u layers", size_format(model->expert_bytes).text,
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
    print_field(stdout, "Memory", "%s, of which %s is kept as a margin", size_format(memory).text,
                size_format(sizing->margin).text);
}

int report_plan(const Planner *planner, const ModelPlan *plan, bool json) {
    if (json)
        return json_print(describe(planner, plan));
    print_sizes(plan, planner->request.memory);
    print_fit(plan);
    if (plan->has_speed)
        print_speed(&planner->machine, plan);
    return 0;
}

static int compare_sizes(const void *left, const void *right) {
    const ModelSummary *a = &((const ModelPlan *)left)->model, *b = &((const ModelPlan *)right)->model;

    return a->file_bytes != b->file_bytes ? (a->file_bytes < b->file_bytes ? -1 : 1)
                                          : strcmp(a->name, b->name);
}

int report_comparison(const Planner *planner, ModelPlan *plans, size_t n, bool json) {
    Table table;

    qsort(plans, n, sizeof(*plans), compare_sizes);
    if (json) {
        json_object *array = json_object_new_array();

        for (size_t i = 0; i < n; i++)
            json_object_array_add(array, describe(planner, &plans[i]));
        return json_print(array);
    }
    printf("In %s of memory:\n\n", size_format(planner->request.memory).text);
    table_init(&table, "MODEL\t>DOWNLOAD\t>DENSE\t>A TOKEN\t>CONTEXT\t>ARENA\t>HOLDS\t>TOKENS/S\tFITS");
    for (const ModelPlan *plan = plans; plan < plans + n; plan++) {
        const Sizing *sizing = &plan->sizing;

        table_add(&table, "%s", plan->model.name);
        table_add(&table, "%s", size_format(plan->model.file_bytes).text);
        table_add(&table, "%s", size_format(plan->model.dense_bytes).text);
        table_add(&table, "%s", size_format(plan->model.token_bytes).text);
        table_add(&table, "%" PRIu64, sizing->n_tokens);
        table_add(&table, "%s", sizing->fits ? size_format(sizing->arena).text : "-");
        table_add(&table, "%s", sizing->fits ? share_held(plan).text : "-");
        table_add(&table, "%s", plan->has_speed ? figure_range(plan->speed.generation).text : "-");
        if (sizing->fits || !sizing->largest_context || *plan->model.excess)
            table_add(&table, "%s", sizing->fits ? "yes" : "no");
        else
            table_add(&table, "only with -c %" PRIu64, sizing->largest_context);
    }
    return table_print(&table, stdout);
}
