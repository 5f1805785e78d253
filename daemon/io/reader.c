#include "daemon/io/reader.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/macros.h"
#include "daemon/base/log.h"

/* Enough to keep a drive busy. More would only put one client's prompt in front of another's next token. */
#define BYTES_IN_FLIGHT (8 * MIB)
#define FEWEST_READS 4

static uint64_t read_length(const Read *read) {
    return align_up(read->needed, READ_UNIT);
}

static void advance_clock(Reader *reader) {
    uint64_t now = now_ns();

    if (reader->bytes_in_flight)
        reader->ns_per_byte += (double)(now - reader->changed_at) / (double)reader->bytes_in_flight;
    else
        reader->ns_per_byte = 0;
    reader->changed_at = now;
}

static void issue(Read *read) {
    Reader *reader = read->reader;

    read->direct = read->source->direct;
    if (!read->direct || !reader->ring_source) {
        workers_submit(&read->job);
        return;
    }

    /* The ring has an entry for every slot. */
    struct io_uring_sqe *sqe = io_uring_get_sqe(&reader->ring);
    io_uring_prep_read(sqe, read->source->fd, read->to + read->done,
                       (unsigned)(read_length(read) - read->done), read->from + read->done);
    io_uring_sqe_set_data(sqe, read);
}

static void finish(Read *read, int error) {
    Reader *reader = read->reader;

    if (error) {
        /* A failing drive fails thousands of reads. */
        reader->failed_reads++;
        if (powerof2(reader->failed_reads))
            log_line(LOG_ERR, "cannot read %" PRIu64 " bytes at offset %" PRIu64 " of a model file: %s",
                     read->needed, read->from, error == ENODATA ? "it has been truncated" : strerror(error));
    } else if (!read->direct) {
        reader->buffered_reads++;
    } else {
        (*(reader->ring_source ? &reader->uring_reads : &reader->pool_reads))++;
    }
    advance_clock(reader);
    reader->timed(reader->userdata, read->owner, reader->changed_at - read->started_at,
                  (uint64_t)((reader->ns_per_byte - read->ns_per_byte_before) * (double)read_length(read)),
                  error);
    cache_read_done(reader->cache, &read->order, error);
    model_file_unref(read->source);
    read->source = NULL;
    reader->bytes_in_flight -= read_length(read);
    reader->background_bytes -= read->order.request_id ? 0 : read_length(read);
    reader->n_reads--;
}

static void handle_result(Read *read) {
    if (read->result == -EINVAL && read->direct) {
        if (read->source->direct)
            log_line(LOG_WARNING, "a file system refused an O_DIRECT read; using buffered reads");
        read->source->direct = false;
        issue(read);
    } else if (read->result == -EINTR) {
        issue(read);
    } else if (read->result < 0) {
        finish(read, (int)-read->result);
    } else if (read->done + (uint64_t)read->result >= read->needed) {
        finish(read, 0);
    } else {
        uint64_t gained =
            read->direct ? align_down((uint64_t)read->result, READ_UNIT) : (uint64_t)read->result;

        read->done += gained;
        if (gained)
            issue(read);
        else
            finish(read, ENODATA);
    }
}

static void read_on_worker(Job *job) {
    Read *read = CONTAINER_OF(job, Read, job);
    size_t length = read_length(read) - read->done;
    off_t from = (off_t)(read->from + read->done);
    int fd = read->source->fd;

    if (!read->direct) {
        fcntl(fd, F_SETFL, 0);
        posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
    }
    read->result = pread(fd, read->to + read->done, length, from);
    if (read->result < 0)
        read->result = -errno;
    if (!read->direct)
        posix_fadvise(fd, from, (off_t)length, POSIX_FADV_DONTNEED);
}

static void worker_finished(Job *job) {
    handle_result(CONTAINER_OF(job, Read, job));
}

static void reap(Reader *reader) {
    struct io_uring_cqe *cqe;

    while (io_uring_peek_cqe(&reader->ring, &cqe) == 0) {
        Read *read = io_uring_cqe_get_data(cqe);

        read->result = cqe->res;
        io_uring_cqe_seen(&reader->ring, cqe);
        handle_result(read);
    }
}

static int on_completions(sd_event_source *source, int fd, uint32_t events, void *reader) {
    reap(reader);
    return 0;
}

static int open_ring(Reader *reader, sd_event *loop) {
    int r = io_uring_queue_init(MAX_READS, &reader->ring, 0);

    if (r < 0)
        return r;
    /* The feature bit arrived in Linux 5.6 with IORING_OP_READ. */
    if (reader->ring.features & IORING_FEAT_RW_CUR_POS)
        r = sd_event_add_io(loop, &reader->ring_source, reader->ring.ring_fd, EPOLLIN, on_completions,
                            reader);
    else
        r = -EOPNOTSUPP;
    if (r < 0)
        io_uring_queue_exit(&reader->ring);
    return r;
}

void reader_init(Reader *reader, sd_event *loop, Cache *cache, char *arena, ReadTimed timed, void *userdata) {
    *reader = (Reader){.cache = cache, .arena = arena, .timed = timed, .userdata = userdata};

    int r = open_ring(reader, loop);
    if (r < 0)
        log_line(LOG_WARNING, "io_uring is unavailable (%s); reading with a pool of threads", strerror(-r));
}

static bool ring_is_busy(const Reader *reader) {
    for (const Read *read = reader->reads; read < reader->reads + MAX_READS; read++)
        if (read->source && read->direct)
            return true;
    return false;
}

void reader_deinit(Reader *reader) {
    if (!reader->ring_source)
        return;
    while (ring_is_busy(reader) && io_uring_submit_and_wait(&reader->ring, 1) >= 0)
        reap(reader);
    reader->ring_source = sd_event_source_disable_unref(reader->ring_source);
    io_uring_queue_exit(&reader->ring);
}

bool reader_has_room(const Reader *reader) {
    return reader->n_reads < FEWEST_READS ||
           (reader->n_reads < MAX_READS && reader->bytes_in_flight < BYTES_IN_FLIGHT);
}

uint64_t reader_start(Reader *reader, const CacheRead *order, ModelFile *source, ReadOwner owner) {
    const Slice *slice = order->slice;
    Read *read = reader->reads;

    while (read->source)
        read++;
    advance_clock(reader);
    *read = (Read){
        .reader = reader,
        .order = *order,
        .source = model_file_ref(source),
        .to = reader->arena + slice->block->offset,
        .from = align_down(slice->offset, READ_UNIT),
        .needed = slice->offset % READ_UNIT + slice->length,
        .job = {.run = read_on_worker, .done = worker_finished},
        .owner = owner,
        .started_at = reader->changed_at,
        .ns_per_byte_before = reader->ns_per_byte,
    };
    reader->n_reads++;
    reader->bytes_in_flight += read_length(read);
    reader->background_bytes += order->request_id ? 0 : read_length(read);
    issue(read);
    return read_length(read);
}

void reader_submit(Reader *reader) {
    /* Entries that the kernel cannot take now stay in the ring for the next call. */
    if (reader->ring_source && io_uring_sq_ready(&reader->ring))
        io_uring_submit(&reader->ring);
}
