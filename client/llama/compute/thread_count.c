#include "client/llama/compute/thread_count.h"

#include <math.h>
#include <stdbool.h>

#include "base/macros.h"

enum { FEWER, MORE };

/* A program that shares a core with one of the threads gets half of it, so a little less than that must
 * already count as a whole core. A smaller change in the free cores is taken for noise. */
#define BUSY_SHARE 0.4
/* A trial changes the count by one part in this, since one thread in many makes no difference that shows. */
#define STEP_SHARE 8

/* Batches differ by chance, so it takes three pairs to win, and two to lose unless one has cost MOST_LOST
 * batches. A trial that is still open after MOST_PAIRS is between counts that differ by about 2% or less. */
#define MOST_LEAD_PER_PAIR 0.25
#define LEAD_TO_WIN 0.6
#define LEAD_TO_LOSE (-0.45)
#define MOST_LOST 2
#define MOST_PAIRS 32
/* A lost trial is followed by so many times its cost without one, so trials take about 1% of the time. One
 * that cost nothing is followed by a few trials' length. */
#define PATIENCE 100
#define SHORTEST_WAIT 16
/* A batch with more threads than free cores can take about so many times as long. */
#define CROWDED_COST 20

static void settle_on(ThreadCount *choice, int count) {
    choice->count = count;
    choice->rival = 0;
    choice->last_tokens = 0;
}

static void follow_cores(ThreadCount *choice, double free_cores) {
    if (choice->room && fabs(free_cores - choice->free_cores) < BUSY_SHARE &&
        free_cores > choice->room - 1 + BUSY_SHARE)
        return;
    choice->free_cores = free_cores;

    int room = MAX((int)(free_cores + BUSY_SHARE), 1);
    if (room == choice->room)
        return;
    choice->room = room;
    settle_on(choice, room);
    choice->waits[FEWER] = SHORTEST_WAIT;
    choice->waits[MORE] = PATIENCE * CROWDED_COST;
}

static void begin_trial(ThreadCount *choice, int count, int most) {
    int step = MAX(count / STEP_SHARE, 1), rivals[] = {count - step, MIN(count + step, most)};

    for (int direction = FEWER; direction <= MORE && !choice->rival; direction++)
        if (!choice->waits[direction] && rivals[direction] && rivals[direction] != count) {
            choice->direction = direction;
            choice->rival = rivals[direction];
            choice->n_pairs = 0;
            choice->lead = choice->lost = 0;
        }
}

int thread_count_choose(ThreadCount *choice, int most, double free_cores, uint32_t n_tokens) {
    follow_cores(choice, free_cores);

    int count = MIN(choice->count, most);
    if (n_tokens != choice->last_tokens)
        return count;
    begin_trial(choice, count, most);
    return choice->rival && choice->rival <= most ? choice->rival : count;
}

static void end_trial(ThreadCount *choice, bool has_won) {
    int direction = choice->direction;

    choice->waits[direction] = SHORTEST_WAIT + (has_won ? 0 : (uint32_t)(PATIENCE * fmax(choice->lost, 0)));
    if (has_won)
        choice->waits[!direction] = 2 * SHORTEST_WAIT;
    settle_on(choice, has_won ? choice->rival : choice->count);
}

void thread_count_note(ThreadCount *choice, int n_threads, uint32_t n_tokens, uint64_t ns) {
    for (int direction = FEWER; direction <= MORE; direction++)
        choice->waits[direction] -= choice->waits[direction] > 0;
    if (n_threads != choice->rival || n_tokens != choice->last_tokens) {
        choice->last_tokens = n_tokens;
        choice->last_ns = MAX(ns, 1);
        return;
    }

    double slowness = (double)MAX(ns, 1) / (double)choice->last_ns;
    choice->last_tokens = 0;
    choice->lost += slowness - 1;
    choice->lead += fmax(fmin(-log(slowness), MOST_LEAD_PER_PAIR), -MOST_LEAD_PER_PAIR);
    if (choice->lead >= LEAD_TO_WIN || choice->lead <= LEAD_TO_LOSE || choice->lost >= MOST_LOST ||
        ++choice->n_pairs == MOST_PAIRS)
        end_trial(choice, choice->lead >= LEAD_TO_WIN);
}
