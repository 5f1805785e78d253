#include "proto/run_stats.h"

#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/size.h"
#include "base/system.h"

/* This only ends the wait for an expertctl that has hung. */
#define START_TIMEOUT (15 * SECOND)
#define POLL_MICROSECONDS 2000
#define SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)

static RunStats *map(int fd) {
    RunStats *stats = mmap(NULL, sizeof(RunStats), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

    return stats == MAP_FAILED ? NULL : stats;
}

int run_stats_create(RunStats **ret) {
    int fd = fd_above_stdio(memfd_create("expertd-run-stats", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    bool sized = fd >= 0 && ftruncate(fd, sizeof(RunStats)) == 0 && fcntl(fd, F_ADD_SEALS, SEALS) == 0;
    RunStats *stats = sized ? map(fd) : NULL;
    char value[96];

    if (!stats)
        return fail_errno("cannot create shared memory");
    stats->key = now_ns();
    snprintf(value, sizeof(value), "%" PRIu64 ":/proc/%d/fd/%d", stats->key, (int)getpid(), fd);
    *ret = stats;
    return setenv(RUN_STATS_VARIABLE, value, true) < 0 ? fail_errno("cannot set " RUN_STATS_VARIABLE) : 0;
}

/* expertctl may be gone and its process id reused, so the path may lead to anything. */
static RunStats *inherit(void) {
    char *path = secure_getenv(RUN_STATS_VARIABLE);
    uint64_t key = path ? strtoull(path, &path, 10) : 0;
    struct stat status;

    if (!path || *path++ != ':' || stat(path, &status) < 0 || !S_ISREG(status.st_mode) ||
        status.st_size != sizeof(RunStats))
        return NULL;

    int fd = fd_above_stdio(open(path, O_RDWR | O_CLOEXEC));
    if (fd < 0)
        return NULL;

    RunStats *stats = (fcntl(fd, F_GET_SEALS) & (SEALS | INT32_MIN)) == SEALS ? map(fd) : NULL;
    close(fd);
    if (!stats || stats->key == key)
        return stats;
    munmap(stats, sizeof(RunStats));
    return NULL;
}

static RunStats *current;

static void choose_current(void) {
    static RunStats own;

    current = inherit();
    if (!current)
        current = &own;
}

RunStats *run_stats_current(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, choose_current);
    return current;
}

int run_stats_open_mailbox(RunStats *stats) {
    Mailbox *mailbox = &stats->mailbox;
    struct stat pipe_status, errors = {0};
    int ends[2];

    /* The writing end stays open, or the pipe would be readable whenever it has no other writer. */
    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) < 0 || fstat(ends[1], &pipe_status) < 0)
        return fail_errno("cannot create a pipe");
    fstat(STDERR_FILENO, &errors);
    *mailbox = (Mailbox){"", pipe_status.st_ino, errors.st_dev, errors.st_ino};
    snprintf(mailbox->path, sizeof(mailbox->path), "/proc/%d/fd/%d", (int)getpid(), ends[1]);
    return ends[0];
}

/* The pipe is opened for reading too, so that a write can raise no SIGPIPE. */
static bool post(const Mailbox *mailbox, const Mail *mail) {
    struct stat status;
    bool is_there =
        stat(mailbox->path, &status) == 0 && S_ISFIFO(status.st_mode) && status.st_ino == mailbox->inode;
    int fd = is_there ? fd_above_stdio(open(mailbox->path, O_RDWR | O_CLOEXEC | O_NONBLOCK)) : -1;
    bool is_sent = fd >= 0 && write(fd, mail, sizeof(*mail)) == sizeof(*mail);

    if (fd >= 0)
        close(fd);
    return is_sent;
}

void run_stats_repeat(const RunStats *stats, const char *text) {
    const Mailbox *mailbox = &stats->mailbox;
    Mail mail = {MAIL_REPEAT};
    struct stat errors;

    snprintf(mail.text, sizeof(mail.text), "%s", text);
    if (fstat(STDERR_FILENO, &errors) < 0 || errors.st_dev != mailbox->stderr_device ||
        errors.st_ino != mailbox->stderr_inode)
        post(mailbox, &mail);
}

void run_stats_start_own_daemon(RunStats *stats) {
    uint64_t deadline = now_ns() + START_TIMEOUT;

    if (stats->has_tried_own_daemon || !post(&stats->mailbox, &(Mail){MAIL_START_OWN_DAEMON}))
        return;
    while (!stats->has_tried_own_daemon && now_ns() < deadline)
        usleep(POLL_MICROSECONDS);
    stats->has_tried_own_daemon = true;
}

/* An engine need not count its operations. */
static bool has_operations(const RunStats *stats) {
    return stats->counters[RUN_DECODE_OPS] || stats->counters[RUN_PREFILL_OPS] ||
           stats->counters[RUN_BYTES_UPLOADED];
}

bool run_stats_was_paged(const RunStats *stats) {
    return has_operations(stats) || stats->counters[RUN_HITS] || stats->counters[RUN_MISSES];
}

PRINTF_LIKE(2, 3) static void append(RunStatsText *summary, const char *format, ...) {
    size_t length = strlen(summary->text);
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(summary->text + length, sizeof(summary->text) - length, format, arguments);
    va_end(arguments);
}

static void append_kernels(RunStatsText *summary, const RunStats *stats, KernelUse how, const char *whose,
                           const char *what) {
    bool is_first = true;

    for (const TypeUse *type = stats->types; type < stats->types + N_ELEMENTS(stats->types); type++) {
        if (!type->seen[how])
            continue;
        if (is_first)
            append(summary, "; %.7s %s for", whose, what);
        append(summary, " %.7s", type->name);
        is_first = false;
    }
}

RunStatsText run_stats_summary(const RunStats *stats, bool is_verbose) {
    const char *variable = getenv("EXPERTD_VERBOSE");
    const _Atomic uint64_t *n = stats->counters;
    uint64_t lookups = n[RUN_HITS] + n[RUN_MISSES];
    uint64_t hits_per_mille = lookups ? n[RUN_HITS] * 1000 / lookups : 0;
    uint64_t stalled_ms = n[RUN_STALL_NS] / MILLISECOND;
    RunStatsText summary = {""};

    is_verbose |= variable && strcmp(variable, "1") == 0;
    /* Whole numbers, because the host may have set a locale. */
    append(&summary, "%" PRIu64 ".%" PRIu64 "%% hits, %s read, %" PRIu64 ".%02" PRIu64 " s stalled",
           hits_per_mille / 10, hits_per_mille % 10, size_format(n[RUN_BYTES_READ]).text, stalled_ms / 1000,
           stalled_ms % 1000 / 10);
    if (is_verbose && has_operations(stats))
        append(&summary, ", %" PRIu64 " decode and %" PRIu64 " prefill ops", n[RUN_DECODE_OPS],
               n[RUN_PREFILL_OPS]);
    if (n[RUN_BYTES_UPLOADED])
        append(&summary, ", %s uploaded", size_format(n[RUN_BYTES_UPLOADED]).text);
    if (n[RUN_PRIVATE_READS])
        append(&summary, ", %" PRIu64 " slices read without the daemon", n[RUN_PRIVATE_READS]);
    for (Phase phase = 0; phase < N_PHASES; phase++)
        if (stats->paces[phase].tokens)
            append(&summary, "; %s at %s tokens/s", phase == PHASE_PROMPT ? "prompts" : "generation",
                   speed_format(pace_speed(&stats->paces[phase])).text);
    if (!is_verbose)
        return summary;
    if (stats->n_layers)
        append(&summary, "; %u of %u routers found", stats->n_routers, stats->n_layers);
    append_kernels(&summary, stats, USE_OWN, stats->instructions, "kernels");
    append_kernels(&summary, stats, USE_GGML, "ggml's", "kernels");
    append_kernels(&summary, stats, USE_OWN_DENSE, "dense", "kernels");
    append_kernels(&summary, stats, USE_OWN_ATTENTION, "own", "attention");
    append_kernels(&summary, stats, USE_GGML_ATTENTION, "ggml's", "attention");
    return summary;
}
