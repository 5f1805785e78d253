#include "client/lib/spinner.h"

#include <sched.h>

#include "base/clock.h"
#include "base/processors.h"
#include "base/system.h"

/* A fast drive answers within this time, and waking a core that has gone idle would add a tenth. */
#define SPIN MILLISECOND
#define SPIN_PAUSE (200 * MILLISECOND)
/* The daemon may need this very core. */
#define YIELD_INTERVAL (50 * MICROSECOND)

/* Under a quota, the time that is spent spinning is missing for the computing. */
void spinner_init(Spinner *spinner) {
    spinner->spins_from = processors_quota("") < processors_allowed() ? UINT64_MAX : 0;
}

/* A busy program keeps a core that is yielded for a whole time slice, where a thread that sleeps gets it back
 * on waking. */
bool spinner_await(Spinner *spinner, bool (*has_come)(const void *userdata), const void *userdata) {
    uint64_t start = now_ns(), yielded_at = start;

    for (uint64_t now = start; now < start + SPIN && now >= spinner->spins_from; now = now_ns()) {
        if (has_come(userdata))
            return true;
        processor_relax();
        if (now < yielded_at + YIELD_INTERVAL)
            continue;
        sched_yield();
        yielded_at = now_ns();
        if (yielded_at > now + SPIN)
            spinner->spins_from = yielded_at + SPIN_PAUSE;
    }
    return false;
}
