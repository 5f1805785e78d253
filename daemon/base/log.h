/* The log. Any thread may write to it. Lines are made plain, since they may hold text that a peer sent. */
#pragma once

#include <syslog.h>

#include "base/macros.h"

/* From now on a thread does the writing, so that a full pipe or a hung disk cannot stop the caller. While the
 * log is stalled, lines beyond the first few dozen are dropped. */
int log_start_thread(void);
/* Waits a second at most for the lines that are not written yet. */
void log_flush(void);

/* One line on standard error or, if that is the journal, an entry with fields. */
void log_line(int priority, const char *format, ...) PRINTF_LIKE(2, 3);
/* These add the field EXPERTD_MODEL or EXPERTD_CLIENT_PID. */
void log_model(int priority, const char *name, const char *format, ...) PRINTF_LIKE(3, 4);
void log_client(int priority, int pid, const char *format, ...) PRINTF_LIKE(3, 4);
