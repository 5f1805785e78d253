/* `run` turns its options into a PagedCommand, and ends as that does. */
#include <errno.h>
#include <getopt.h>

#include "base/error.h"
#include "base/size.h"
#include "client/ctl/launch/paged_command.h"
#include "client/ctl/verbs/verbs.h"

/* It is meant to hold several long conversations, and still be a small part of a drive that holds models. */
#define DEFAULT_PROMPT_SIZE "16G"

static const char usage[] =
    "Usage: expertctl run [OPTIONS...] -- COMMAND...\n"
    "\n"
    "Run llama.cpp, or an engine that uses libexpertd, with its experts paged through\n"
    "the daemon. If none is running, start one for this user, which exits after a\n"
    "minute without clients.\n"
    "\n"
    "  --arena SIZE           the limit of that daemon's arena: 512M, 4G, 1.5GiB, 40%\n"
    "                         or auto (default: auto, all the memory that is free)\n"
    "  --keep-prompts[=SIZE]  keep llama-server's prompts on disk for its next start, in at\n"
    "                         most SIZE (default: " DEFAULT_PROMPT_SIZE ")\n"
    "  --no-tune              keep llama.cpp's batch sizes and caches\n"
    "  --program FILE         run this, with the command's first word only as its name\n"
    "  --strict               fail if nothing is paged\n"
    "  --verbose              end with the figures for developers too\n";

/* `next` is the first word after the options, if any. */
static int parse_prompt_size(const char *text, const char *next, uint64_t *ret) {
    if (!*text && next && size_parse(next, 0, ret) == 0)
        return fail(EINVAL, "a size must follow an equals sign, as in --keep-prompts=%s", next);

    int r = size_parse(*text ? text : DEFAULT_PROMPT_SIZE, 0, ret);
    return r == 0 && !*ret ? fail(EINVAL, "'%s' comes to nothing; give a size such as 4G", text) : r;
}

int verb_run(int argc, char **argv) {
    enum { ARENA, KEEP_PROMPTS, NO_TUNE, PROGRAM, STRICT, VERBOSE, HELP };
    Option options[] = {{"arena", true}, {"keep-prompts", optional_argument},
                        {"no-tune"},     {"program", true},
                        {"strict"},      {"verbose"},
                        {"help"}};
    int first = options_parse_leading(argc, argv, options, N_ELEMENTS(options));
    PagedCommand run = {.strict = options[STRICT].value,
                        .is_verbose = options[VERBOSE].value,
                        .program = options[PROGRAM].value,
                        .settings.is_untuned = options[NO_TUNE].value};

    if (first == argc && !options[HELP].value)
        first = fail(EINVAL, "run needs a command, as in: expertctl run -- llama-server -m model.gguf");
    if (first >= 0 && option_arena_limit(&options[ARENA], &run.arena_limit) < 0)
        first = -EINVAL;
    if (first >= 0 && options[KEEP_PROMPTS].value &&
        parse_prompt_size(options[KEEP_PROMPTS].value, argv[first], &run.settings.prompt_bytes) < 0)
        first = fail(EINVAL, "--keep-prompts: %s", error_text());

    int status = check_usage(first, &options[HELP], usage);
    if (status != KEEP_GOING)
        return status;
    run.command = argv + first;
    run.child.status = EXIT_FAILURE;
    if (paged_command_prepare(&run) < 0 || paged_command_start(&run) < 0) {
        say("%s", error_text());
        remote_close(&run.remote);
        return run.child.status;
    }
    paged_command_wait(&run);
    return paged_command_finish(&run);
}
