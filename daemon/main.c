#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/options.h"
#include "daemon/log.h"
#include "daemon/server.h"

enum { SOCKET, ARENA, STATE_DIR, EXIT_IDLE, N_SETTINGS, CONFIG = N_SETTINGS, HELP, VERSION, N_OPTIONS };

static const char *const keys[N_SETTINGS] = {"Socket", "Arena", "StateDir", "ExitIdle"};

static const char usage[] =
    "Usage: expertd [OPTIONS...]\n"
    "\n"
    "Keep the useful experts of Mixture-of-Experts models in one shared, bounded arena.\n"
    "\n"
    "      --arena SIZE         512M, 4G, 1.5GiB or 40% (default: half of the available memory)\n"
    "      --socket PATH        where to listen (default: $EXPERTD_SOCKET, else the system's\n"
    "                           socket for root and the user's for others)\n"
    "      --config FILE        read settings from FILE; options override them\n"
    "      --state-dir DIR      the daemon's own directory, made if missing\n"
    "      --exit-idle SECONDS  exit after this long without a client\n"
    "  -h, --help               show this text\n"
    "      --version            show the version\n";

static int report(int status) {
    log_line(LOG_ERR, "%s", error_text());
    return status;
}

static int serve(const Option *options, Settings *settings) {
    if (options[CONFIG].value && settings_read_file(settings, options[CONFIG].value) < 0)
        return report(EXIT_FAILURE);
    for (int i = 0; i < N_SETTINGS; i++)
        if (options[i].value && settings_set(settings, keys[i], options[i].value) < 0) {
            error_describe("--%s: %s", options[i].name, error_text());
            return report(EXIT_USAGE);
        }
    return settings_complete(settings) < 0 || server_run(settings) < 0 ? report(EXIT_FAILURE) : EXIT_SUCCESS;
}

int main(int argc, char **argv) {
    Option options[N_OPTIONS] = {
        [SOCKET] = {"socket", true},       [ARENA] = {"arena", true},   [STATE_DIR] = {"state-dir", true},
        [EXIT_IDLE] = {"exit-idle", true}, [CONFIG] = {"config", true}, [HELP] = {"help"},
        [VERSION] = {"version"},
    };
    Settings settings = {0};

    if (options_parse_all(argc, argv, options, N_OPTIONS, 0) < 0)
        return report(EXIT_USAGE);
    if (options[HELP].value || options[VERSION].value) {
        fputs(options[HELP].value ? usage : "expertd " EXPERTD_VERSION "\n", stdout);
        return EXIT_SUCCESS;
    }

    int status = serve(options, &settings);
    settings_deinit(&settings);
    return status;
}
