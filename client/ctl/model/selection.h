/* Which of a model's experts a command means. */
#pragma once

#include "client/ctl/model/target.h"

/* Each is NULL if it was not given. */
typedef struct {
    const char *layers, *experts; /* lists like 0,3,8-11 */
    const char *profile;          /* a file to rank by, in place of the daemon's profile */
    const char *size;             /* of the hottest to take; a percentage is of the arena */
} Criteria;

typedef struct {
    uint32_t *experts; /* numbered through the model, the most used first; for free() */
    size_t n_experts;
} Selection;

/* Checks the forms of the lists and the size. */
int criteria_check(const Criteria *criteria);
/* `ret` is zeroed by the caller, and to be freed after a failure too. */
int selection_make(const Target *target, const Criteria *criteria, Selection *ret);
