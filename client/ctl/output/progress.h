/* A progress bar on standard error, if that is a terminal. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* It draws nothing if `bytes` is 0. */
void progress_draw(const char *activity, uint64_t done, uint64_t bytes);
void progress_draw_count(const char *activity, size_t done, size_t count);
void progress_clear(void);
