#include "client/flags/command.h"

#include <stdlib.h>
#include <string.h>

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
    command.other_models = benchmark || flag_value(command.words, "-md --model-draft --spec-draft-model",
                                                   "LLAMA_ARG_SPEC_DRAFT_MODEL");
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
