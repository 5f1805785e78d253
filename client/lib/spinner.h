/* The first part of a wait for a slice, for as long as spinning beats sleeping. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    uint64_t spins_from; /* Until then the client sleeps as soon as it has to wait. */
} Spinner;

void spinner_init(Spinner *spinner);
/* Returns whether `has_come` became true. If not, the caller should sleep. */
bool spinner_await(Spinner *spinner, bool (*has_come)(const void *userdata), const void *userdata);
