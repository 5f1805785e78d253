#include "daemon/core/mapped.h"

#include "base/size.h"
#include "daemon/base/log.h"

static bool is_mapped(const ModelRecord *model) {
    return cache_model_stats(model->cached).is_mapped;
}

static void set_mapped(ModelRecord *model, bool mapped) {
    model_news(model)->is_mapped = mapped;
    cache_model_set_mapped(model->cached, mapped);
}

static void move_to_arena(ModelRecord *model) {
    log_model(LOG_INFO, model->name, "%s moves from the page cache to the arena", model->name);
    set_mapped(model, false);
}

/* The memory that the arena has, or is about to have for the models that run in it. */
static uint64_t arena_claim(const Daemon *daemon) {
    CacheStats cache = cache_stats(daemon->cache);
    uint64_t wanted = cache.pinned_blocks;
    const ModelRecord *model;

    TAILQ_FOREACH (model, &daemon->models.list, link)
        wanted += model->has_run && !is_mapped(model) ? model->layout->blocks : 0;
    return MAX(MAX(wanted, cache.committed), daemon->arena_least);
}

static bool may_be_mapped(const Daemon *daemon, ModelRecord *model) {
    CacheModelStats cached = cache_model_stats(model->cached);
    uint64_t claimed = arena_claim(daemon);
    const ModelRecord *each;

    TAILQ_FOREACH (each, &daemon->models.list, link)
        claimed += each == model || is_mapped(each) ? each->mapped_bytes : 0;
    return daemon->arena_limit == ARENA_AUTO && claimed <= cache_stats(daemon->cache).size &&
           !cached.resident_bytes && !cached.pending_bytes &&
           !model_state_find_pins(model->state, model->id, NULL);
}

bool mapped_admit(Daemon *daemon, ModelRecord *model, uint64_t bytes) {
    if (!model->has_run) {
        model->mapped_bytes = MIN(bytes, daemon->arena.memory.size + 1);
        set_mapped(model, bytes && may_be_mapped(daemon, model));
        model->mapped_bytes = is_mapped(model) ? model->mapped_bytes : 0;
    } else if (is_mapped(model) && !bytes) {
        move_to_arena(model);
    }
    return is_mapped(model);
}

void mapped_note_request(ModelRecord *model) {
    if (is_mapped(model))
        move_to_arena(model);
    model->mapped_bytes = 0;
}

void mapped_update(Daemon *daemon) {
    uint64_t bytes = 0;
    ModelRecord *model;

    TAILQ_FOREACH (model, &daemon->models.list, link) {
        /* A model that has stopped running keeps the mark for `expertctl stats`, until it has slices. */
        if (model->has_run && is_mapped(model) && !may_be_mapped(daemon, model))
            move_to_arena(model);
        else if (is_mapped(model) && cache_model_stats(model->cached).resident_bytes)
            set_mapped(model, false);
        bytes += model->mapped_bytes;
    }
    daemon->memory.mapped = bytes;
}
