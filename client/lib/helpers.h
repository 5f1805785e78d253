/* Short-lived threads for reading much of a file. */
#pragma once

#include <stddef.h>

/* Calls `work` on this thread and on some others, `most` in all at most, and waits for them. */
void helpers_run(const char *name, size_t most, void *(*work)(void *), void *argument);
