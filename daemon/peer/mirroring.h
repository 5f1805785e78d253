/* Takes each of a peer's mirrors from its arrival to its end: it inspects the copy, compares it with the
 * original from start to end, and drops it with a notice. io/mirror.h has the rules, and scheduler.c reads
 * from the part that has been found equal. */
#pragma once

#include "daemon/io/mirror.h"
#include "daemon/model/handle.h"

/* For a handle that has just been opened. */
void mirroring_begin(Handle *handle);
/* Tells the mirror's client and the log, with error_text() as the reason. Only the first call counts. */
void mirroring_drop(Mirror *mirror);
/* Returns the time by which it wants to be called again. */
uint64_t mirroring_work(uint64_t now);
