#include "client/flags/command.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/macros.h"
#include "base/text.h"
#include "client/formats/gguf_model.h"

bool flag_is_one_of(const char *word, const char *names) {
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

/* Keys before the first section belong to [default], which beats [*]. Other sections name single models. */
typedef enum { SECTION_OTHER, SECTION_ALL, SECTION_DEFAULT } Section;

/* The preload library links no parser, and it needs only a key or two. */
static void read_value(const char *path, const char *keys, Configured *ret) {
    Section section = SECTION_DEFAULT, best = SECTION_ALL;
    char *text, name[32], value[sizeof(ret->value)];
    size_t size;

    if (file_read_whole(path, MIB, &text, &size) < 0)
        return;
    for (char *rest = text, *line; (line = text_next_line(&rest));) {
        if (sscanf(line, "[ %31[^] \t]", name) == 1) {
            section = strcmp(name, "*") == 0         ? SECTION_ALL
                      : strcmp(name, "default") == 0 ? SECTION_DEFAULT
                                                     : SECTION_OTHER;
        } else if (section >= best && sscanf(line, "%31[^= \t] = %4095[^;#]", name, value) == 2 &&
                   flag_is_one_of(name, keys)) {
            char *untrimmed = value;

            best = section;
            snprintf(ret->value, sizeof(ret->value), "%s", text_next_line(&untrimmed));
            snprintf(ret->file, sizeof(ret->file), "%s", path);
        }
    }
    free(text);
}

bool config_ini_path(unsigned index, char ret[PATH_MAX]) {
    const char *base = getenv("XDG_CONFIG_HOME"), *home = getenv("HOME");

    if (index == 0)
        snprintf(ret, PATH_MAX, "/etc/llama.cpp/config.ini");
    else if (index == 1 && base && *base)
        snprintf(ret, PATH_MAX, "%s/llama.cpp/config.ini", base);
    else if (index == 1 && home)
        snprintf(ret, PATH_MAX, "%s/.config/llama.cpp/config.ini", home);
    else
        return false;
    return true;
}

bool config_ini_find(const char *keys, Configured *ret) {
    char path[PATH_MAX];

    *ret->value = '\0';
    for (unsigned i = 0; config_ini_path(i, path); i++)
        read_value(path, keys, ret);
    return *ret->value;
}

bool flag_takes_free_text(const char *flag) {
    return flag_is_one_of(flag,
                          "-p --prompt -sys --system-prompt -r --reverse-prompt --in-prefix --in-suffix");
}

const char *flag_value(char **argv, const char *flags, const char *variable) {
    const char *value = variable ? getenv(variable) : NULL;

    for (char **word = argv; *word && word[1]; word += flag_takes_free_text(*word) ? 2 : 1)
        if (flag_is_one_of(*word, flags))
            value = word[1];
    return value && *value ? value : NULL;
}

/* In config.ini, a key is a flag without its dashes, or a variable. */
static bool find_configured(const char *names, const char *variable, Configured *ret) {
    char keys[256];
    size_t n = 0;

    for (const char *at = names; *at && n < sizeof(keys) / 2; at++)
        if (*at != '-' || (n && keys[n - 1] != ' '))
            keys[n++] = *at;
    snprintf(keys + n, sizeof(keys) - n, " %s", variable ? variable : "");
    return *names && config_ini_find(keys, ret);
}

Given command_setting(const Command *command, const char *names, const char *variable) {
    const char *value = flag_value(command->words, names, variable);
    Configured configured;
    Given given = {value || find_configured(names, variable, &configured)};

    if (given.is_given)
        snprintf(given.text, sizeof(given.text), "%s", value ? value : configured.value);
    return given;
}

int command_switch(const Command *command, const char *on, const char *off, const char *variable) {
    const char *value = variable ? getenv(variable) : NULL;
    char negated[64] = "";
    Configured configured;
    int state = 0;

    if (variable && *off)
        snprintf(negated, sizeof(negated), "LLAMA_ARG_NO_%s", variable + strlen("LLAMA_ARG_"));
    if (getenv(negated))
        state = -1;
    else if (value || find_configured(on, variable, &configured))
        state = flag_is_one_of(value ? value : configured.value, TRUE_VALUES) ? 1 : -1;
    else if (find_configured(off, NULL, &configured))
        state = flag_is_one_of(configured.value, TRUE_VALUES) ? -1 : 1;
    for (char **word = command->words; *word; word += flag_takes_free_text(*word) && word[1] ? 2 : 1)
        state = flag_is_one_of(*word, on) ? 1 : flag_is_one_of(*word, off) ? -1 : state;
    return state;
}

/* The flag takes a list like a line of CSV. The file has a key on each line, and comments. */
Given command_api_key(const Command *command) {
    Given key = command_setting(command, "--api-key", "LLAMA_API_KEY");
    bool is_quoted = key.text[0] == '"';
    FILE *file = key.is_given
                     ? NULL
                     : fopen(command_setting(command, "--api-key-file", "LLAMA_ARG_API_KEY_FILE").text, "re");

    memmove(key.text, key.text + is_quoted, sizeof(key.text) - 1);
    key.text[strcspn(key.text, is_quoted ? "\"" : ",")] = '\0';
    while (file && !key.is_given && fgets(key.text, sizeof(key.text), file)) {
        key.text[strcspn(key.text, "\n")] = '\0';
        /* The server takes a carriage return for a part of the key, which no request can then match. */
        key.is_given = *key.text && *key.text != '#' && !strchr(key.text, '\r');
    }
    if (file)
        fclose(file);
    return key.is_given ? key : (Given){0};
}

static bool runs_models(const char *word) {
    const char *name = path_last_component(word);

    return (text_starts_with(name, "llama-") || strcmp(name, "llama") == 0) && !strchr(name, '.') &&
           !strchr(word, '=') && !strchr(name, ' ') && !text_starts_with(name, "llama-gguf") &&
           !flag_is_one_of(name, "llama-quantize llama-export-lora llama-swap");
}

Command command_inspect(char **argv) {
    char **word = argv;

    while (*word && !runs_models(*word))
        word++;

    Command command = {.words = *word ? word : argv, .is_llama = *word};
    const char *model = flag_value(command.words, "-m --model", "LLAMA_ARG_MODEL");
    bool downloads = flag_value(command.words, "-mu --model-url", "LLAMA_ARG_MODEL_URL") ||
                     flag_value(command.words, "-hf -hfr --hf-repo", "LLAMA_ARG_HF_REPO");
    bool benchmark = command.is_llama && text_ends_with(*word, "llama-bench");

    /* llama-bench takes lists, and other programs have their own -m. */
    if (model && !downloads && !(benchmark && strchr(model, ',')) &&
        (command.is_llama || text_ends_with(model, ".gguf")))
        command.model = model;
    command.other_models = benchmark || flag_value(command.words, DRAFT_FLAGS, "LLAMA_ARG_SPEC_DRAFT_MODEL");
    return command;
}

CommandModel command_read_model(const Command *command) {
    GgufModel model = {0};
    CommandModel found = {command->model && !command->other_models &&
                          gguf_model_open(&model, command->model) == 0};

    found.is_dense = found.is_known && !gguf_model_expert_bytes(&model);
    for (size_t i = 0; found.is_known && i < model.n_shards; i++)
        found.file_bytes += model.shards[i].size;
    gguf_model_close(&model);
    return found;
}

bool command_is_dense(const Command *command) {
    return command_read_model(command).is_dense;
}
