#include "daemon/memory/monitor.h"

#include <string.h>
#include <sys/eventfd.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/system.h"
#include "daemon/base/log.h"

#define DOZING_INTERVAL SECOND
/* The daemon may have been given a limit, or been moved to another cgroup. */
#define REOPEN_INTERVAL (2 * SECOND)
#define MOST_TRIES 3
#define STEADY (8 * MIB)

/* Returns the tightest limit's sample. If the arena changes meanwhile, its memory and the free memory do not
 * add up, so that is tried again. */
static MemorySample sample(MemoryWatch *watch, MemoryVerdict *ret) {
    MemorySample tightest = {0};

    for (int tries = 0; tries < MOST_TRIES; tries++) {
        uint64_t committed = watch->arena->committed;

        ret->total = UINT64_MAX;
        for (size_t i = 0; i < watch->limits.n; i++) {
            Memory memory = memory_limit_read(&watch->limits.each[i]);
            SwapGuard *guard = &watch->swap_guards[i];

            memory.mapped -= MIN(memory.mapped, watch->mapped);
            swap_guard_update(guard, &memory, now_ns());

            MemorySample each = memory_sample(&memory, committed, watch->arena->small_bytes, guard->withheld);
            ret->total = MIN(ret->total, memory.total);
            if (i && !memory_sample_is_tighter(&each, &tightest))
                continue;
            tightest = each;
            memcpy(ret->limit, watch->limits.each[i].name, sizeof(ret->limit));
        }

        uint64_t after = watch->arena->committed;
        if (MAX(committed, after) - MIN(committed, after) <= STEADY)
            break;
    }
    return tightest;
}

/* Without descriptors to spare, the files that are open serve better than none. */
static void reopen(MemoryWatch *watch, uint64_t now) {
    MemoryLimits fresh;

    memory_limits_open(&fresh, "");
    if (fresh.lacked_descriptors && watch->limits.n) {
        memory_limits_close(&fresh);
    } else {
        for (size_t i = 0; i < fresh.n; i++)
            if (strcmp(fresh.each[i].name, watch->limits.each[i].name) != 0)
                watch->swap_guards[i] = (SwapGuard){0};
        memory_limits_close(&watch->limits);
        watch->limits = fresh;
    }
    watch->opened_at = now;
}

/* Returns how long to wait for the next look. */
static uint64_t look(MemoryWatch *watch, unsigned n_processors) {
    MemoryVerdict verdict;

    if (!watch->limits.n || now_ns() >= watch->opened_at + REOPEN_INTERVAL)
        reopen(watch, now_ns());

    MemorySample tightest = sample(watch, &verdict);
    allowance_update(&watch->allowance, &tightest, now_ns());
    verdict.allowance = watch->allowance.bytes;

    pthread_mutex_lock(&watch->lock);
    bool has_changed = verdict.allowance != watch->verdict.allowance || verdict.total != watch->verdict.total;
    watch->verdict = verdict;
    pthread_mutex_unlock(&watch->lock);
    if (has_changed)
        eventfd_write(watch->changed_fd, 1);

    /* The flag comes first, so that memory which is committed after the test rouses the thread. */
    watch->is_dozing = true;
    if (watch->arena->committed <= watch->kept)
        return DOZING_INTERVAL;
    watch->is_dozing = false;
    return allowance_interval(&watch->allowance, &tightest, n_processors);
}

static void *run(void *argument) {
    MemoryWatch *watch = argument;
    unsigned n_processors = (unsigned)get_nprocs();

    for (bool stopping = false; !stopping;) {
        struct timespec deadline = timespec_of(look(watch, n_processors) + now_ns());

        pthread_mutex_lock(&watch->lock);
        if (!watch->is_woken)
            pthread_cond_clockwait(&watch->woken, &watch->lock, CLOCK_MONOTONIC, &deadline);
        watch->is_woken = false;
        stopping = watch->stopping;
        pthread_mutex_unlock(&watch->lock);
    }
    return NULL;
}

static int on_changed(sd_event_source *source, int fd, uint32_t events, void *userdata) {
    MemoryWatch *watch = userdata;
    eventfd_t count;

    eventfd_read(fd, &count);
    watch->changed(watch->userdata);
    return 0;
}

int memory_watch_start(MemoryWatch *watch, sd_event *loop, const Arena *arena, void (*changed)(void *),
                       void *userdata) {
    *watch = (MemoryWatch){
        .arena = arena,
        .changed = changed,
        .userdata = userdata,
        .changed_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .woken = PTHREAD_COND_INITIALIZER,
    };
    if (watch->changed_fd < 0)
        return fail_errno("cannot create an eventfd");

    int r = sd_event_add_io(loop, &watch->source, watch->changed_fd, EPOLLIN, on_changed, watch);
    if (r >= 0)
        r = sd_event_source_set_priority(watch->source, SD_EVENT_PRIORITY_IMPORTANT);
    if (r < 0)
        return fail(-r, "cannot watch the memory");
    look(watch, 1);
    if (watch->limits.blind_spot)
        log_line(LOG_WARNING, "cannot see %s; set Arena= if memory is limited here",
                 watch->limits.blind_spot);
    return thread_start(&watch->thread, "expertd-memory", run, watch);
}

static void wake(MemoryWatch *watch, bool to_stop) {
    pthread_mutex_lock(&watch->lock);
    watch->is_woken = true;
    watch->stopping |= to_stop;
    pthread_mutex_unlock(&watch->lock);
    pthread_cond_signal(&watch->woken);
}

void memory_watch_stop(MemoryWatch *watch) {
    wake(watch, true);
    pthread_join(watch->thread, NULL);
    sd_event_source_disable_unref(watch->source);
    close(watch->changed_fd);
    memory_limits_close(&watch->limits);
}

MemoryVerdict memory_watch_verdict(MemoryWatch *watch) {
    pthread_mutex_lock(&watch->lock);
    MemoryVerdict verdict = watch->verdict;
    pthread_mutex_unlock(&watch->lock);
    return verdict;
}

void memory_watch_rouse(MemoryWatch *watch) {
    if (watch->is_dozing && atomic_exchange(&watch->is_dozing, false))
        wake(watch, false);
}
