#include "client/ctl/plan/plan.h"

#include "base/error.h"
#include "base/memory.h"
#include "client/ctl/output/say.h"
#include "client/ctl/remote/remote.h"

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
    const Outline *model = &plan->model;
    ModelSizes sizes = outline_sizes(model);
    uint32_t batch = (uint32_t)plan->tuning.values[SETTING_UBATCH];
    MissCurve misses;
    int r = miss_curve_read(&misses, model, planner->profile);

    if (r < 0)
        return r;
    /* Whether the model fits is still worth knowing. */
    if (machine_measure(&planner->machine, outline_largest_file(model)) < 0) {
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

    int r = outline_read(&ret->model, &planner->http, path_or_url);
    ModelSizes sizes = outline_sizes(&ret->model);
    if (r == 0)
        ret->sizing = sizing_for(&sizes, &planner->request);
    ret->sizing.fits &= !*ret->model.excess;
    if (r == 0 && ret->sizing.fits && ret->model.gguf.n_shards) {
        TuningRequest request = tuning_default_request(planner->request);

        request.sizing.memory = planner->limit;
        request.sizing.cache.n_sequences = planner->n_slots;
        request.sizing.n_tokens = ret->sizing.n_tokens;
        ret->tuning = tuning_for(&sizes, &request);
    }
    if (r == 0 && planner->predicts && ret->sizing.fits && ret->model.gguf.n_shards && ret->model.top_k)
        r = predict(planner, ret);
    outline_close(&ret->model);
    return r;
}
