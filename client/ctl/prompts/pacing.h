/* Decides when changed slots are saved, so that saving neither delays an agent nor wears a drive out. The
 * saver owns it. It reads no clock, and all times are in nanoseconds. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/clock.h"

/* An agent's next request often follows at once, and would wait for the saving. */
#define QUIET_TIME (250 * MILLISECOND)

typedef struct {
    uint64_t longest_pause;
    uint64_t changed_since, changed_at; /* The first is 0 if all is saved. */
    uint64_t next_save;
    uint64_t written_until; /* when all that was saved would have been written, at the allowed rate */
} Pacing;

void pacing_note_change(Pacing *pacing, uint64_t now);
void pacing_note_write(Pacing *pacing, uint64_t bytes, uint64_t now);
/* A saving is unfinished if it had to leave out a slot, such as a busy one. */
void pacing_note_saving(Pacing *pacing, uint64_t start, uint64_t now, bool is_unfinished);
/* Something must have changed. */
uint64_t pacing_due(const Pacing *pacing);
