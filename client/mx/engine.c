#include "client/mx/engine.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/isa.h"
#include "base/processors.h"

/* It only catches a mistaken argument, and is as many processors as a cpu_set_t holds. */
#define MOST_THREADS 1024

const char *expertd_mx_error(void) {
    return error_text();
}

static const MxLoops *const loops[] = {
    [ISA_NONE] = &loops_portable,
#ifdef __x86_64__
    [ISA_AVX2] = &loops_avx2,
    [ISA_AVX512] = &loops_avx512,
#endif
};
_Static_assert(EXPERTD_MX_PORTABLE + ISA_AVX512 == EXPERTD_MX_AVX512, "the API lists Isa's sets in order");

/* Not every libc knows. A wrong guess costs only speed. */
static size_t cache_bytes(int name, size_t otherwise) {
    long bytes = sysconf(name);

    return bytes > 0 ? (size_t)bytes : otherwise;
}

int expertd_mx_engine_new(unsigned n_threads, expertd_mx_path path, expertd_mx_schedule schedule,
                          expertd_mx_engine **ret) {
    Isa isa = path == EXPERTD_MX_BEST_PATH ? isa_best() : (Isa)(path - EXPERTD_MX_PORTABLE);

    if (!ret)
        return fail_null_argument();
    if (n_threads > MOST_THREADS || (unsigned)schedule > EXPERTD_MX_STREAMED)
        return fail(EINVAL, "an engine has at most %d threads, and one of the known schedules", MOST_THREADS);
    if ((unsigned)isa > isa_best())
        return fail(ENOTSUP, "this processor does not have the instructions of that path");
    if (!n_threads)
        n_threads = processors_available();

    expertd_mx_engine *engine = calloc(1, sizeof(*engine));
    if (!engine)
        return fail_no_memory();
    fp8_init();
    *engine = (expertd_mx_engine){
        .loops = loops[isa],
        .schedule = schedule,
        .l2_bytes = cache_bytes(_SC_LEVEL2_CACHE_SIZE, 512 * KIB),
        .l3_bytes = cache_bytes(_SC_LEVEL3_CACHE_SIZE, 16 * MIB),
        .n_threads = n_threads,
    };

    int r = pool_new("expertd-mx", n_threads, &engine->pool);
    if (r < 0) {
        free(engine);
        return r;
    }
    *ret = engine;
    return 0;
}

void expertd_mx_engine_free(expertd_mx_engine *engine) {
    if (!engine)
        return;
    pool_free(engine->pool);
    scratch_deinit(&engine->block_memory);
    free(engine);
}

int call_check(const expertd_mx_call *call, size_t hidden, size_t workspace_needed) {
    if (call->n_tokens > MOST_TOKENS)
        return fail(E2BIG, "a call may have at most %zu tokens", MOST_TOKENS);
    if (call->n_tokens && (!call->input || !call->output || !call->workspace))
        return fail(EINVAL, "the call's %s is NULL",
                    !call->input    ? "input"
                    : !call->output ? "output"
                                    : "workspace");
    if (call->row_bytes && call->row_bytes < expertd_mx_row_bytes(hidden))
        return fail(EINVAL, "the input's rows have %zu bytes, but H = %zu needs %zu", call->row_bytes, hidden,
                    expertd_mx_row_bytes(hidden));
    if ((unsigned)call->activation > EXPERTD_MX_RELU)
        return fail(EINVAL, "there is no activation %d", (int)call->activation);
    if ((unsigned)call->output_type > EXPERTD_MX_F32 || (unsigned)call->routed_type > EXPERTD_MX_F32)
        return fail(EINVAL, "the type of the output or of the routed output is unknown");
    if (call->n_tokens && call->workspace_bytes < workspace_needed)
        return fail(ENOBUFS, "the workspace has %zu bytes, but needs %zu", call->workspace_bytes,
                    workspace_needed);
    return 0;
}

Input call_input(const expertd_mx_call *call, size_t hidden) {
    return (Input){call->input, call->row_bytes ? call->row_bytes : expertd_mx_row_bytes(hidden), hidden};
}

Output call_output(const expertd_mx_call *call, size_t hidden) {
    return (Output){call->output, call->output_type, call->routed, call->routed_type, hidden};
}
