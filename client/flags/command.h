/* What can be told of a llama.cpp command before it runs. A Command only points into the caller's words.
 *
 * Settings are found in llama.cpp's own order: the last flag beats a LLAMA_ARG_* variable, which beats
 * config.ini. Nothing here judges them, since llama.cpp will refuse a wrong one in its own words. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>

#define DRAFT_FLAGS "-md --model-draft --spec-draft-model"
#define TRUE_VALUES "1 on true enabled"
#define FALSE_VALUES "0 off false disabled"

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

typedef struct {
    bool is_given;
    char text[PATH_MAX];
} Given;

/* What the user has set, with one of the flags in `names`, with the variable, or in config.ini. */
Given command_setting(const Command *command, const char *names, const char *variable);
/* The same for flags without a value. It is 1 for on, -1 for off, and 0 if the user has not said. */
int command_switch(const Command *command, const char *on, const char *off, const char *variable);
/* One of the keys that the command's llama-server accepts. */
Given command_api_key(const Command *command);

/* Whether the next word is text, which must be left alone even if it looks like a flag. */
bool flag_takes_free_text(const char *flag);
/* The value of the last of `flags`, or else of `variable`, which may be NULL. NULL if absent or empty. */
const char *flag_value(char **argv, const char *flags, const char *variable);

/* `names` is a list with spaces between. llama.cpp also accepts _ for - in long flags. */
bool flag_is_one_of(const char *word, const char *names);

typedef struct {
    char value[PATH_MAX];
    char file[PATH_MAX];
} Configured;

/* Gives each of llama.cpp's config.ini files in turn, from index 0. They need not exist. */
bool config_ini_path(unsigned index, char ret[PATH_MAX]);
/* Finds the value that the files give every model, under one of `keys`. Returns false if they give none. */
bool config_ini_find(const char *keys, Configured *ret);
