#include "daemon/memory/monitor.h"

#include <string.h>
#include <sys/eventfd.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/system.h"
#include "daemon/base/log.h"

#define IDLE_INTERVAL SECOND
/* The daemon may have been given a limit, or been moved to another cgroup. */
#define REOPEN_INTERVAL (2 * SECOND)
/* An arena that has changed by no more than this during a look errs by little beside the headroom. */
#define STEADY (8 * MIB)
#define MOST_TRIES 3

/* Returns the tightest limit's sample. If the arena changes meanwhile, its memory and the free memory do not
 * add up, so that is tried again. */
static MemorySample sample(MemoryMonitor *monitor, MemoryReport *ret) {
    MemorySample tightest = {0};

    for (int tries = 0; tries < MOST_TRIES; tries++) {
        uint64_t committed = monitor->arena->committed;

        ret->total = UINT64_MAX;
        for (size_t i = 0; i < monitor->limits.n; i++) {
            Memory memory = memory_limit_read(&monitor->limits.each[i]);
            SwapGuard *guard = &monitor->swap_guards[i];

            memory.mapped -= MIN(memory.mapped, monitor->mapped);
            swap_guard_update(guard, &memory, now_ns());

            MemorySample each =
                memory_sample(&memory, committed, monitor->arena->small_bytes, guard->withheld);
            ret->total = MIN(ret->total, memory.total);
            if (i && !memory_sample_is_tighter(&each, &tightest))
                continue;
            tightest = each;
            memcpy(ret->limited_by, monitor->limits.each[i].name, sizeof(ret->limited_by));
        }

        uint64_t after = monitor->arena->committed;
        if (MAX(committed, after) - MIN(committed, after) <= STEADY)
            break;
    }
    return tightest;
}

/* Without descriptors to spare, the files that are open serve better than none. */
static void reopen(MemoryMonitor *monitor, uint64_t now) {
    MemoryLimits fresh;

    memory_limits_open(&fresh, "");
    if (fresh.lacked_descriptors && monitor->limits.n) {
        memory_limits_close(&fresh);
    } else {
        for (size_t i = 0; i < fresh.n; i++)
            if (strcmp(fresh.each[i].name, monitor->limits.each[i].name) != 0)
                monitor->swap_guards[i] = (SwapGuard){0};
        memory_limits_close(&monitor->limits);
        monitor->limits = fresh;
    }
    monitor->opened_at = now;
}

/* Returns how long to wait for the next look. */
static uint64_t look(MemoryMonitor *monitor, unsigned n_processors) {
    MemoryReport report;

    if (!monitor->limits.n || now_ns() >= monitor->opened_at + REOPEN_INTERVAL)
        reopen(monitor, now_ns());

    MemorySample tightest = sample(monitor, &report);
    spare_update(&monitor->spare, &tightest, now_ns());
    report.spare = monitor->spare.bytes;

    pthread_mutex_lock(&monitor->lock);
    bool has_changed = report.spare != monitor->report.spare || report.total != monitor->report.total;
    monitor->report = report;
    pthread_mutex_unlock(&monitor->lock);
    if (has_changed)
        eventfd_write(monitor->changed_fd, 1);

    /* The flag comes first, so that memory which is committed after the test wakes the thread. */
    monitor->is_idle = true;
    if (monitor->arena->committed <= monitor->kept)
        return IDLE_INTERVAL;
    monitor->is_idle = false;
    return spare_interval(&monitor->spare, &tightest, n_processors);
}

static void *run(void *argument) {
    MemoryMonitor *monitor = argument;
    unsigned n_processors = (unsigned)get_nprocs();

    for (bool stopping = false; !stopping;) {
        struct timespec deadline = timespec_of(look(monitor, n_processors) + now_ns());

        pthread_mutex_lock(&monitor->lock);
        if (!monitor->is_woken)
            pthread_cond_clockwait(&monitor->woken, &monitor->lock, CLOCK_MONOTONIC, &deadline);
        monitor->is_woken = false;
        stopping = monitor->stopping;
        pthread_mutex_unlock(&monitor->lock);
    }
    return NULL;
}

static int on_changed(sd_event_source *source, int fd, uint32_t events, void *userdata) {
    MemoryMonitor *monitor = userdata;
    eventfd_t count;

    eventfd_read(fd, &count);
    monitor->changed(monitor->userdata);
    return 0;
}

int monitor_start(MemoryMonitor *monitor, sd_event *loop, const Arena *arena, void (*changed)(void *),
                  void *userdata) {
    *monitor = (MemoryMonitor){
        .arena = arena,
        .changed = changed,
        .userdata = userdata,
        .changed_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .woken = PTHREAD_COND_INITIALIZER,
    };
    if (monitor->changed_fd < 0)
        return fail_errno("cannot create an eventfd");

    int r = sd_event_add_io(loop, &monitor->source, monitor->changed_fd, EPOLLIN, on_changed, monitor);
    if (r >= 0)
        r = sd_event_source_set_priority(monitor->source, SD_EVENT_PRIORITY_IMPORTANT);
    if (r < 0)
        return fail(-r, "cannot monitor the memory");
    look(monitor, 1);
    if (monitor->limits.blind_spot)
        log_line(LOG_WARNING, "cannot see %s; set Arena= if memory is limited here",
                 monitor->limits.blind_spot);
    return thread_start(&monitor->thread, "expertd-memory", run, monitor);
}

static void wake(MemoryMonitor *monitor, bool to_stop) {
    pthread_mutex_lock(&monitor->lock);
    monitor->is_woken = true;
    monitor->stopping |= to_stop;
    pthread_mutex_unlock(&monitor->lock);
    pthread_cond_signal(&monitor->woken);
}

void monitor_stop(MemoryMonitor *monitor) {
    wake(monitor, true);
    pthread_join(monitor->thread, NULL);
    sd_event_source_disable_unref(monitor->source);
    close(monitor->changed_fd);
    memory_limits_close(&monitor->limits);
}

MemoryReport monitor_report(MemoryMonitor *monitor) {
    pthread_mutex_lock(&monitor->lock);
    MemoryReport report = monitor->report;
    pthread_mutex_unlock(&monitor->lock);
    return report;
}

void monitor_wake(MemoryMonitor *monitor) {
    if (monitor->is_idle && atomic_exchange(&monitor->is_idle, false))
        wake(monitor, false);
}
