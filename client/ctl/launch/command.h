/* What can be told from a llama.cpp command line and its LLAMA_ARG_* variables before it runs. */
#pragma once

#include <stdbool.h>

typedef struct {
    const char *program; /* the llama.cpp program, perhaps after a wrapper such as taskset; or NULL */
    const char *model;   /* NULL if it is not a local file, or not known */
    bool other_models;
} Command;

Command command_inspect(char **argv);

/* Removes the flags and variables that would copy the model into private memory, and calls `tell` for each
 * change. Fails on a flag that can be neither kept nor dropped. */
int command_neutralise(const Command *command, char **argv,
                       void (*tell)(const char *what, const char *change));
