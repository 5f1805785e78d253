/* The processors that this process can have, and how many of them other programs are using. */
#pragma once

#include <sched.h>
#include <stdint.h>

/* Those that the process could run on when it started, before llama.cpp bound any thread to a core. */
const cpu_set_t *processors_at_start(void);
/* How many processors this thread may run on. */
unsigned processors_allowed(void);
/* The least quota of any cgroup above this process, in processors, or infinity. `root` is put before /proc
 * and /sys. */
double processors_quota(const char *root);
/* The lesser of those two, rounded up. */
unsigned processors_available(void);
/* The same without the siblings of a core, on which llama.cpp runs no thread. */
unsigned cores_available(void);

/* What a set of processors has done so far. */
typedef struct {
    uint64_t at, own_ns;    /* the time, and this process's processor time */
    uint64_t ticks, rivals; /* all of the set's, and those of programs that do not give way to this one */
    unsigned n_processors;
} ProcessorUse;

ProcessorUse processors_read_use(const char *root, const cpu_set_t *set);
/* How many processors other programs held in between, on average. It is 0 where the kernel does not tell. */
double processors_held(const ProcessorUse *before, const ProcessorUse *after);
