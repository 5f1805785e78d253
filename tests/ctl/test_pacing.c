#include "base/macros.h"
#include "client/ctl/prompts/pacing.h"
#include "tests/support/unit.h"

#define MINUTE (60 * SECOND)
#define HOUR (60 * MINUTE)

/* An agent changes its slot again as soon as it has been saved. Returns how often it is saved. */
static uint64_t count_savings(uint64_t longest_pause, uint64_t bytes, uint64_t cost, uint64_t duration) {
    Pacing pacing = {longest_pause};
    uint64_t n_savings = 0;

    pacing_note_change(&pacing, SECOND);
    for (uint64_t start; (start = pacing_due(&pacing)) < duration; n_savings++) {
        pacing.changed_since = 0;
        pacing_note_write(&pacing, bytes, start + cost);
        pacing_note_saving(&pacing, start, start + cost, false);
        pacing_note_change(&pacing, start + cost);
    }
    return n_savings;
}

static void writes_slow_down_after_a_burst(void **state) {
    assert_in_range(count_savings(HOUR, GIB, MILLISECOND, MINUTE), 4, 5);
    assert_in_range(count_savings(HOUR, GIB, MILLISECOND, 8 * HOUR), 8 * 3600 / 128, 8 * 3600 / 128 + 5);
}

static void saving_takes_a_tenth_of_the_time(void **state) {
    assert_in_range(count_savings(HOUR, MIB, SECOND, HOUR), 300, 360);
}

static void no_pause_outlasts_the_longest(void **state) {
    assert_in_range(count_savings(MINUTE, 16 * GIB, MILLISECOND, HOUR), 60, 61);
}

static void a_server_that_is_never_quiet_is_saved_too(void **state) {
    Pacing pacing = {HOUR};
    uint64_t now = SECOND;

    for (pacing_note_change(&pacing, now); now < pacing_due(&pacing) && now < HOUR; now += QUIET_TIME / 2)
        pacing_note_change(&pacing, now);
    assert_in_range(now, 10 * SECOND, 12 * SECOND);
}

RUN_TESTS(TEST(writes_slow_down_after_a_burst), TEST(saving_takes_a_tenth_of_the_time),
          TEST(no_pause_outlasts_the_longest), TEST(a_server_that_is_never_quiet_is_saved_too))
