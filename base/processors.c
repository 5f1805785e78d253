#include "base/processors.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/kernel_files.h"
#include "base/macros.h"
#include "base/text.h"

/* The columns of a processor's line in /proc/stat. Later ones are counted in these as well. */
enum { USER, NICE, SYSTEM, IDLE, IO_WAIT, IRQ, SOFT_IRQ, STOLEN, N_COLUMNS };

static cpu_set_t at_start;

/* The call fails only on a machine that has more than a set can hold. */
static cpu_set_t read_affinity(void) {
    cpu_set_t processors;

    if (sched_getaffinity(0, sizeof(processors), &processors) < 0)
        memset(&processors, 0xff, sizeof(processors));
    return processors;
}

__attribute__((constructor)) static void note_start(void) {
    at_start = read_affinity();
}

const cpu_set_t *processors_at_start(void) {
    return &at_start;
}

unsigned processors_allowed(void) {
    cpu_set_t processors = read_affinity();

    return (unsigned)CPU_COUNT(&processors);
}

/* Without a quota, the file starts with "max" or with -1. */
static double quota_of(const Ancestry *at) {
    KernelFile first, second;
    char *rest;
    const char *text =
        kernel_file_read(at->directory, at->version == 1 ? "cpu.cfs_quota_us" : "cpu.max", &first);
    long long quota = strtoll(text, &rest, 10);

    if (quota <= 0)
        return INFINITY;
    text = at->version == 1 ? kernel_file_read(at->directory, "cpu.cfs_period_us", &second) : rest;
    return (double)quota / (double)strtoll(text, NULL, 10);
}

double processors_quota(const char *root) {
    double least = INFINITY;
    Ancestry at;

    for (bool more = ancestry_begin(&at, root, "cpu"); more; more = ancestry_step(&at))
        least = fmin(least, quota_of(&at));
    return least;
}

static unsigned within_quota(unsigned n) {
    return (unsigned)fmin(MAX(n, 1), ceil(processors_quota("")));
}

unsigned processors_available(void) {
    return within_quota(processors_allowed());
}

unsigned cores_available(void) {
    KernelFile active;
    bool has_siblings = *kernel_file_read("/sys/devices/system/cpu", "smt/active", &active) == '1';

    return within_quota(processors_allowed() / (has_siblings ? 2 : 1));
}

static void add_line(ProcessorUse *use, char *numbers, bool is_nice) {
    for (int column = 0; column < N_COLUMNS; column++) {
        uint64_t ticks = strtoull(numbers, &numbers, 10);

        use->ticks += ticks;
        use->rivals += column == USER || column == SYSTEM || (column == NICE && is_nice) ? ticks : 0;
    }
    use->n_processors++;
}

ProcessorUse processors_read_use(const char *root, const cpu_set_t *set) {
    ProcessorUse use = {now_ns(), clock_ns(CLOCK_PROCESS_CPUTIME_ID)};
    bool is_nice = getpriority(PRIO_PROCESS, 0) > 0;
    char line[PATH_MAX], *numbers;

    snprintf(line, sizeof(line), "%s/proc/stat", root);

    FILE *stat = fopen(line, "re");
    if (!stat)
        return use;
    while (fgets(line, sizeof(line), stat) && text_starts_with(line, "cpu"))
        if (isdigit((unsigned char)line[3]) && CPU_ISSET(strtoul(line + 3, &numbers, 10), set))
            add_line(&use, numbers, is_nice);
    fclose(stat);
    return use;
}

double processors_held(const ProcessorUse *before, const ProcessorUse *after) {
    if (after->ticks <= before->ticks || after->rivals < before->rivals || after->own_ns < before->own_ns)
        return 0;

    double busy = (double)(after->rivals - before->rivals) / (double)(after->ticks - before->ticks);
    double own = (double)(after->own_ns - before->own_ns) / (double)(after->at - before->at);
    return fmax(busy * after->n_processors - own, 0);
}
