/* Threads for calls that may stall or take long, which the event loop must never make. There is one pool per
 * process. It always has a thread to spare, so a hung file system holds up only the jobs that touch it. The
 * users' quotas bound the number of such jobs. */
#pragma once

#include <stdbool.h>
#include <sys/queue.h>
#include <systemd/sd-event.h>

#include "base/clock.h"
#include "daemon/base/quota.h"

/* Each kind of work on the event loop stops after this long, and goes on in the next turn. */
#define TIME_PER_TURN MILLISECOND
/* From this size on, memory is mapped by itself, and freeing it is left to a worker. */
#define LARGE_ALLOCATION (256 * KIB)

typedef struct Job Job;
struct Job {
    void (*run)(Job *);  /* on a worker */
    void (*done)(Job *); /* then on the event loop */
    TAILQ_ENTRY(Job) link;
};

typedef TAILQ_HEAD(JobList, Job) JobList;

/* The outcome of a job's `run`. An error's cause is kept per thread, so it has to be carried across. */
typedef struct {
    int result;
    char cause[512];
} JobResult;

void job_result_keep(JobResult *outcome, int result);
/* Returns the result, and makes the cause this thread's. */
int job_result_take(const JobResult *outcome);

int workers_start(sd_event *loop);
/* Whether any job's `done` is still to come. */
bool workers_are_busy(void);
void workers_stop(void);

/* Any thread may call these two. The second is for jobs that another thread has run, and empties the list. */
void workers_submit(Job *job);
void workers_post(JobList *finished);

/* Brings on a turn of the event loop, from any thread. */
void workers_wake_loop(void);

/* Calls `function` on a worker, or at once when out of memory. */
void workers_defer(void (*function)(void *), void *argument);
/* It is free(), for memory that may be large. */
void workers_free(void *memory);
/* It is close(), for a descriptor that came from a peer. `payer`, unless NULL, is charged until it ends. */
void workers_close(int fd, User *payer);
