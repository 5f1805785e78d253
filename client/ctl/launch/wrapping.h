/* Puts the wrapper in a program's place, and takes it away. At every moment the name leads to one of them. */
#pragma once

#include <limits.h>
#include <stdbool.h>

typedef struct {
    char path[PATH_MAX]; /* of the file, past any symbolic link */
    bool was_wrapped;
    bool was_replaced; /* An update had taken the wrapper's place. */
    bool is_unchecked; /* It does not start by itself, so nothing is known of its llama.cpp. */
} Wrapping;

/* `program` is looked for in $PATH. After a failure nothing has changed. */
int wrapping_add(const char *program, Wrapping *ret);
int wrapping_remove(const char *program, Wrapping *ret);

/* Whether it is wrapped, and the expertctl that its wrapper names is still there. */
bool wrapping_works(const char *path);
