/* What can be told from a llama.cpp command line and its LLAMA_ARG_* variables before it runs. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    char **words;      /* from the llama.cpp program on, perhaps after a wrapper such as taskset; else all */
    bool is_llama;     /* a word has the name of a llama.cpp program that runs models */
    const char *model; /* NULL if it is not a local file, or not known */
    bool other_models;
} Command;

typedef struct {
    bool is_known; /* The command runs only one model, and that can be read. */
    bool is_dense;
    uint64_t file_bytes;
} CommandModel;

Command command_inspect(char **argv);
CommandModel command_read_model(const Command *command);
/* Whether the command runs only one model, which can be read and has no experts. */
bool command_is_dense(const Command *command);

/* `names` is a list with spaces between. llama.cpp also accepts _ for - in long flags. */
bool flag_is_one_of(const char *word, const char *names);
/* Whether the next word is text, which must be left alone even if it looks like a flag. */
bool flag_takes_free_text(const char *flag);
/* The value of the last of `flags`, or else of `variable`, which may be NULL. NULL if it is absent or empty.
 */
const char *flag_value(char **argv, const char *flags, const char *variable);
