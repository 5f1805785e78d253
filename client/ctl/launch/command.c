#include "client/ctl/launch/command.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"

#define COPIES "is ignored: it would copy the experts into private memory"
#define LOCKS "becomes mmap+mlock, which locks the dense weights and pages the experts"

/* `names` is a list with spaces between. llama.cpp also accepts _ for - in long flags. */
static bool is_one_of(const char *word, const char *names) {
    for (const char *name = names; *name; name += strspn(name, " ")) {
        size_t length = strcspn(name, " "), i = 0;

        while (i < length && (word[i] == name[i] || (i > 1 && word[i] == '_' && name[i] == '-')))
            i++;
        if (i == length && !word[i])
            return true;
        name += length;
    }
    return false;
}

/* The values of these flags are skipped, so that a prompt that looks like a flag is left alone. */
static bool takes_free_text(const char *flag) {
    return is_one_of(flag, "-p --prompt -sys --system-prompt -r --reverse-prompt --in-prefix --in-suffix");
}

static char **next_flag(char **word) {
    return word + (takes_free_text(*word) && word[1] ? 2 : 1);
}

static bool runs_models(const char *word) {
    const char *name = path_last_component(word);

    return (text_starts_with(name, "llama-") || strcmp(name, "llama") == 0) && !strchr(name, '.') &&
           !strchr(word, '=') && !strchr(name, ' ') && !text_starts_with(name, "llama-gguf") &&
           !is_one_of(name, "llama-quantize llama-export-lora");
}

static const char *setting(char **argv, const char *flags, const char *variable) {
    const char *value = getenv(variable);

    for (char **word = argv; *word; word = next_flag(word))
        if (word[1] && is_one_of(*word, flags))
            value = word[1];
    return value && *value ? value : NULL;
}

Command command_inspect(char **argv) {
    Command command = {0};
    char **word = argv;

    while (*word && !runs_models(*word))
        word++;
    command.program = *word;
    if (command.program)
        argv = word;

    const char *model = setting(argv, "-m --model", "LLAMA_ARG_MODEL");
    bool downloads = setting(argv, "-mu --model-url", "LLAMA_ARG_MODEL_URL") ||
                     setting(argv, "-hf -hfr --hf-repo", "LLAMA_ARG_HF_REPO");
    bool benchmark = command.program && text_ends_with(command.program, "llama-bench");

    /* llama-bench takes lists, and other programs have their own -m. */
    if (model && !downloads && !(benchmark && strchr(model, ',')) &&
        (command.program || text_ends_with(model, ".gguf")))
        command.model = model;
    command.other_models =
        benchmark || setting(argv, "-md --model-draft --spec-draft-model", "LLAMA_ARG_SPEC_DRAFT_MODEL");
    return command;
}

static const char *paged_load_mode(const char *mode) {
    return strcmp(mode, "mlock") == 0 ? "mmap+mlock" : is_one_of(mode, "none dio") ? "mmap" : NULL;
}

static void neutralise_environment(void (*tell)(const char *, const char *)) {
    const char *mmap = getenv("LLAMA_ARG_MMAP"), *direct = getenv("LLAMA_ARG_DIO");
    const char *mode = getenv("LLAMA_ARG_LOAD_MODE");
    const char *unwanted[] = {
        getenv("LLAMA_ARG_NO_MMAP") ? "LLAMA_ARG_NO_MMAP" : NULL,
        mmap && !is_one_of(mmap, "1 on true enabled") ? "LLAMA_ARG_MMAP" : NULL,
        direct && !is_one_of(direct, "0 off false disabled") ? "LLAMA_ARG_DIO" : NULL,
    };

    if (mode && paged_load_mode(mode)) {
        tell("LLAMA_ARG_LOAD_MODE", strcmp(mode, "mlock") == 0 ? LOCKS : COPIES);
        setenv("LLAMA_ARG_LOAD_MODE", paged_load_mode(mode), true);
    }
    for (size_t i = 0; i < N_ELEMENTS(unwanted); i++)
        if (unwanted[i]) {
            tell(unwanted[i], COPIES);
            unsetenv(unwanted[i]);
        }
}

static void remove_word(char **word) {
    for (; *word; word++)
        word[0] = word[1];
}

/* Returns the value that `flag` needs for paging, or NULL if `value` will do. llama-bench's switches take 0
 * or 1. */
static const char *better_value(const char *flag, const char *value) {
    if (is_one_of(flag, "-lm --load-mode"))
        return paged_load_mode(value);
    if (is_one_of(flag, "-mmp --mmap") && is_one_of(value, "0 0,1 1,0"))
        return "1";
    return is_one_of(flag, "-dio --direct-io") && is_one_of(value, "1 0,1 1,0") ? "0" : NULL;
}

int command_neutralise(const Command *command, char **argv,
                       void (*tell)(const char *what, const char *change)) {
    neutralise_environment(tell);
    while (*argv && *argv != command->program)
        argv++;
    for (char **word = argv; *word;) {
        const char *value = word[1] ? word[1] : "", *better = better_value(*word, value);
        char both[64];

        if (is_one_of(*word, "--check-tensors"))
            return fail(EINVAL,
                        "--check-tensors reads the whole model; run the check once without expertctl");
        if (better) {
            snprintf(both, sizeof(both), "%s %s", *word, value);
            tell(both, strcmp(value, "mlock") == 0 ? LOCKS : COPIES);
            word[1] = (char *)better;
            word += 2;
        } else if (is_one_of(*word, "--no-mmap -dio --direct-io") && strcmp(value, "0") != 0) {
            tell(*word, COPIES);
            remove_word(word);
        } else {
            word = next_flag(word);
        }
    }
    return 0;
}
