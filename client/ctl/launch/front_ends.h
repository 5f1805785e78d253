/* Finds the programs that have llama.cpp in them, in their usual places. */
#pragma once

#include <stdbool.h>

typedef struct {
    const char *name, *path;
    bool is_paged;       /* as it is started now */
    const char *problem; /* NULL, or why `remedy` is no command that has it paged */
    const char *remedy;
} FrontEnd;

void front_ends_visit(void (*visit)(const FrontEnd *));
