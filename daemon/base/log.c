#include "daemon/base/log.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#define SD_JOURNAL_SUPPRESS_LOCATION
#include <systemd/sd-journal.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/system.h"
#include "base/text.h"

#define N_ENTRIES 64
/* Waiting briefly means that a line is usually there by the time that a client hears of its cause. */
#define WRITE_TIMEOUT (20 * MILLISECOND)

typedef struct {
    int priority;
    PlainLine line;
    char field[320];
} LogEntry;

static struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool has_thread;
    uint64_t n_queued, n_written;
    LogEntry entries[N_ENTRIES];
} queue = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

/* The variable is inherited by programs whose standard error has since been redirected. */
static bool stderr_is_journal(void) {
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat status;
    char ours[48];

    if (!stream || fstat(STDERR_FILENO, &status) < 0)
        return false;
    snprintf(ours, sizeof(ours), "%" PRIu64 ":%" PRIu64, (uint64_t)status.st_dev, (uint64_t)status.st_ino);
    return strcmp(stream, ours) == 0;
}

static void write_entry(const LogEntry *entry) {
    if (!stderr_is_journal() || sd_journal_send("MESSAGE=%s", entry->line.text, "PRIORITY=%d",
                                                entry->priority, "%s", entry->field, NULL) < 0)
        dprintf(STDERR_FILENO, "expertd: %s\n", entry->line.text);
}

static void *write_entries(void *unused) {
    pthread_mutex_lock(&queue.lock);
    for (;;) {
        while (queue.n_written == queue.n_queued)
            pthread_cond_wait(&queue.changed, &queue.lock);
        pthread_mutex_unlock(&queue.lock);
        write_entry(&queue.entries[queue.n_written % N_ENTRIES]);
        pthread_mutex_lock(&queue.lock);
        queue.n_written++;
        pthread_cond_broadcast(&queue.changed);
    }
    return NULL;
}

int log_start_thread(void) {
    pthread_t thread;
    int r = thread_start(&thread, "expertd-log", write_entries, NULL);

    queue.has_thread = r == 0;
    return r;
}

/* The lock is held. */
static void await_writer(uint64_t timeout) {
    struct timespec deadline = timespec_of(now_ns() + timeout);

    while (queue.n_written < queue.n_queued)
        if (pthread_cond_clockwait(&queue.changed, &queue.lock, CLOCK_MONOTONIC, &deadline))
            return;
}

void log_flush(void) {
    pthread_mutex_lock(&queue.lock);
    await_writer(SECOND);
    pthread_mutex_unlock(&queue.lock);
}

static void log_with(int priority, const char *field, const char *value, const char *format,
                     va_list arguments) {
    LogEntry entry = {priority, text_format_plain(format, arguments)};

    snprintf(entry.field, sizeof(entry.field), "%s=%s", field, value);
    if (!queue.has_thread) {
        write_entry(&entry);
        return;
    }
    pthread_mutex_lock(&queue.lock);
    bool keeps_up = queue.n_written == queue.n_queued;
    if (queue.n_queued - queue.n_written < N_ENTRIES)
        queue.entries[queue.n_queued++ % N_ENTRIES] = entry;
    pthread_cond_broadcast(&queue.changed);
    if (keeps_up)
        await_writer(WRITE_TIMEOUT);
    pthread_mutex_unlock(&queue.lock);
}

void log_line(int priority, const char *format, ...) {
    va_list arguments;

    va_start(arguments, format);
    log_with(priority, "EXPERTD_VERSION", EXPERTD_VERSION, format, arguments);
    va_end(arguments);
}

void log_model(int priority, const char *name, const char *format, ...) {
    va_list arguments;

    va_start(arguments, format);
    log_with(priority, "EXPERTD_MODEL", name, format, arguments);
    va_end(arguments);
}

void log_client(int priority, int pid, const char *format, ...) {
    va_list arguments;
    char number[16];

    snprintf(number, sizeof(number), "%d", pid);
    va_start(arguments, format);
    log_with(priority, "EXPERTD_CLIENT_PID", number, format, arguments);
    va_end(arguments);
}
