#pragma once

#include "base/macros.h"

/* Prints one line on standard error, after "expertctl: ". */
void say(const char *format, ...) PRINTF_LIKE(1, 2);
