#pragma once

#include <syslog.h>

#include "base/macros.h"

/* One line on standard error or, if that is the journal, an entry with fields. */
void log_line(int priority, const char *format, ...) PRINTF_LIKE(2, 3);
/* These add the field EXPERTD_MODEL or EXPERTD_CLIENT_PID. */
void log_model(int priority, const char *name, const char *format, ...) PRINTF_LIKE(3, 4);
void log_client(int priority, int pid, const char *format, ...) PRINTF_LIKE(3, 4);
