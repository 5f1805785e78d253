/* The programs that have llama.cpp in them, as `doctor` finds them in their usual places. It changes
 * nothing.
 *
 * To add one, write a function in front_ends.c that finds it, and call that from front_ends_visit(). If it
 * comes with a llama-server, visit_server() does the rest. */
#pragma once

#include <stdbool.h>

typedef struct {
    const char *name, *path;
    bool is_paged;       /* as it is started now */
    const char *problem; /* NULL, or why `remedy` is no command that has it paged */
    const char *remedy;
} FrontEnd;

void front_ends_visit(void (*visit)(const FrontEnd *));
