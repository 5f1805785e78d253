#include "client/mx/engine.h"

#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/processors.h"
#include "base/system.h"

#define MOST_THREADS 1024
/* Threads spin first, because one token's phases follow each other sooner than a sleeper would wake. */
#define SPIN (200 * MICROSECOND)

const char *expertd_mx_error(void) {
    return error_text();
}

static void take_pieces(expertd_mx_engine *engine, unsigned thread) {
    for (size_t piece; (piece = engine->next_piece++) < engine->n_pieces;)
        engine->function(engine->job, piece, thread);
}

static bool has_new_round(const expertd_mx_engine *engine, uint64_t seen) {
    return engine->round != seen;
}

static bool is_idle(const expertd_mx_engine *engine, uint64_t unused) {
    return !engine->n_working;
}

static void await(expertd_mx_engine *engine, bool (*condition)(const expertd_mx_engine *, uint64_t),
                  uint64_t argument) {
    for (uint64_t end = now_ns() + SPIN; now_ns() < end; sched_yield())
        if (condition(engine, argument))
            return;
    pthread_mutex_lock(&engine->lock);
    while (!condition(engine, argument))
        pthread_cond_wait(&engine->changed, &engine->lock);
    pthread_mutex_unlock(&engine->lock);
}

static void announce(expertd_mx_engine *engine, unsigned new_rounds) {
    pthread_mutex_lock(&engine->lock);
    engine->round += new_rounds;
    pthread_cond_broadcast(&engine->changed);
    pthread_mutex_unlock(&engine->lock);
}

static void *help(void *argument) {
    expertd_mx_engine *engine = argument;
    unsigned thread = ++engine->n_named;

    for (uint64_t seen = 0; await(engine, has_new_round, seen), !engine->stopping; seen++) {
        take_pieces(engine, thread);
        if (!--engine->n_working)
            announce(engine, 0);
    }
    return NULL;
}

void engine_share(expertd_mx_engine *engine, PieceFunction function, const void *job, size_t n_pieces) {
    engine->function = function;
    engine->job = job;
    engine->n_pieces = n_pieces;
    engine->next_piece = 0;
    if (n_pieces > 1) {
        engine->n_working = engine->n_threads - 1;
        announce(engine, 1);
    }
    take_pieces(engine, 0);
    await(engine, is_idle, 0);
}

static const VectorPath *find_path(expertd_mx_path wanted) {
    bool any = wanted == EXPERTD_MX_BEST_PATH;

#ifdef __x86_64__
    if ((any || wanted == EXPERTD_MX_AVX512) && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("avx512bw"))
        return &path_avx512;
    /* Every processor with these two also has F16C. */
    if ((any || wanted == EXPERTD_MX_AVX2) && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return &path_avx2;
#endif
    return any || wanted == EXPERTD_MX_PORTABLE ? &path_portable : NULL;
}

static size_t cache_bytes(int name, size_t otherwise) {
    long bytes = sysconf(name);

    return bytes > 0 ? (size_t)bytes : otherwise;
}

int expertd_mx_engine_new(unsigned n_threads, expertd_mx_path path, expertd_mx_schedule schedule,
                          expertd_mx_engine **ret) {
    if (!ret)
        return fail_null_argument();
    if (n_threads > MOST_THREADS || (unsigned)schedule > EXPERTD_MX_STREAMED)
        return fail(EINVAL, "an engine has at most %d threads, and one of the known schedules", MOST_THREADS);
    if (!find_path(path))
        return fail(ENOTSUP, "this processor does not have the instructions of that path");
    if (!n_threads)
        n_threads = processors_available();

    expertd_mx_engine *engine = calloc(1, sizeof(*engine) + n_threads * sizeof(pthread_t));
    if (!engine)
        return fail_no_memory();
    fp8_init();
    *engine = (expertd_mx_engine){
        .path = find_path(path),
        .schedule = schedule,
        .l2_bytes = cache_bytes(_SC_LEVEL2_CACHE_SIZE, 512 * KIB),
        .l3_bytes = cache_bytes(_SC_LEVEL3_CACHE_SIZE, 16 * MIB),
        .n_threads = 1,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
    };
    for (; engine->n_threads < n_threads; engine->n_threads++) {
        int r = thread_start(&engine->helpers[engine->n_threads], "expertd-mx", help, engine);

        if (r < 0) {
            expertd_mx_engine_free(engine);
            return r;
        }
    }
    *ret = engine;
    return 0;
}

void expertd_mx_engine_free(expertd_mx_engine *engine) {
    if (!engine)
        return;
    engine->stopping = true;
    announce(engine, 1);
    for (unsigned thread = 1; thread < engine->n_threads; thread++)
        pthread_join(engine->helpers[thread], NULL);
    scratch_deinit(&engine->block_memory);
    free(engine);
}
