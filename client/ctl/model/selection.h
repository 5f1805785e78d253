/* The experts that --layers, --experts, --size and --profile choose. They are ranked by the share of their
 * layer's tokens that used them, since layers may have seen different numbers of tokens. */
#pragma once

#include "client/ctl/model/remote_model.h"

/* Each is NULL if it was not given. */
typedef struct {
    const char *layers, *experts; /* lists like 0,3,8-11 */
    const char *profile;          /* a file to rank by, in place of the daemon's profile */
    const char *size;             /* take the hottest up to this size, or share of the arena */
} Criteria;

typedef struct {
    uint32_t *experts; /* numbered through the model, the most used first; for free() */
    size_t n_experts;
} Selection;

/* Checks the forms of the lists and the size. */
int criteria_check(const Criteria *criteria);
/* The caller zeroes `ret` first, and frees its list after a failure too. */
int selection_make(const RemoteModel *model, const Criteria *criteria, Selection *ret);
