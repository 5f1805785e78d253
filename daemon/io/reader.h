/* Carries out the cache's reads: with io_uring and O_DIRECT, straight into the arena. Where io_uring is
 * denied, worker threads call pread(). Where O_DIRECT is refused, they read through the page cache and drop
 * the pages again. */
#pragma once

#include <liburing.h>

#include "cache/cache.h"
#include "daemon/io/model_file.h"
#include "daemon/io/workers.h"

#define MAX_READS 32

typedef struct Reader Reader;

/* Whose read it is, by id, since both may be gone when it ends. */
typedef struct {
    uint64_t peer, model;
} ReadOwner;

/* `disk_ns` is the read's share, by bytes, of the time during which it was in flight. */
typedef void (*ReadTimed)(void *userdata, ReadOwner owner, uint64_t read_ns, uint64_t disk_ns, bool failed);

typedef struct {
    Reader *reader;
    CacheRead order;
    ModelFile *source; /* NULL while this slot is free */
    char *to;
    uint64_t from, needed, done; /* `from` is aligned; `needed` runs to the slice's last byte */
    bool direct;
    int64_t result;
    Job job;
    ReadOwner owner;
    uint64_t started_at;
    double ns_per_byte_before;
} Read;

struct Reader {
    Cache *cache;
    char *arena;
    struct io_uring ring;
    sd_event_source *ring_source; /* NULL without io_uring */
    Read reads[MAX_READS];
    size_t n_reads;
    uint64_t bytes_in_flight, background_bytes;
    double ns_per_byte; /* a running sum, as of `changed_at` */
    uint64_t changed_at;
    ReadTimed timed;
    void *userdata;
    uint64_t uring_reads, pool_reads, buffered_reads, failed_reads;
};

void reader_init(Reader *reader, sd_event *loop, Cache *cache, char *arena, ReadTimed timed, void *userdata);
/* Waits for io_uring's reads. Those on worker threads end with workers_stop(). */
void reader_deinit(Reader *reader);

bool reader_has_room(const Reader *reader);
/* Returns the bytes that it will read. They go to the kernel by the next reader_submit(). */
uint64_t reader_start(Reader *reader, const CacheRead *order, ModelFile *source, ReadOwner owner);
void reader_submit(Reader *reader);
