/* The command line of expertd. server.h runs the daemon, and core/daemon.h is the place to start reading. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/options.h"
#include "daemon/base/log.h"
#include "daemon/server.h"

enum { CONFIG = N_SETTINGS, AUTOMATIC, HELP, VERSION, N_OPTIONS };

static const char usage[] =
    "Usage: expertd [OPTIONS...]\n"
    "\n"
    "Keep the useful experts of Mixture-of-Experts models in one shared, bounded arena.\n"
    "\n"
    "      --arena SIZE         the arena's limit: 512M, 4G, 1.5GiB, 40% or auto (default:\n"
    "                           auto, all that is free); it gives way when memory runs short\n"
    "      --arena-min SIZE     how much of it never gives way (default: 0)\n"
    "      --arena-max SIZE     how far the limit may be raised (default: the limit at the start)\n"
    "      --socket PATH        where to listen (default: $EXPERTD_SOCKET, else the system's\n"
    "                           socket for root and the user's for others)\n"
    "      --state-dir DIR      keep profiles and pins there (default: nowhere)\n"
    "      --config FILE        read settings from FILE; options override them\n"
    "      --preload yes|no     read all of a model that fits, when idle (default: yes)\n"
    "      --admin-group GROUP  may resize, reload, and remove others' pins\n"
    "      --exit-idle SECONDS  exit after this long without a client or a pin\n"
    "      --automatic          let expertctl resize it, stop it and start it again; it\n"
    "                           also makes --exit-idle 60 the default\n"
    "  -h, --help               show this text\n"
    "      --version            show the version\n";

static int report(int status) {
    log_line(LOG_ERR, "%s", error_text());
    log_flush();
    return status;
}

int main(int argc, char **argv) {
    Option options[N_OPTIONS] = {
        [CONFIG] = {"config", true}, [AUTOMATIC] = {"automatic"}, [HELP] = {"help"}, [VERSION] = {"version"}};

    for (SettingId i = 0; i < N_SETTINGS; i++)
        options[i] = (Option){setting_names[i].flag, true};
    if (options_parse_all(argc, argv, options, N_OPTIONS, 0) < 0)
        return report(EXIT_USAGE);
    if (options[HELP].value || options[VERSION].value) {
        fputs(options[HELP].value ? usage : "expertd " EXPERTD_VERSION "\n", stdout);
        return EXIT_SUCCESS;
    }

    Origin origin = {.file = options[CONFIG].value, .is_automatic = options[AUTOMATIC].value};
    for (SettingId i = 0; i < N_SETTINGS; i++)
        origin.flags[i] = options[i].value;
    /* Under `ulimit -f`, a file that grows too large is then an error with a message. */
    signal(SIGXFSZ, SIG_IGN);
    if (settings_check_flags(&origin) < 0)
        return report(EXIT_USAGE);
    return server_run(&origin) < 0 ? report(EXIT_FAILURE) : EXIT_SUCCESS;
}
