#include "client/llama/attach/integrated.h"

#include "base/clock.h"
#include "base/macros.h"
#include "base/memory.h"
#include "proto/exchange.h"

#define ANSWER_TIMEOUT (3 * SECOND)
/* The two figures are read one after the other, so they may differ by this share. */
#define TOLERANCE 64

uint64_t integrated_own_bytes(size_t total) {
    return total - MIN(total, memory_read("").host_total);
}

/* It is 0 without a daemon. */
static uint64_t yielding_bytes(void) {
    Wire__GetStats question = WIRE__GET_STATS__INIT;
    Wire__ToClient *welcome = NULL, *answer = NULL;
    uint64_t deadline = now_ns() + ANSWER_TIMEOUT, bytes = 0;
    Channel channel;

    if (exchange_begin(&channel, NULL, ROLE_OBSERVER) == 0 &&
        exchange_receive(&channel, deadline, WIRE__TO_CLIENT__BODY_WELCOME, &welcome) == 0 &&
        channel_queue(&channel, &TO_DAEMON(GET_STATS, get_stats, &question)->base) == 0 &&
        exchange_receive(&channel, deadline, WIRE__TO_CLIENT__BODY_STATS, &answer) == 0) {
        const Wire__Stats *stats = answer->stats;

        bytes =
            stats->committed_bytes - MIN(stats->committed_bytes, MAX(stats->min_bytes, stats->pinned_bytes));
    }
    wire__to_client__free_unpacked(welcome, NULL);
    wire__to_client__free_unpacked(answer, NULL);
    channel_deinit(&channel);
    return bytes;
}

size_t integrated_free_bytes(size_t free, size_t total) {
    uint64_t available = memory_read("").host_available;
    bool is_hosts = MAX(free, available) - MIN(free, available) <= available / TOLERANCE;

    return is_hosts && free < total ? MIN(free + yielding_bytes(), total) : free;
}
