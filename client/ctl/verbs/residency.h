/* pin, unpin, load and evict each make one change to what the arena holds of a model. */
#pragma once

#include "client/ctl/model/selection.h"
#include "client/ctl/output/json.h"

typedef enum { CHANGE_PIN, CHANGE_UNPIN, CHANGE_LOAD, CHANGE_EVICT, CHANGE_REPIN } ResidencyChange;

#define DEFAULT_HOTTEST "25%"

/* Waits until it has taken effect. Adds what was done to `results`, or prints it if that is NULL. */
int residency_change(Target *target, ResidencyChange change, const Criteria *criteria, json_object *results);
