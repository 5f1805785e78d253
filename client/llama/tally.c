#include "client/llama/tally.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/size.h"

/* "KEY:PATH". A path under /proc, unlike an inherited descriptor, survives hosts that close theirs. */
#define VARIABLE "EXPERTD_TALLY"
#define SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)

static Tally *map(int fd) {
    Tally *tally = mmap(NULL, sizeof(Tally), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

    return tally == MAP_FAILED ? NULL : tally;
}

int tally_create(Tally **ret) {
    int fd = memfd_create("expertd-tally", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    bool sized = fd >= 0 && ftruncate(fd, sizeof(Tally)) == 0 && fcntl(fd, F_ADD_SEALS, SEALS) == 0;
    Tally *tally = sized ? map(fd) : NULL;
    char value[96];

    if (!tally)
        return fail_errno("cannot create shared memory");
    tally->key = now_ns();
    snprintf(value, sizeof(value), "%" PRIu64 ":/proc/%d/fd/%d", tally->key, (int)getpid(), fd);
    *ret = tally;
    return setenv(VARIABLE, value, true) < 0 ? fail_errno("cannot set " VARIABLE) : 0;
}

/* expertctl may be gone and its process id reused, so the path may lead to anything. */
Tally *tally_inherit(void) {
    char *path = secure_getenv(VARIABLE);
    uint64_t key = path ? strtoull(path, &path, 10) : 0;
    struct stat status;

    if (!path || *path++ != ':' || stat(path, &status) < 0 || !S_ISREG(status.st_mode) ||
        status.st_size != sizeof(Tally))
        return NULL;

    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return NULL;

    Tally *tally = (fcntl(fd, F_GET_SEALS) & (SEALS | INT32_MIN)) == SEALS ? map(fd) : NULL;
    close(fd);
    if (!tally || tally->key == key)
        return tally;
    munmap(tally, sizeof(Tally));
    return NULL;
}

uint64_t tally_paged_ops(const Tally *tally) {
    return tally->counters[EXPERTD_DECODE_OPS] + tally->counters[EXPERTD_PREFILL_OPS];
}

TallyText tally_summary(const Tally *tally) {
    const _Atomic uint64_t *n = tally->counters;
    uint64_t lookups = n[EXPERTD_HITS] + n[EXPERTD_MISSES];
    uint64_t hits_per_mille = lookups ? n[EXPERTD_HITS] * 1000 / lookups : 0;
    uint64_t stalled_ms = n[EXPERTD_STALL_NS] / MILLISECOND;
    TallyText summary;

    /* Whole numbers, because the host may have set a locale. */
    int length =
        snprintf(summary.text, sizeof(summary.text),
                 "%" PRIu64 ".%" PRIu64 "%% hits, %s read, %" PRIu64 ".%02" PRIu64 " s stalled, %" PRIu64
                 " decode and %" PRIu64 " prefill ops",
                 hits_per_mille / 10, hits_per_mille % 10, size_format(n[EXPERTD_BYTES_READ]).text,
                 stalled_ms / 1000, stalled_ms % 1000 / 10, n[EXPERTD_DECODE_OPS], n[EXPERTD_PREFILL_OPS]);
    if (n[EXPERTD_PRIVATE_READS])
        snprintf(summary.text + length, sizeof(summary.text) - (size_t)length,
                 ", %" PRIu64 " slices read without the daemon", n[EXPERTD_PRIVATE_READS]);
    return summary;
}
