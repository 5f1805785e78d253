#include "daemon/io/workers.h"

#include <errno.h>
#include <malloc.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/error.h"
#include "base/system.h"
#include "base/text.h"

/* Starting a thread costs little, so these only have to spare a steady load from doing it again and again. */
#define IDLE_THREADS_KEPT 4
#define IDLE_TIMEOUT (5 * SECOND)

static struct {
    pthread_mutex_t lock; /* guards the next six */
    pthread_cond_t work_arrived;
    JobList queued, finished;
    size_t n_idle; /* counts threads that are starting too */
    size_t n_unfinished;
    bool signalled; /* `finished_fd` is readable, or is about to be */

    int finished_fd;
    sd_event_source *source;
} pool = {
    .lock = PTHREAD_MUTEX_INITIALIZER,
    .work_arrived = PTHREAD_COND_INITIALIZER,
    .queued = TAILQ_HEAD_INITIALIZER(pool.queued),
    .finished = TAILQ_HEAD_INITIALIZER(pool.finished),
    .finished_fd = -1,
};

void job_result_keep(JobResult *outcome, int result) {
    outcome->result = result;
    if (result < 0)
        text_copy_plain(outcome->cause, sizeof(outcome->cause), error_text());
}

int job_result_take(const JobResult *outcome) {
    return outcome->result < 0 ? fail(-outcome->result, "%s", outcome->cause) : outcome->result;
}

/* The lock is held, and is released. */
static void signal_finished(void) {
    bool wakes = !pool.signalled;

    pool.signalled = true;
    pthread_mutex_unlock(&pool.lock);
    if (wakes)
        eventfd_write(pool.finished_fd, 1);
}

/* The lock is held. It returns NULL if this thread is no longer needed. */
static Job *await_job(void) {
    struct timespec deadline = timespec_of(now_ns() + IDLE_TIMEOUT);
    bool timed_out = false;

    while (TAILQ_EMPTY(&pool.queued))
        if (pool.n_idle <= IDLE_THREADS_KEPT)
            pthread_cond_wait(&pool.work_arrived, &pool.lock);
        else if (timed_out)
            return NULL;
        else
            timed_out = pthread_cond_clockwait(&pool.work_arrived, &pool.lock, CLOCK_MONOTONIC, &deadline);

    Job *job = TAILQ_FIRST(&pool.queued);
    TAILQ_REMOVE(&pool.queued, job, link);
    return job;
}

static void *work(void *unused);

/* The new thread has been counted as idle. If it cannot start, jobs wait for the threads that exist. */
static int add_thread(void) {
    pthread_t thread;
    int r = thread_start(&thread, "expertd-worker", work, NULL);

    if (r == 0)
        return pthread_detach(thread);
    pthread_mutex_lock(&pool.lock);
    pool.n_idle--;
    pthread_mutex_unlock(&pool.lock);
    return r;
}

static void *work(void *unused) {
    pthread_mutex_lock(&pool.lock);
    for (Job *job; (job = await_job());) {
        /* The last idle thread starts its successor, so the event loop never has to. */
        bool is_last = pool.n_idle == 1;

        pool.n_idle -= !is_last;
        pthread_mutex_unlock(&pool.lock);
        if (is_last)
            add_thread();
        job->run(job);
        pthread_mutex_lock(&pool.lock);
        pool.n_idle++;
        TAILQ_INSERT_TAIL(&pool.finished, job, link);
        signal_finished();
        pthread_mutex_lock(&pool.lock);
    }
    pool.n_idle--;
    pthread_mutex_unlock(&pool.lock);
    return NULL;
}

/* The descriptor stays readable while jobs are left, so the rest get a later turn. */
static int on_finished(sd_event_source *source, int fd, uint32_t events, void *unused) {
    uint64_t deadline = now_ns() + TIME_PER_TURN;

    do {
        eventfd_t count;

        pthread_mutex_lock(&pool.lock);
        Job *job = TAILQ_FIRST(&pool.finished);
        if (job) {
            TAILQ_REMOVE(&pool.finished, job, link);
            pool.n_unfinished--;
        } else {
            eventfd_read(fd, &count);
            pool.signalled = false;
        }
        pthread_mutex_unlock(&pool.lock);
        if (!job)
            break;
        job->done(job);
    } while (now_ns() < deadline);
    return 0;
}

int workers_start(sd_event *loop) {
    pool.finished_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (pool.finished_fd < 0)
        return fail_errno("cannot create an eventfd");

    int r = sd_event_add_io(loop, &pool.source, pool.finished_fd, EPOLLIN, on_finished, NULL);
    if (r < 0)
        return fail(-r, "cannot poll the worker threads");
    pool.n_idle = 1;
    return add_thread();
}

bool workers_are_busy(void) {
    pthread_mutex_lock(&pool.lock);
    bool busy = pool.n_unfinished;
    pthread_mutex_unlock(&pool.lock);
    return busy;
}

void workers_stop(void) {
    pool.source = sd_event_source_disable_unref(pool.source);
}

void workers_submit(Job *job) {
    pthread_mutex_lock(&pool.lock);
    pool.n_unfinished++;
    TAILQ_INSERT_TAIL(&pool.queued, job, link);
    pthread_mutex_unlock(&pool.lock);
    pthread_cond_signal(&pool.work_arrived);
}

void workers_post(JobList *finished) {
    const Job *job;

    if (TAILQ_EMPTY(finished))
        return;
    pthread_mutex_lock(&pool.lock);
    TAILQ_FOREACH (job, finished, link)
        pool.n_unfinished++;
    TAILQ_CONCAT(&pool.finished, finished, link);
    signal_finished();
}

void workers_wake_loop(void) {
    pthread_mutex_lock(&pool.lock);
    signal_finished();
}

/* A call that nobody waits for. Without a function, it closes `fd`. */
typedef struct {
    Job job;
    void (*function)(void *);
    void *argument;
    int fd;
    Charge charge;
} Deferred;

static void deferred_run(Job *job) {
    const Deferred *deferred = CONTAINER_OF(job, Deferred, job);

    if (deferred->function)
        deferred->function(deferred->argument);
    else
        close(deferred->fd);
}

static void deferred_done(Job *job) {
    Deferred *deferred = CONTAINER_OF(job, Deferred, job);

    charge_force(&deferred->charge, 0);
    free(deferred);
}

static void defer(Deferred call) {
    Deferred *deferred = malloc(sizeof(*deferred));

    if (!deferred) {
        deferred_run(&call.job);
        return;
    }
    *deferred = call;
    deferred->job = (Job){.run = deferred_run, .done = deferred_done};
    charge_force(&deferred->charge, 1);
    workers_submit(&deferred->job);
}

void workers_defer(void (*function)(void *), void *argument) {
    defer((Deferred){.function = function, .argument = argument});
}

void workers_free(void *memory) {
    if (malloc_usable_size(memory) < LARGE_ALLOCATION)
        free(memory);
    else
        workers_defer(free, memory);
}

void workers_close(int fd, User *payer) {
    defer((Deferred){.fd = fd, .charge = {payer, RESOURCE_DESCRIPTORS}});
}
