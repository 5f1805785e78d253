#include "client/ctl/plan/machine.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"
#include "base/kernel_files.h"
#include "base/memory.h"
#include "base/processors.h"
#include "base/system.h"
#include "client/kernels/formats.h"
#include "client/kernels/kernels.h"

/* Reads of this size, on so many threads, keep more in flight than a drive's speed times its latency. */
#define CHUNK MIB
#define DISK_THREADS 8
#define MOST_THREADS 64
/* A try spans many of the scheduler's turns, and yet all of them together take about a second. */
#define N_TRIES 3
#define MEMORY_TIME (100 * MILLISECOND)
#define DISK_TIME (200 * MILLISECOND)
#define LATENCY_TIME (20 * MILLISECOND)
#define SMALL_READ (4 * KIB)
/* It is an NVMe drive's, for one that is only described. */
#define ASSUMED_LATENCY 100e-6
/* A try counts if it had this share of the cores, or of the disk's traffic. A smaller one would make an error
 * as large as the predicted range. */
#define UNDISTURBED_SHARE 0.8
/* It has several chunks for each thread, and is quick to write. */
#define SCRATCH_FILE (64 * MIB)

#define KERNEL_TIME (5 * MILLISECOND)
#define LEAST_KERNEL_CALLS 3
/* The weights stay in a core's cache, since the memory's speed is counted apart. */
#define TIMED_WEIGHTS (256 * KIB)
#define TIMED_ROWS 32
/* It is a guess at ggml's own kernels, where expertd has none at all. */
#define ASSUMED_KERNEL ((KernelSpeed){8e9, 16e9})

/* Threads take chunks of the buffer in turn until the deadline, and read them or fill them from `fd`. */
typedef struct {
    char *buffer;
    size_t n_chunks;
    int fd; /* -1 for the memory's speed */
    uint64_t read_size, file_size, deadline;
    _Atomic uint64_t n_taken, n_bytes, running_ns;
} SpeedTest;

/* The bytes that the file's drive has read and written for everyone, or 0 if that is not known. */
static uint64_t drive_traffic(int fd) {
    enum { SECTORS_READ = 2, SECTORS_WRITTEN = 6, SECTOR = 512 };
    uint64_t sectors = 0;
    struct stat status;
    KernelFile contents;
    char name[64];

    if (fstat(fd, &status) < 0)
        return 0;
    snprintf(name, sizeof(name), "sys/dev/block/%u:%u/stat", major(status.st_dev), minor(status.st_dev));

    char *at = (char *)kernel_file_read("", name, &contents);
    for (int field = 0; field <= SECTORS_WRITTEN; field++) {
        uint64_t value = strtoull(at, &at, 10);

        sectors += field == SECTORS_READ || field == SECTORS_WRITTEN ? value : 0;
    }
    return sectors * SECTOR;
}

static uint64_t run_chunk(const SpeedTest *test, uint64_t number) {
    char *chunk = test->buffer + number % test->n_chunks * CHUNK;

    /* The C library's search is as fast as a read can be, and the byte is never there. */
    if (test->fd < 0)
        return memchr(chunk, 0, CHUNK) ? 0 : CHUNK;

    /* A large prime scatters the chunks over the file. */
    ssize_t n = pread(test->fd, chunk, test->read_size,
                      (off_t)(number * 2654435761U % MAX(test->file_size / CHUNK, 1) * CHUNK));
    return (uint64_t)MAX(n, 0);
}

static void *run_chunks(void *argument) {
    SpeedTest *test = argument;
    uint64_t start = clock_ns(CLOCK_THREAD_CPUTIME_ID);

    for (uint64_t n = 1; n && now_ns() < test->deadline; test->n_bytes += n)
        n = run_chunk(test, test->n_taken++);
    test->running_ns += clock_ns(CLOCK_THREAD_CPUTIME_ID) - start;
    return NULL;
}

/* Returns bytes a second. */
static uint64_t run_test(SpeedTest *test, size_t n_threads, uint64_t duration) {
    pthread_t threads[MOST_THREADS];
    uint64_t start = now_ns();
    size_t n_started = 0;

    test->n_bytes = test->running_ns = 0;
    test->deadline = start + duration;
    while (n_started + 1 < MIN(n_threads, MOST_THREADS) &&
           thread_start(&threads[n_started], "measure", run_chunks, test) == 0)
        n_started++;
    run_chunks(test);
    while (n_started)
        pthread_join(threads[--n_started], NULL);
    return (uint64_t)((double)test->n_bytes * SECOND / (double)(now_ns() - start));
}

/* Returns the best of several tries. It is disturbed if other programs have left none of them alone. */
static uint64_t measure(SpeedTest *test, size_t n_threads, uint64_t duration, bool *ret_disturbed) {
    uint64_t best = 0;

    *ret_disturbed = true;
    for (int tries = 0; tries < N_TRIES; tries++) {
        uint64_t traffic = drive_traffic(test->fd), speed = run_test(test, n_threads, duration);
        double had = (double)(test->fd < 0 ? test->running_ns : test->n_bytes);
        double all = (double)(test->fd < 0 ? duration * MIN(n_threads, MOST_THREADS)
                                           : drive_traffic(test->fd) - traffic);

        best = MAX(best, speed);
        *ret_disturbed &= had < all * UNDISTURBED_SHARE;
    }
    return best;
}

const char *machine_disturbance(const Machine *machine) {
    return machine->were_cores_busy ? (machine->was_disk_busy ? "the cores and the disk" : "the cores")
           : machine->was_disk_busy ? "the disk"
                                    : NULL;
}

/* The file has no name, so nothing is left behind. */
static int open_scratch_file(const SpeedTest *test) {
    char folder[PATH_MAX];

    if (!path_of_user("XDG_CACHE_HOME", ".cache", "", folder) || access(folder, W_OK) < 0)
        snprintf(folder, sizeof(folder), "/var/tmp");

    int fd = open(folder, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    bool is_written = fd >= 0;
    for (uint64_t at = 0; is_written && at < SCRATCH_FILE; at += CHUNK)
        is_written = write(fd, test->buffer, CHUNK) == CHUNK;
    if (is_written && fdatasync(fd) == 0)
        return fd;

    int r = fail_errno("cannot try the drive of %s", folder);
    if (fd >= 0)
        close(fd);
    return r;
}

static int measure_disk(Machine *machine, SpeedTest *test, const char *model) {
    size_t size = SCRATCH_FILE;

    test->fd = model ? file_open_regular(model, &size) : open_scratch_file(test);
    if (test->fd < 0)
        return test->fd;
    test->file_size = size;
    /* Where that is refused, the daemon also reads through the page cache. */
    fcntl(test->fd, F_SETFL, O_DIRECT);
    machine->disk_speed = measure(test, DISK_THREADS, DISK_TIME, &machine->was_disk_busy);
    test->read_size = SMALL_READ;
    machine->disk_latency = SMALL_READ / (double)MAX(run_test(test, 1, LATENCY_TIME), 1);
    close(test->fd);
    return machine->disk_speed ? 0 : fail(EIO, "cannot read from the drive");
}

int machine_measure(Machine *machine, const char *model) {
    uint64_t n_cores = cores_available();

    machine->n_cores = machine->n_cores ? machine->n_cores : n_cores;
    machine->disk_latency = machine->disk_latency > 0 ? machine->disk_latency : ASSUMED_LATENCY;
    if (machine->disk_speed && machine->memory_speed)
        return 0;

    /* Neither speed is the true one in a buffer that the processor's cache holds. */
    uint64_t wanted = MIN(MAX(4 * (uint64_t)MAX(sysconf(_SC_LEVEL3_CACHE_SIZE), 0), 128 * MIB), 512 * MIB);
    size_t size = align_up(MIN(wanted, memory_read("").available / 4) + 1, huge_page_size());
    SpeedTest test = {aligned_alloc(huge_page_size(), size), size / CHUNK, -1, CHUNK};
    if (!test.buffer)
        return fail_no_memory();
    madvise(test.buffer, size, MADV_HUGEPAGE);
    memset(test.buffer, 1, size);
    /* A drive or a file system may compress what repeats. */
    for (unsigned short seed[3] = {0}, *at = (unsigned short *)test.buffer; (char *)at < test.buffer + CHUNK;
         at++)
        *at = (unsigned short)(nrand48(seed) | 0x101);
    if (!machine->memory_speed)
        machine->memory_speed = MAX(measure(&test, n_cores, MEMORY_TIME, &machine->were_cores_busy), 1);

    int r = machine->disk_speed ? 0 : measure_disk(machine, &test, model);
    free(test.buffer);
    return r;
}

/* Time without a core does not count, and the best call does, since the first finds cold caches. */
static double time_kernel(const KernelPlan *plan, const KernelJob *job) {
    uint64_t best = UINT64_MAX, start = clock_ns(CLOCK_THREAD_CPUTIME_ID), deadline = start + KERNEL_TIME;

    for (int n_calls = 0; n_calls < LEAST_KERNEL_CALLS || start < deadline; n_calls++) {
        kernel_multiply(plan, job);

        uint64_t end = clock_ns(CLOCK_THREAD_CPUTIME_ID);
        best = MIN(best, end - start + 1);
        start = end;
    }
    return (double)(plan->n_inputs * job->end_output * job->n_rows) * SECOND / (double)best;
}

static Chain first_chain(const KernelPlan *plan, const Chain *choices) {
    while (!kernel_has_chain(plan, *choices))
        choices++;
    return *choices;
}

/* A kernel's time does not depend on its numbers, so all are zero, and so is the codebook. */
static KernelSpeed measure_kernel(WeightType type, size_t n_inputs) {
    static _Alignas(CACHE_LINE) float weights[TIMED_WEIGHTS + KERNEL_OUTPUTS * LONGEST_TIMED_ROW];
    static _Alignas(CACHE_LINE) float rows[TIMED_ROWS * 2 * LONGEST_TIMED_ROW];
    static float results[TIMED_ROWS][TIMED_WEIGHTS / TIMED_ROW_STEP];
    KernelPlan plan = {kernel_isa(), type, n_inputs, .codebook = (const Codebook *)weights, .few_rows = 1};
    size_t n_outputs = align_up(TIMED_WEIGHTS / n_inputs, KERNEL_OUTPUTS);
    const void *inputs[TIMED_ROWS];
    float *outputs[TIMED_ROWS];

    if (!plan.isa)
        return ASSUMED_KERNEL;
    /* Pages that were never written are all one page, which caches treat quite differently. */
    memset(weights, 0, n_outputs * format_row_size(format_of(type), n_inputs));
    memset(rows, 0, TIMED_ROWS * kernel_input_size(&plan));
    plan.few = first_chain(&plan, (Chain[]){CHAIN_PAIRS, CHAIN_AVX512, CHAIN_AVX2, CHAIN_LANES});
    plan.many = kernel_has_chain(&plan, CHAIN_TILE) ? CHAIN_TILE : plan.few;
    for (size_t row = 0; row < TIMED_ROWS; row++) {
        inputs[row] = (char *)rows + row * kernel_input_size(&plan);
        outputs[row] = results[row];
    }

    KernelJob one = {(const uint8_t *)weights, 0, n_outputs, 1, inputs, outputs}, many = one;
    many.n_rows = TIMED_ROWS;
    return (KernelSpeed){time_kernel(&plan, &one), time_kernel(&plan, &many)};
}

/* ggml's kernels for the other types are taken to be half as fast as expertd's for Q4_K. */
KernelSpeed machine_kernel_speed(Machine *machine, uint32_t type, uint64_t n_inputs) {
    bool is_own = format_of((int)type).size;
    WeightType timed = is_own ? (WeightType)type : Q4_K;
    size_t step = (MIN(MAX(n_inputs, 1), LONGEST_TIMED_ROW) - 1) / TIMED_ROW_STEP;
    KernelSpeed *speed = &machine->kernels[timed][step];

    if (speed->one_row == 0)
        *speed = measure_kernel(timed, (step + 1) * TIMED_ROW_STEP);
    return is_own ? *speed : (KernelSpeed){speed->one_row / 2, speed->many_rows / 2};
}
