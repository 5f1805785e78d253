#include "client/ctl/plan/plan.h"

#include "base/error.h"
#include "client/ctl/output/say.h"

/* The first shard may hold no tensors at all. Returns NULL unless the model is here and complete. */
static const char *largest_file(const Outline *model) {
    const GgufFile *largest = model->gguf.shards;

    for (size_t i = 1; i < model->gguf.n_shards; i++)
        largest = model->gguf.shards[i].whole_size > largest->whole_size ? &model->gguf.shards[i] : largest;
    return model->is_complete ? largest->path : NULL;
}

static int predict(Planner *planner, ModelPlan *plan) {
    const Outline *model = &plan->model;
    MissCurve misses;
    int r = miss_curve_read(&misses, model, planner->profile);

    if (r < 0)
        return r;
    /* Whether the model fits is still worth knowing. */
    if (machine_measure(&planner->machine, largest_file(model)) < 0) {
        say("no speed is predicted: %s; --disk-speed spares the measurement", error_text());
        planner->predicts = false;
    } else {
        SizingRequest doubled = {2 * planner->request.memory, plan->sizing.n_tokens,
                                 2 * planner->request.arena, planner->request.cache};

        plan->has_speed = true;
        plan->has_profile = misses.uses;
        plan->speed = speed_predict(model, &planner->machine, &misses, plan->sizing.arena);
        plan->with_twice_the_memory =
            speed_predict(model, &planner->machine, &misses, sizing_for(model, &doubled).arena);

        Machine mirrored = planner->machine;
        mirrored.disk_speed *= 2;
        plan->with_second_drive = speed_predict(model, &mirrored, &misses, plan->sizing.arena);
    }
    miss_curve_deinit(&misses);
    return 0;
}

int plan_make(Planner *planner, const char *path_or_url, ModelPlan *ret) {
    *ret = (ModelPlan){0};

    int r = outline_read(&ret->model, &planner->http, path_or_url);
    if (r == 0)
        ret->sizing = sizing_for(&ret->model, &planner->request);
    if (r == 0 && planner->predicts && ret->sizing.fits && ret->model.gguf.n_shards && ret->model.top_k)
        r = predict(planner, ret);
    outline_close(&ret->model);
    return r;
}
