/* Sums of what a client's tokens took. The library, the daemon and expertctl all keep them. */
#pragma once

#include "proto/expertd.pb-c.h"

/* Fewer tokens say too little about what limits them. */
#define PACE_LEAST_TOKENS 16

typedef enum { PHASE_GENERATION, PHASE_PROMPT, N_PHASES } Phase;

/* Several processes may add to one `sum` at once. */
void pace_add(Wire__Pace *sum, const Wire__Pace *increase);
/* In tokens a second; 0 if there were none. */
double pace_speed(const Wire__Pace *pace);

typedef struct {
    char text[24];
} SpeedText;

/* Gives "0.45", "9.1" or "264", in any locale. */
SpeedText speed_format(double tokens_a_second);
