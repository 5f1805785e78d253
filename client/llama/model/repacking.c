#include "client/llama/model/repacking.h"

#include <pthread.h>

#include "base/error.h"
#include "client/flags/corrections.h"
#include "client/flags/stock.h"
#include "client/kernels/kernels.h"
#include "client/llama/model/registry.h"
#include "client/llama/notice.h"

static char **arguments;
static bool asks, pins;

void repacking_note_flags(char **argv) {
    arguments = argv;
}

void repacking_note_pinning(void) {
    pins = true;
}

static void read_flags(void) {
    asks = arguments && flags_ask_to_repack(arguments);
}

/* Most programs load no model, and one that does asks again for every shard. */
static bool is_asked_for(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, read_flags);
    return asks;
}

bool repacking_is_allowed(uint64_t file_bytes) {
    const RunStats *run = notice_run_stats();

    return !run->strict && registry_is_empty() && (!kernel_isa() || pins || is_asked_for()) &&
           stock_has_room(file_bytes, &run->settings);
}

void repacking_explain(const char *model, bool is_allowed) {
    if (is_allowed) {
        error_describe("it fits in memory, and %s, so llama.cpp computes it alone",
                       is_asked_for() ? "--repack was given"
                       : pins         ? "mmap was turned off for a GPU"
                                      : "expertd has no kernels for this processor");
        ONCE(notice_not_paging(model));
    } else if (is_asked_for()) {
        NOTICE_ONCE("--repack is ignored: it would copy the experts into private memory");
    }
}
