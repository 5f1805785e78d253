/* expertctl: it runs programs with their experts paged, and shows and steers the daemon.
 *
 * A process carries out one command. Its own code runs on one thread, except while it measures the machine.
 * A failure travels up as a negative errno and is said once, by the command. meson.build gives the order of
 * the folders. */
#include <stdio.h>
#include <string.h>

#include "base/file.h"
#include "base/macros.h"
#include "client/ctl/verbs/verbs.h"

static const struct {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *purpose;
} verbs[] = {
    {"run", verb_run, "run llama.cpp with its experts paged through the daemon"},
    {"wrap", verb_wrap, "make a llama.cpp program page whoever starts it"},
    {"stats", verb_stats, "show the arena, its models and its clients (the default)"},
    {"models", verb_models, "list the models"},
    {"clients", verb_clients, "list the clients"},
    {"top", verb_top, "watch the arena, with a map of experts"},
    {"plan", verb_plan, "show whether a model fits and how fast it would be, before you download it"},
    {"bench", verb_bench, "measure a model on this machine, and say what limits its speed"},
    {"doctor", verb_doctor, "check the set-up, and whether your programs would be paged"},
    {"prompts", verb_prompts, "list or delete the prompts that run has kept"},
    {"pin", verb_pin, "keep experts in the arena"},
    {"unpin", verb_unpin, "let them be evicted again"},
    {"load", verb_load, "read experts into the arena now"},
    {"evict", verb_evict, "drop experts from the arena"},
    {"profile", verb_profile, "save, load or show a model's usage profile"},
    {"mirror", verb_mirror, "copy a model to another drive, and read from both"},
    {"resize", verb_resize, "set the arena's limit"},
    {"reload", verb_reload, "read the daemon's configuration again"},
    {"stop", verb_stop, "end a daemon that expertctl started"},
    {"restore", verb_restore, "load the pinned and the configured models"},
    {"trace", verb_trace, "record a client's routing"},
    {"simulate", verb_simulate, "replay a trace through the eviction policy"},
};

static int print_help(void) {
    puts("Usage: expertctl COMMAND [OPTIONS...]\n\nUse and inspect the expertd daemon.\n");
    for (size_t i = 0; i < N_ELEMENTS(verbs); i++)
        printf("  %-10s%s\n", verbs[i].name, verbs[i].purpose);
    puts("\nEach command has a --help. $EXPERTD_SOCKET chooses a daemon.");
    return conclude(0);
}

/* Switches such as --json may also come before the command, as with systemctl. */
static int find_verb(int argc, char **argv) {
    for (int i = 1; i < argc && strcmp(argv[i], "--") != 0; i++)
        if (argv[i][0] != '-')
            return i;
    return 0;
}

int main(int argc, char **argv) {
    int at = find_verb(argc, argv);
    const char *first = argc > 1 ? argv[1] : "";

    fd_reserve_standard();
    if (strcmp(first, "--version") == 0) {
        puts("expertctl " EXPERTD_VERSION);
        return conclude(0);
    }
    if (strcmp(first, "help") == 0 || (!at && (strcmp(first, "--help") == 0 || strcmp(first, "-h") == 0)))
        return print_help();
    if (!at)
        return verb_stats(argc, argv);

    char *name = argv[at];
    memmove(argv + 2, argv + 1, (size_t)(at - 1) * sizeof(*argv));
    argv[1] = name;
    for (size_t i = 0; i < N_ELEMENTS(verbs); i++)
        if (strcmp(name, verbs[i].name) == 0)
            return verbs[i].run(argc - 1, argv + 1);
    say("unknown command '%s'; see --help", name);
    return EXIT_USAGE;
}
