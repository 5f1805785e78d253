/* A thread that polls the memory of the host, of the daemon's cgroups and of its NUMA nodes, and tells the
 * event loop when the spare memory changes. The tightest of those limits counts.
 *
 * Neither PSI nor cgroup v2 gives a warning in time, so it polls: faster as the free memory runs out, and
 * once a second while the arena has nothing that it could give back. */
#pragma once

#include "daemon/memory/arena.h"
#include "daemon/memory/spare.h"

typedef struct {
    uint64_t spare;
    uint64_t total;                     /* the least of any limit */
    char limited_by[MEMORY_NAME_BYTES]; /* the one that sets `spare` */
} MemoryReport;

typedef struct {
    const Arena *arena;
    _Atomic uint64_t kept;   /* the arena keeps this much in any case */
    _Atomic uint64_t mapped; /* so much of what clients have mapped counts as free */
    atomic_bool is_idle;
    void (*changed)(void *userdata);
    void *userdata;
    sd_event_source *source;
    int changed_fd;

    /* These are the thread's own. */
    pthread_t thread;
    MemoryLimits limits;
    SwapGuard swap_guards[MOST_MEMORY_LIMITS];
    uint64_t opened_at;
    SpareMemory spare;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t woken;
    bool is_woken, stopping;
    MemoryReport report;
} MemoryMonitor;

/* There is a report when this returns. `changed` is called on the event loop, before any other event. */
int monitor_start(MemoryMonitor *monitor, sd_event *loop, const Arena *arena, void (*changed)(void *),
                  void *userdata);
void monitor_stop(MemoryMonitor *monitor);

MemoryReport monitor_report(MemoryMonitor *monitor);
/* Call this when the arena grows. It costs nothing unless the thread has been idle. */
void monitor_wake(MemoryMonitor *monitor);
