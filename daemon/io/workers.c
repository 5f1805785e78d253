#include "daemon/io/workers.h"

#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/error.h"
#include "base/system.h"

#define MAX_THREADS 64

TAILQ_HEAD(JobList, Job);

static struct {
    pthread_mutex_t lock; /* guards the next five */
    pthread_cond_t work_arrived;
    struct JobList queued, finished;
    size_t n_queued, n_idle;
    bool stopping;

    pthread_t threads[MAX_THREADS];
    size_t n_threads, n_unfinished;
    int finished_fd;
    sd_event_source *source;
} pool = {
    .lock = PTHREAD_MUTEX_INITIALIZER,
    .work_arrived = PTHREAD_COND_INITIALIZER,
    .queued = TAILQ_HEAD_INITIALIZER(pool.queued),
    .finished = TAILQ_HEAD_INITIALIZER(pool.finished),
    .finished_fd = -1,
};

static void *work(void *unused) {
    pthread_mutex_lock(&pool.lock);
    while (!pool.stopping) {
        Job *job = TAILQ_FIRST(&pool.queued);

        if (!job) {
            pool.n_idle++;
            pthread_cond_wait(&pool.work_arrived, &pool.lock);
            pool.n_idle--;
            continue;
        }
        TAILQ_REMOVE(&pool.queued, job, link);
        pool.n_queued--;
        pthread_mutex_unlock(&pool.lock);
        job->run(job);
        pthread_mutex_lock(&pool.lock);
        TAILQ_INSERT_TAIL(&pool.finished, job, link);
        eventfd_write(pool.finished_fd, 1);
    }
    pthread_mutex_unlock(&pool.lock);
    return NULL;
}

static int add_thread(void) {
    int r = thread_start(&pool.threads[pool.n_threads], "expertd-worker", work, NULL);

    pool.n_threads += r == 0;
    return r;
}

/* Blocks if nothing has finished. */
static void collect(void) {
    struct JobList jobs = TAILQ_HEAD_INITIALIZER(jobs);
    eventfd_t count;

    eventfd_read(pool.finished_fd, &count);
    pthread_mutex_lock(&pool.lock);
    TAILQ_CONCAT(&jobs, &pool.finished, link);
    pthread_mutex_unlock(&pool.lock);
    for (Job *job = TAILQ_FIRST(&jobs), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        pool.n_unfinished--;
        job->done(job);
    }
}

static int on_finished(sd_event_source *source, int fd, uint32_t events, void *unused) {
    collect();
    return 0;
}

int workers_start(sd_event *loop) {
    pool.finished_fd = eventfd(0, EFD_CLOEXEC);
    if (pool.finished_fd < 0)
        return fail_errno("cannot create an eventfd");

    int r = sd_event_add_io(loop, &pool.source, pool.finished_fd, EPOLLIN, on_finished, NULL);
    return r < 0 ? fail(-r, "cannot watch the worker threads") : add_thread();
}

void workers_stop(void) {
    while (pool.n_unfinished)
        collect();
    pthread_mutex_lock(&pool.lock);
    pool.stopping = true;
    pthread_cond_broadcast(&pool.work_arrived);
    pthread_mutex_unlock(&pool.lock);
    while (pool.n_threads)
        pthread_join(pool.threads[--pool.n_threads], NULL);
    pool.source = sd_event_source_disable_unref(pool.source);
    if (pool.finished_fd >= 0)
        close(pool.finished_fd);
}

void workers_submit(Job *job) {
    pool.n_unfinished++;
    pthread_mutex_lock(&pool.lock);
    TAILQ_INSERT_TAIL(&pool.queued, job, link);
    bool all_busy = ++pool.n_queued > pool.n_idle;
    pthread_cond_signal(&pool.work_arrived);
    pthread_mutex_unlock(&pool.lock);
    /* If this fails, the job waits for one of the threads that exist. */
    if (all_busy && pool.n_threads < MAX_THREADS)
        add_thread();
}

typedef struct {
    Job job;
    int fd;
} Closing;

static void closing_run(Job *job) {
    close(CONTAINER_OF(job, Closing, job)->fd);
}

static void closing_done(Job *job) {
    free(CONTAINER_OF(job, Closing, job));
}

int workers_close(int fd) {
    Closing *closing = malloc(sizeof(*closing));

    if (!closing)
        return close(fd);
    *closing = (Closing){.job = {.run = closing_run, .done = closing_done}, .fd = fd};
    workers_submit(&closing->job);
    return 0;
}
