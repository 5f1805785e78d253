/* Runs just before each program's main(), where llama.cpp's flags are corrected and added to. Wrappers and
 * the presets of router mode have had their say by then. `expertctl doctor` asks here, so it gets a real
 * start's checks. */
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"
#include "client/flags/command.h"
#include "client/flags/corrections.h"
#include "client/flags/tuned_command.h"
#include "client/formats/gguf_model.h"
#include "client/llama/attach/discovery.h"
#include "client/llama/model/loading.h"
#include "client/llama/notice.h"
#include "client/llama/saver.h"
#include "proto/wrapper.h"

typedef int (*Main)(int argc, char **argv, char **environment);
typedef int (*StartMain)(Main, int, char **, void *, void *, void *, void *);

/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): it is glibc's. */
EXPORTED int __libc_start_main(Main main, int argc, char **argv, void *init, void *fini, void *loader_fini,
                               void *stack_end);

static Main programs_main;

static bool is_left_to_stock(const Command *command) {
    CommandModel model = command_read_model(command);

    return model.is_dense || (model.is_known && loading_would_leave_to_stock(model.file_bytes));
}

/* Only a llama.cpp that will be paged is changed. Most have nothing to change, and are not searched. */
static void correct_flags(int *argc, char ***argv, const Command *command) {
    static Corrections corrections;

    if (corrections_find(&corrections, *argv, true) < 0)
        return;

    BuildReport build = corrections.n_notes ? discovery_report() : (BuildReport){0};
    free(corrections.argv);
    if (build.status != BUILD_PAGEABLE || !build.is_llama ||
        corrections_find(&corrections, *argv, build.has_load_modes) < 0)
        return;
    if (corrections.turns_mmap_off && command->is_llama &&
        stock_pins_experts(command, "/proc/self/exe", &notice_run_stats()->settings))
        loading_note_pinning();
    if (is_left_to_stock(command))
        return;
    for (size_t i = 0; i < corrections.n_notes; i++)
        notice("%s", corrections.notes[i]);
    corrections_change_environment(&corrections);
    *argc = corrections.argc;
    *argv = corrections.argv;
}

/* At the end, they might be taken for the value of a flag that lacks one. */
static void insert_words(int *argc, char ***argv, int at, char *const *words, int n) {
    char **longer = calloc((size_t)(*argc + n) + 1, sizeof(*longer));

    if (!longer)
        return;
    memcpy(longer, *argv, (size_t)at * sizeof(*longer));
    memcpy(longer + at, words, (size_t)n * sizeof(*longer));
    memcpy(longer + at + n, *argv + at, (size_t)(*argc - at) * sizeof(*longer));
    *argc += n;
    *argv = longer;
}

static void add_flags(int *argc, char ***argv, Command command) {
    static AddedFlags added, split;
    RunStats *run = notice_run_stats();
    RunSettings settings = run->settings;
    char *words[MOST_ADDED_WORDS];

    command.words = *argv;
    /* These end the program at once, and are how its flags are learnt. */
    if (command_switch(&command, "-h --help --usage --version --list-devices", "", NULL) > 0)
        return;

    BuildReport build = discovery_report();
    if (build.status != BUILD_PAGEABLE || !build.is_llama)
        return;

    bool is_stocks = is_left_to_stock(&command);
    settings.is_untuned |= is_stocks;

    TunedCommand tuned = tuned_command(&command, "/proc/self/exe", &build, &settings);
    if (!tuned.tuning.sizing.fits && !is_stocks) {
        notice_trouble("%s; %s", tuned_shortage(&tuned).text, sizing_advice(&tuned.tuning.sizing).text);
        run->lacks_memory = true;
    }
    split = added = tuning_flags(&tuned.tuning);
    insert_words(argc, argv, tuned.n_leading, words, added_flags_split(&split, words));
    notice_added_flags(added.text);
    run->met_server |= tuned.keeps_prompts;

    const char *folder = tuned.keeps_prompts ? saver_start(*argv) : NULL;
    if (folder && !command_setting(&command, "--slot-save-path", NULL).is_given)
        insert_words(argc, argv, tuned.n_leading, (char *[]){"--slot-save-path", (char *)folder}, 2);
}

/* This engine is written in Go, and opens its model past libc. */
static void explain_ollama_engine(char **argv) {
    const char *path = flag_value(argv, "--model", NULL);
    GgufModel model = {0};

    if (path && gguf_model_open(&model, path) == 0 && gguf_model_expert_bytes(&model)) {
        error_describe(
            "Ollama runs this architecture on its own engine, which copies every model into private "
            "memory; run it with llama-server, or with an Ollama that uses llama-server");
        if (!notice_not_paging(model.name))
            _exit(EXIT_FAILURE);
    }
    gguf_model_close(&model);
}

/* The kernel names a process after its file, and router mode starts its servers by that file's path. */
static void restore_name(char **argv) {
    const char *file = (const char *)getauxval(AT_EXECFN); /* NOLINT(performance-no-int-to-ptr) */

    if (!file || !text_ends_with(file, WRAPPED_SUFFIX))
        return;

    char *name =
        text_ends_with(*argv, WRAPPED_SUFFIX) ? strndup(*argv, strlen(*argv) - strlen(WRAPPED_SUFFIX)) : NULL;
    *argv = name ? name : *argv;
    prctl(PR_SET_NAME, path_last_component(*argv));
}

static int before_main(int argc, char **argv, char **environment) {
    int saved_errno = errno;

    /* A probe is started with --version. Other programs need not open the counters at all. */
    if (argc == 2 && strcmp(argv[1], "--version") == 0 && notice_run_stats()->is_probe) {
        notice_run_stats()->build = discovery_report();
        _exit(EXIT_SUCCESS);
    }
    restore_name(argv);

    Command command = command_inspect(argv);
    bool is_llama = command.is_llama && command.words == argv;
    if (is_llama)
        notice_run_stats()->started = true;
    if (argc > 2 && strcmp(argv[1], "runner") == 0 && strcmp(argv[2], "--ollama-engine") == 0)
        explain_ollama_engine(argv);
    /* Ollama's server opens a model only for its vocabulary, and leaves the weights to a runner. */
    if (argc > 1 && strcmp(path_last_component(argv[0]), "ollama") == 0 && strcmp(argv[1], "runner") != 0)
        loading_ignore_process();
    loading_note_flags(argv);
    correct_flags(&argc, &argv, &command);
    if (is_llama)
        add_flags(&argc, &argv, command);
    errno = saved_errno;
    return programs_main(argc, argv, environ);
}

int __libc_start_main(Main main, int argc, char **argv, void *init, void *fini, void *loader_fini,
                      void *stack_end) {
    StartMain original = dlsym(RTLD_NEXT, "__libc_start_main");

    programs_main = main;
    return original(before_main, argc, argv, init, fini, loader_fini, stack_end);
}
