/* What a llama.cpp program says of itself: its flags with their defaults, and its GPUs. Asking it works for
 * any build, and leaves the process that asks untouched. It is run with --help or --list-devices. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Runs `executable` with the first `n_words` of `words` and then `flag`. Returns what it prints, for free(),
 * or NULL. */
char *program_ask(const char *executable, char **words, int n_words, const char *flag);

/* `help` is the answer to --help, and `flag` is a long one. */
bool help_has_flag(const char *help, const char *flag);
int64_t help_default(const char *help, const char *flag, int64_t otherwise);

/* Takes the next device that has memory of its own from the answer to --list-devices. */
bool devices_next(char **rest, char ret_name[32], uint64_t *ret_bytes);
