/* What can be told from a llama.cpp command line and its LLAMA_ARG_* variables before it runs. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    const char *program; /* llama.cpp's, which may follow a wrapper such as taskset; NULL if none is seen */
    const char *model;   /* NULL if it is not a local file, or not known */
    bool other_models;
    uint64_t n_tokens; /* of context; 0 if llama.cpp chooses */
} Command;

Command command_inspect(char **argv);

/* Takes out what would copy the model into private memory, from `argv` and the environment, and calls `tell`
 * for each change. Fails for what can only be refused. */
int command_neutralise(const Command *command, char **argv,
                       void (*tell)(const char *what, const char *change));
