#include "client/sizing/tuning.h"

#include <math.h>

/* Beyond this, a batch's reads are a small part of its time, and it keeps other requests waiting. */
#define LARGEST_BATCH 4096
/* Much less would not hold a larger batch's buffers where memory is short, which is where they save most.
 * Much more would cost generation its hits. */
#define ARENA_SHARE 0.3
/* A cache that cannot hold one long prompt only copies what it will drop. Much shorter prompts are soon
 * computed again, and to ask for much longer ones would turn off a cache that helps. */
#define LONG_PROMPT 8192
/* Each prompt ends with two checkpoints, and without them the next turn is computed from its start. */
#define LEAST_CHECKPOINTS 2

/* Where llama.cpp puts things when it has its own batch size. */
typedef struct {
    ContextCost context;
    uint64_t n_tokens;
    double gpu_fixed, gpu_experts; /* in bytes */
    /* What --fit would find left on each device beyond --fit-target. It is negative for too little. */
    double slack;
} FitEstimate;

TuningRequest tuning_default_request(SizingRequest sizing) {
    return (TuningRequest){
        .sizing = sizing,
        .batch = {.has_flash_attention = true, .has_half_masks = true},
        /* These are llama-server's defaults. */
        .settings = {[SETTING_BATCH] = {2048, true},
                     [SETTING_UBATCH] = {DEFAULT_BATCH, true},
                     [SETTING_FIT_TARGET] = {1024, true},
                     [SETTING_CACHE_RAM] = {8192, true},
                     [SETTING_CHECKPOINTS] = {32, true},
                     [SETTING_CACHE_IDLE_SLOTS] = {1, true}},
    };
}

static double fit_target(const TuningRequest *request) {
    return (double)request->settings[SETTING_FIT_TARGET].value * MIB;
}

/* Without a GPU, --fit looks at the host's memory, and is told that experts need none. */
static void place(FitEstimate *fit, const ModelSizes *model, const TuningRequest *request) {
    const Gpus *gpus = &request->gpus;
    double fixed = (double)(model->dense_bytes + request->other_bytes + context_state_bytes(&fit->context) +
                            context_kv_bytes(&fit->context, fit->n_tokens));
    double buffers = batch_cost(model->gguf, &request->batch, fit->n_tokens).reserved *
                     (double)request->settings[SETTING_UBATCH].value;

    fit->gpu_fixed = fixed * gpus->dense_share;
    fit->gpu_experts = (double)model->expert_bytes * gpus->expert_share;
    fit->slack = gpus->n ? ((double)gpus->bytes - fit->gpu_fixed - fit->gpu_experts) / gpus->n
                         : (double)request->sizing.memory - (double)request->kept_bytes - fixed;
    fit->slack -= buffers + fit_target(request);
}

/* --fit first shortens the context, then takes experts off the GPUs, and then whole layers. */
static FitEstimate estimate_fit(const ModelSizes *model, const TuningRequest *request) {
    FitEstimate fit = {context_cost(model->gguf, &request->sizing.cache), request->sizing.n_tokens};

    place(&fit, model, request);
    if (fit.slack < 0 && request->least_context && request->least_context < fit.n_tokens) {
        FitEstimate longest = fit;

        fit.n_tokens = request->least_context;
        place(&fit, model, request);
        if (fit.slack > 0) {
            double share = fit.slack / (fit.slack - longest.slack);

            fit.n_tokens +=
                align_down((uint64_t)(share * (double)(longest.n_tokens - fit.n_tokens)), CONTEXT_STEP);
            place(&fit, model, request);
        }
    }
    if (fit.slack < 0 && request->gpus.n && request->fits_layers) {
        double excess = -fit.slack * request->gpus.n;

        fit.gpu_fixed = fmax(fit.gpu_fixed - fmax(excess - fit.gpu_experts, 0), 0);
        fit.gpu_experts = fmax(fit.gpu_experts - excess, 0);
        fit.slack = 0;
    }
    return fit;
}

static void choose(Tuning *tuning, const TuningRequest *request, SettingKind kind, int64_t value) {
    if (!request->settings[kind].is_open)
        return;
    tuning->values[kind] = value;
    tuning->is_changed[kind] = value != request->settings[kind].value;
}

/* Returns the memory that it has spent. Larger buffers would make --fit give up context or layers, so where
 * they do not fit easily, they come out of the margin that it leaves. The slack and the buffers are both
 * estimates, so at most half of the slack is counted on, and half of the margin stays. */
static double choose_batch(Tuning *tuning, const ModelSizes *model, const TuningRequest *request,
                           const FitEstimate *fit, double room) {
    const Setting *batch = &request->settings[SETTING_BATCH], *ubatch = &request->settings[SETTING_UBATCH];
    BatchCost each = batch_cost(model->gguf, &request->batch, fit->n_tokens);
    bool has_gpu = request->gpus.n;
    bool is_fitted = (request->least_context && request->least_context < request->sizing.n_tokens) ||
                     (has_gpu && request->fits_layers);
    bool can_borrow =
        is_fitted && request->settings[SETTING_FIT_TARGET].is_open && (!has_gpu || fit->slack >= 0);

    for (int64_t size = LARGEST_BATCH; ubatch->is_open && size > ubatch->value; size /= 2) {
        /* A draft has buffers of its own. */
        double more = (double)(size - ubatch->value) * (request->has_draft ? 2 : 1);
        double windows = fit->context.window_bytes * (double)fit->context.n_sequences;
        double reserved = more * (each.reserved + windows);
        bool borrows = (has_gpu || is_fitted) && reserved > fit->slack / 2;
        /* --fit gives the context whatever was borrowed and is not needed. */
        double used = borrows && !has_gpu ? reserved : more * (each.used + windows);

        if ((uint64_t)size / 2 >= fit->n_tokens || (size > batch->value && !batch->is_open) || used > room ||
            (borrows && (!can_borrow || reserved > fit_target(request) / 2)))
            continue;
        choose(tuning, request, SETTING_BATCH, MAX(size, batch->value));
        choose(tuning, request, SETTING_UBATCH, size);
        if (borrows)
            choose(tuning, request, SETTING_FIT_TARGET, (int64_t)((fit_target(request) - reserved) / MIB));
        return used;
    }
    return 0;
}

/* A checkpoint copies what cannot be rolled back: the recurrent state and the sliding windows. Each slot has
 * its own, and they leave half of the room to the cache. Returns the memory that they can take. */
static double choose_checkpoints(Tuning *tuning, const TuningRequest *request, const FitEstimate *fit,
                                 double room) {
    const ContextCost *context = &fit->context;
    double each = context->state_bytes + context->window_bytes * (double)context->n_sequences *
                                             (double)MIN(context->window_tokens, fit->n_tokens);
    double most = (double)request->settings[SETTING_CHECKPOINTS].value;

    if (each > 0 && most > LEAST_CHECKPOINTS)
        choose(tuning, request, SETTING_CHECKPOINTS,
               (int64_t)fmin(fmax(room / 2 / each, LEAST_CHECKPOINTS), most));
    return each * (double)MAX(tuning->values[SETTING_CHECKPOINTS], 0);
}

static void choose_cache(Tuning *tuning, const TuningRequest *request, const FitEstimate *fit, double room) {
    const Setting *cache = &request->settings[SETTING_CACHE_RAM];

    if (!cache->is_open || room >= (double)cache->value * MIB)
        return;
    if (room < (double)context_kv_bytes(&fit->context, MIN(fit->n_tokens, LONG_PROMPT)))
        room = 0;
    choose(tuning, request, SETTING_CACHE_RAM, (int64_t)(fmax(room, 0) / MIB));
    /* The server empties an idle slot even if its prompt is too long for the cache. */
    if (room >= MIB && room < (double)tuning->sizing.kv_cache)
        choose(tuning, request, SETTING_CACHE_IDLE_SLOTS, 0);
}

Tuning tuning_for(const ModelSizes *model, const TuningRequest *request) {
    SizingRequest sizing = request->sizing;
    Tuning tuning = {.sizing.fits = true};

    for (SettingKind kind = 0; kind < N_SETTINGS; kind++)
        tuning.values[kind] = request->settings[kind].value;
    if (!model) {
        /* As `plan` would, this leaves half of the memory to the arena. */
        choose_cache(&tuning, request, &(FitEstimate){.context.n_sequences = 1},
                     (double)sizing.memory / 2 * ARENA_SHARE);
        return tuning;
    }

    FitEstimate fit = estimate_fit(model, request);
    ModelSizes whole = *model;
    whole.dense_bytes += request->other_bytes;
    whole.expert_bytes -= MIN((uint64_t)fit.gpu_experts, whole.expert_bytes);
    sizing.n_tokens = fit.n_tokens;
    sizing.gpu_bytes = (uint64_t)fit.gpu_fixed;
    tuning.sizing = sizing_for(&whole, &sizing);
    tuning.is_context_cut = fit.n_tokens < request->sizing.n_tokens;

    uint64_t experts = whole.expert_bytes ? model_arena_bytes(&whole) : 0;
    uint64_t wanted = sizing.arena ? MIN(experts, sizing.arena) : experts;
    double spare = (double)tuning.sizing.spare, kept = (double)request->kept_bytes;
    double taken = request->is_arena_apart ? 0 : fmax((double)wanted, kept);
    double room = fmax(fmax(spare - taken, (spare - kept) * ARENA_SHARE), 0);
    bool is_read_again = wanted < experts || taken > spare;
    bool is_uploaded = experts && request->gpus.n && request->gpus.computes_prompts;

    if ((is_read_again || is_uploaded) && !request->gpus.is_unknown)
        room -= choose_batch(&tuning, model, request, &fit, room);
    room -= choose_checkpoints(&tuning, request, &fit, room);
    choose_cache(&tuning, request, &fit, room);
    return tuning;
}
