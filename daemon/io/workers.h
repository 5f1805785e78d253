/* Threads for calls that may stall, which the event loop must never make. There is one pool per process.
 * It grows with demand, so that a hung file system holds up only the jobs that touch it. */
#pragma once

#include <sys/queue.h>
#include <systemd/sd-event.h>

typedef struct Job Job;
struct Job {
    void (*run)(Job *);  /* on a worker */
    void (*done)(Job *); /* then on the event loop */
    TAILQ_ENTRY(Job) link;
};

int workers_start(sd_event *loop);
/* Returns once every job is done, including those that finishing jobs submit. */
void workers_stop(void);

void workers_submit(Job *job);
/* close(), for a descriptor that came from a peer. */
int workers_close(int fd);
