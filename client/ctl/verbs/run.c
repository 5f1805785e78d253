#include <errno.h>

#include "base/error.h"
#include "base/size.h"
#include "client/ctl/launch/paged_command.h"
#include "client/ctl/verbs/verbs.h"

static const char usage[] =
    "Usage: expertctl run [OPTIONS...] -- COMMAND...\n"
    "\n"
    "Run llama.cpp, or an engine that uses libexpertd, with its experts paged through\n"
    "the daemon. If none is running, start one for this user, which exits after a\n"
    "minute without clients.\n"
    "\n"
    "  --arena SIZE  the most that that daemon's arena takes: 512M, 4G, 1.5GiB, 40%\n"
    "                or auto (default: auto, all the memory that is free)\n"
    "  --strict      fail if nothing is paged\n";

int verb_run(int argc, char **argv) {
    enum { ARENA, STRICT, HELP };
    Option options[] = {{"arena", true}, {"strict"}, {"help"}};
    int first = options_parse_leading(argc, argv, options, N_ELEMENTS(options));
    PagedCommand run = {.strict = options[STRICT].value};

    if (first == argc && !options[HELP].value)
        first = fail(EINVAL, "run needs a command, as in: expertctl run -- llama-server -m model.gguf");
    if (first >= 0 && options[ARENA].value && size_parse_target(options[ARENA].value, &run.target) < 0)
        first = fail(EINVAL, "--arena: %s", error_text());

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
