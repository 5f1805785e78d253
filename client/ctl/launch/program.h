/* Finds out whether a program's llama.cpp can be paged, without running its main(). */
#pragma once

#include "proto/run_stats.h"
#include "proto/wrapper.h"

/* Looks in $PATH, unless the name has a slash. */
bool program_find(const char *program, char ret[PATH_MAX]);

bool program_is_wrapper(const char *program, WrapperTrailer *ret);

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

/* Has the preload library look at the program from within, as it does in a run. The verdict is BUILD_ABSENT
 * for a script, and for a program that cannot be looked into unless its name says that it `is_llama`. */
int program_probe(const char *program, bool is_llama, BuildReport *ret);
/* Leaves only the cause in `reason`, and returns what to change. */
const char *build_cut_off_remedy(BuildReport *build);
