#include "client/lib/helpers.h"

#include "base/macros.h"
#include "base/processors.h"
#include "base/system.h"

/* So many keep a drive busy, and go through its bytes about as fast as memory delivers. */
#define MOST_THREADS 8

void helpers_run(const char *name, size_t most, void *(*work)(void *), void *argument) {
    pthread_t helpers[MOST_THREADS - 1];
    size_t n_helpers = 0, n_processors = processors_available();

    most = MIN(MIN(most, MOST_THREADS), 2 * n_processors);
    while (n_helpers + 1 < most && thread_start(&helpers[n_helpers], name, work, argument) == 0)
        n_helpers++;
    work(argument);
    while (n_helpers)
        pthread_join(helpers[--n_helpers], NULL);
}
