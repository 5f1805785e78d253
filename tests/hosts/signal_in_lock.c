/* Preloaded into llama-server. Once the file that $SIGNAL_TRIGGER names exists, the main thread gets SIGTERM
 * as it begins its next idle wait, and so while it holds the lock of the server's queue. */
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

int pthread_cond_clockwait(pthread_cond_t *cond, pthread_mutex_t *mutex, clockid_t clock_id,
                           const struct timespec *abstime) {
    __typeof__(pthread_cond_clockwait) *next = dlsym(RTLD_NEXT, "pthread_cond_clockwait");
    const char *trigger = getenv("SIGNAL_TRIGGER");

    if (trigger && gettid() == getpid() && unlink(trigger) == 0)
        raise(SIGTERM);
    return next(cond, mutex, clock_id, abstime);
}
