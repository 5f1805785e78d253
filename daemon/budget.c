#include "daemon/budget.h"

#include <errno.h>
#include <stdio.h>

#include "base/error.h"
#include "base/size.h"
#include "base/system.h"
#include "daemon/base/log.h"
#include "daemon/model/pins.h"

static uint64_t target_of(const Daemon *daemon, uint64_t setting, const MemoryVerdict *verdict) {
    uint64_t ceiling = daemon->arena.memory.size;
    uint64_t target = setting == ARENA_AUTO ? MIN(MAX(verdict->total, huge_page_size()), ceiling) : setting;

    /* Only whole huge pages go back to the system. */
    return align_down(target, target < ceiling && target >= huge_page_size() ? huge_page_size() : READ_UNIT);
}

static void apply(void *userdata) {
    Daemon *daemon = userdata;
    MemoryVerdict verdict = memory_watch_verdict(&daemon->memory);
    ArenaSizes sizes = {.target = target_of(daemon, daemon->target, &verdict)};
    bool has_new_target = sizes.target != cache_stats(daemon->cache).target;
    ModelRecord *model;

    sizes.least = MIN(align_up(daemon->least, huge_page_size()), sizes.target);
    sizes.budget = MIN(MAX(verdict.allowance, sizes.least), sizes.target);
    daemon->memory.kept = sizes.least;
    cache_set_sizes(daemon->cache, sizes);
    if (has_new_target)
        TAILQ_FOREACH (model, &daemon->models.list, link)
            if (model_state_find_pins(model->state, model->id, NULL))
                pins_apply(model);
}

int budget_start(Daemon *daemon) {
    int r = memory_watch_start(&daemon->memory, daemon->loop, &daemon->arena, apply, daemon);

    daemon->target = daemon->settings.arena_bytes;
    daemon->least = daemon->settings.least_bytes;
    if (r == 0)
        apply(daemon);
    return r;
}

int budget_resize(Daemon *daemon, uint64_t target, uint64_t least) {
    MemoryVerdict verdict = memory_watch_verdict(&daemon->memory);
    CacheStats cache = cache_stats(daemon->cache);
    uint64_t ceiling = daemon->arena.memory.size, bytes = target_of(daemon, target, &verdict);

    if (target != ARENA_AUTO && align_down(target, READ_UNIT) > ceiling)
        return fail(ERANGE,
                    "the arena cannot grow past %s while this daemon runs; set Arena or "
                    "ArenaMax, and restart it",
                    size_format(ceiling).text);
    if (bytes < ARENA_SMALLEST)
        return fail(ERANGE, "the smallest arena is %s", size_format(ARENA_SMALLEST).text);

    uint64_t pin_limit = cache_pin_limit(daemon->cache, bytes);
    if (bytes < cache.target && cache.pinned_blocks > pin_limit)
        return fail(ENOSPC, "%s is pinned, and an arena of %s has room for %s of pins; unpin first",
                    size_format(cache.pinned_blocks).text, size_format(bytes).text,
                    size_format(pin_limit).text);

    if (bytes != cache.target)
        log_line(LOG_INFO, "resizing the arena to %s", size_format(bytes).text);
    daemon->target = target;
    daemon->least = least;
    apply(daemon);
    return 0;
}

void budget_tell_of_pins(Daemon *daemon) {
    CacheStats cache = cache_stats(daemon->cache);

    if (cache.pins_give_way && !daemon->pins_gave_way)
        log_line(LOG_WARNING, "pins are giving way: %s is pinned, and %s leaves the arena %s",
                 size_format(cache.pinned_blocks).text, memory_watch_verdict(&daemon->memory).limit,
                 size_format(cache.budget).text);
    else if (!cache.pins_give_way && daemon->pins_gave_way)
        log_line(LOG_NOTICE, "the pins have room again, and are read back while their models are open");
    daemon->pins_gave_way = cache.pins_give_way;
}

MemoryVerdict budget_reason(Daemon *daemon) {
    MemoryVerdict verdict = memory_watch_verdict(&daemon->memory);
    CacheStats cache = cache_stats(daemon->cache);

    if (cache.budget == cache.target)
        snprintf(verdict.limit, sizeof(verdict.limit), daemon->target == ARENA_AUTO ? "ArenaMax" : "Arena");
    else if (cache.budget <= align_up(daemon->least, huge_page_size()))
        snprintf(verdict.limit, sizeof(verdict.limit), "ArenaMin");
    return verdict;
}
