/* expertctl's commands. Each gets its own name as argv[0] and returns the exit status: 0, 1 after a
 * failure, or 2 for a wrong use. It checks all its options before it changes anything. main.c lists them,
 * and completion/ reads their --help. */
#pragma once

#include <stdlib.h>

#include "base/options.h"
#include "client/ctl/output/console.h"

int verb_run(int argc, char **argv);
int verb_wrap(int argc, char **argv);
int verb_stats(int argc, char **argv);
int verb_models(int argc, char **argv);
int verb_clients(int argc, char **argv);
int verb_prompts(int argc, char **argv);
int verb_plan(int argc, char **argv);
int verb_bench(int argc, char **argv);
int verb_top(int argc, char **argv);
int verb_pin(int argc, char **argv);
int verb_unpin(int argc, char **argv);
int verb_load(int argc, char **argv);
int verb_evict(int argc, char **argv);
int verb_mirror(int argc, char **argv);
int verb_resize(int argc, char **argv);
int verb_profile(int argc, char **argv);
int verb_doctor(int argc, char **argv);
int verb_trace(int argc, char **argv);
int verb_simulate(int argc, char **argv);
int verb_reload(int argc, char **argv);
int verb_stop(int argc, char **argv);
int verb_restore(int argc, char **argv);

/* Says error_text() if `result` is a failure. Returns the exit status. */
int conclude(int result);

#define KEEP_GOING (-1)

/* Takes the result of options_parse_*(). Returns KEEP_GOING, or the exit status after an error or --help. */
int check_usage(int parsed, const Option *help, const char *usage);
/* `ret` is left alone if the option was not given. */
int option_arena_limit(const Option *option, uint64_t *ret);
