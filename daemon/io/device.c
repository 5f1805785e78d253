#include "daemon/io/device.h"

#include <errno.h>
#include <liburing.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/system.h"
#include "daemon/base/log.h"

/* The thread frees this itself, so that a device can go without waiting for it. */
struct RingThread {
    pthread_mutex_t lock; /* guards the next two */
    JobList inbox;
    bool stopping;

    int wake_fd;
    struct io_uring ring;
    bool has_ring;
    bool awaits_wake; /* the ring has a read of `wake_fd` */
    eventfd_t n_wakes;
};

static DeviceList devices;
static bool has_io_uring;
static LoopLoan loop_loan;
static _Thread_local const RingThread *this_thread;

static int open_ring(struct io_uring *ring) {
    /* With these flags of Linux 6.1, a read's end does not interrupt the thread. */
    int r = io_uring_queue_init(MOST_PIECES_IN_FLIGHT, ring,
                                IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN);

    if (r == -EINVAL)
        r = io_uring_queue_init(MOST_PIECES_IN_FLIGHT, ring, 0);
    /* The feature bit arrived in Linux 5.6 with IORING_OP_READ. */
    if (r < 0 || (ring->features & IORING_FEAT_RW_CUR_POS))
        return r;
    io_uring_queue_exit(ring);
    return -EOPNOTSUPP;
}

void devices_init(LoopLoan loan) {
    struct io_uring ring;
    int r = open_ring(&ring);

    loop_loan = loan;
    has_io_uring = r == 0;
    if (has_io_uring)
        io_uring_queue_exit(&ring);
    else
        log_line(LOG_WARNING, "io_uring is unavailable (%s); reading with a pool of threads", strerror(-r));
}

bool devices_have_io_uring(void) {
    return has_io_uring;
}

const DeviceList *devices_in_use(void) {
    return &devices;
}

static void read_on_worker(Job *job) {
    DeviceRead *read = CONTAINER_OF(job, DeviceRead, job);

    read->by_worker = true;
    file_read_finish(&read->file_read);
}

static void prepare(RingThread *thread, DeviceRead *read) {
    const FileRead *part = &read->file_read;
    struct io_uring_sqe *entry =
        thread->has_ring && part->file->direct ? io_uring_get_sqe(&thread->ring) : NULL;

    if (!entry) {
        workers_submit(&read->job);
        return;
    }
    io_uring_prep_read(entry, part->file->fd, part->to + part->done, (unsigned)(part->length - part->done),
                       part->offset + part->done);
    io_uring_sqe_set_data(entry, read);
}

/* It returns false once the device has gone. */
static bool take_inbox(RingThread *thread) {
    JobList reads = TAILQ_HEAD_INITIALIZER(reads);

    pthread_mutex_lock(&thread->lock);
    TAILQ_CONCAT(&reads, &thread->inbox, link);
    bool stopping = thread->stopping;
    pthread_mutex_unlock(&thread->lock);
    for (Job *job = TAILQ_FIRST(&reads), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        prepare(thread, CONTAINER_OF(job, DeviceRead, job));
    }
    return !stopping;
}

static void end_reads(JobList *ended) {
    if (TAILQ_EMPTY(ended) || !loop_loan.try_borrow(loop_loan.userdata)) {
        workers_post(ended);
        return;
    }
    for (Job *job = TAILQ_FIRST(ended), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        job->done(job);
    }
    loop_loan.give_back(loop_loan.userdata);
}

static void reap(RingThread *thread) {
    JobList ended = TAILQ_HEAD_INITIALIZER(ended);
    struct io_uring_cqe *completion;

    while (io_uring_cq_ready(&thread->ring) && io_uring_peek_cqe(&thread->ring, &completion) == 0) {
        DeviceRead *read = io_uring_cqe_get_data(completion);
        int result = completion->res;

        io_uring_cqe_seen(&thread->ring, completion);
        if (!read)
            thread->awaits_wake = false;
        else if (file_read_advance(&read->file_read, result))
            TAILQ_INSERT_TAIL(&ended, &read->job, link);
        else if (result < 0)
            /* The kernel put the read off. A worker can wait for it, where the ring might only spin. */
            workers_submit(&read->job);
        else
            prepare(thread, read);
    }
    end_reads(&ended);
}

/* One system call submits the reads, and waits for the end of one or for more of them. */
static void turn_ring(RingThread *thread) {
    struct io_uring_sqe *entry = thread->awaits_wake ? NULL : io_uring_get_sqe(&thread->ring);

    if (entry) {
        io_uring_prep_read(entry, thread->wake_fd, &thread->n_wakes, sizeof(thread->n_wakes), 0);
        io_uring_sqe_set_data(entry, NULL);
        thread->awaits_wake = true;
    }
    /* Entries that the kernel could not take are offered again soon. */
    if (io_uring_submit_and_wait(&thread->ring, thread->awaits_wake) < 0)
        poll(NULL, 0, 1);
    reap(thread);
}

static void *run_ring(void *argument) {
    RingThread *thread = argument;

    this_thread = thread;
    thread->has_ring = open_ring(&thread->ring) == 0;
    /* The kernel must be done with `n_wakes` before that is freed. */
    while (take_inbox(thread) || thread->awaits_wake)
        if (thread->has_ring)
            turn_ring(thread);
        else
            eventfd_read(thread->wake_fd, &thread->n_wakes);
    if (thread->has_ring)
        io_uring_queue_exit(&thread->ring);
    close(thread->wake_fd);
    free(thread);
    return NULL;
}

/* NULL if the daemon is out of memory, descriptors or threads. */
static RingThread *ring_thread_start(void) {
    RingThread *thread = malloc(sizeof(*thread));
    pthread_t id;

    if (!thread)
        return NULL;
    *thread = (RingThread){.lock = PTHREAD_MUTEX_INITIALIZER, .wake_fd = eventfd(0, EFD_CLOEXEC)};
    TAILQ_INIT(&thread->inbox);
    if (thread->wake_fd >= 0 && thread_start(&id, "expertd-device", run_ring, thread) == 0) {
        pthread_detach(id);
        return thread;
    }
    if (thread->wake_fd >= 0)
        close(thread->wake_fd);
    free(thread);
    return NULL;
}

Device *device_ref(uint64_t number) {
    Device *device;

    LIST_FOREACH (device, &devices, link)
        if (device->number == number)
            break;
    if (!device && (device = calloc(1, sizeof(*device)))) {
        device->number = number;
        device->opened_at = now_ns();
        meter_init(&device->meter);
        TAILQ_INIT(&device->unsent);
        LIST_INSERT_HEAD(&devices, device, link);
    }
    if (device)
        device->n_refs++;
    return device;
}

void device_unref(Device *device) {
    if (!device || --device->n_refs)
        return;
    if (device->thread) {
        /* The lock keeps the thread from freeing its descriptor before the write. */
        pthread_mutex_lock(&device->thread->lock);
        device->thread->stopping = true;
        eventfd_write(device->thread->wake_fd, 1);
        pthread_mutex_unlock(&device->thread->lock);
    }
    LIST_REMOVE(device, link);
    free(device);
}

static void read_ended(Job *job) {
    DeviceRead *read = CONTAINER_OF(job, DeviceRead, job);
    uint64_t now = now_ns();

    read->read_ns = now - read->mark.started_at;
    read->disk_ns =
        meter_finish(&read->device->meter, &read->mark, read->file_read.length, !read->file_read.error, now);
    read->ended(read);
}

void device_start(Device *device, DeviceRead *read, uint64_t now) {
    bool suits_ring = has_io_uring && read->file_read.file->direct;

    read->device = device;
    read->mark = meter_start(&device->meter, read->file_read.length, now);
    read->job = (Job){.run = read_on_worker, .done = read_ended};
    if (suits_ring && !device->thread)
        device->thread = ring_thread_start();
    if (suits_ring && device->thread)
        TAILQ_INSERT_TAIL(&device->unsent, &read->job, link);
    else
        workers_submit(&read->job);
}

void devices_submit(void) {
    Device *device;

    LIST_FOREACH (device, &devices, link) {
        if (TAILQ_EMPTY(&device->unsent))
            continue;
        pthread_mutex_lock(&device->thread->lock);
        TAILQ_CONCAT(&device->thread->inbox, &device->unsent, link);
        pthread_mutex_unlock(&device->thread->lock);
        if (device->thread != this_thread)
            eventfd_write(device->thread->wake_fd, 1);
    }
}
