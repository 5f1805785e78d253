#include "proto/pace.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/macros.h"

#define ADD(field) __atomic_fetch_add(&sum->field, increase->field, __ATOMIC_RELAXED)

void pace_add(Wire__Pace *sum, const Wire__Pace *increase) {
    ADD(tokens);
    ADD(batches);
    ADD(time_ns);
    ADD(stall_ns);
    ADD(missing_requests);
    ADD(bytes_used);
    ADD(bytes_read);
    ADD(held_ns);
}

double pace_speed(const Wire__Pace *pace) {
    return pace->time_ns ? (double)pace->tokens * SECOND / (double)pace->time_ns : 0;
}

SpeedText speed_format(double tokens_a_second) {
    int decimals = tokens_a_second < 1 ? 2 : tokens_a_second < 100;
    uint64_t scale = decimals == 2 ? 100 : decimals == 1 ? 10 : 1;
    uint64_t scaled = (uint64_t)(MIN(tokens_a_second, 1e9) * (double)(2 * scale) + 1) / 2;
    SpeedText speed;

    /* A zero that is printed with a precision of zero takes no room. */
    snprintf(speed.text, sizeof(speed.text), "%" PRIu64 "%s%.*u", scaled / scale, decimals ? "." : "",
             decimals, (unsigned)(scaled % scale));
    return speed;
}
