/* A program's file: whether its llama.cpp can be paged, and the wrapper that can take its place.
 *
 * Nothing here runs the program's main(). A wrapped program is kept beside its wrapper, under a longer
 * name. The two are swapped in one step, so at every moment the program's name leads to one of them. */
#pragma once

#include <limits.h>
#include <stdbool.h>

#include "proto/run_stats.h"
#include "proto/wrapper.h"

/* Looks in $PATH, unless the name has a slash. */
bool program_find(const char *program, char ret[PATH_MAX]);

typedef struct {
    char text[PATH_MAX + sizeof(WRAPPED_SUFFIX)];
} ProgramPath;

/* The original of a wrapped program. Any other name is returned as it is. */
ProgramPath program_unwrapped(const char *program);

/* Fails with -ENOTSUP, and says why, if the dynamic loader would not give the program the preload library.
 * `program` is looked for in $PATH. A script passes, and so does a program that is missing. */
int program_check_preloading(const char *program);

/* Whether it is an executable that can be found, and no script. */
bool program_is_binary(const char *program);

/* Has the preload library look at the program from within, as it does in a run. It reports BUILD_ABSENT
 * for a script, and for a program that cannot be looked into unless its name says that it `is_llama`. */
int program_probe(const char *program, bool is_llama, BuildReport *ret);
/* Leaves only the cause in `reason`, and returns what to change. */
const char *build_cut_off_remedy(BuildReport *build);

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
