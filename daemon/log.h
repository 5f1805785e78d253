#pragma once

#include <syslog.h>

#include "base/macros.h"

/* One line on standard error, with its syslog priority if that is the journal. */
void log_line(int priority, const char *format, ...) PRINTF_LIKE(2, 3);
