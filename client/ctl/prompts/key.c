#include "client/ctl/prompts/key.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "client/formats/gguf_model.h"

#define NEUTRAL_SETTINGS                                                                                     \
    "-m --model -a --alias --host --port --api-key --api-key-file --api-prefix --ssl-key-file "              \
    "--ssl-cert-file -to --timeout --threads-http --sleep-idle-seconds --slot-save-path -cram --cache-ram "  \
    "--log-file -lv --verbosity -n --predict --n-predict -s --seed --temp --top-k --top-p --min-p"
#define NEUTRAL_SWITCHES "-v --verbose --metrics --no-webui --no-ui --no-warmup"
#define NEUTRAL_VARIABLES                                                                                    \
    "LLAMA_API_KEY LLAMA_ARG_API_KEY_FILE LLAMA_ARG_HOST LLAMA_ARG_PORT LLAMA_ARG_MODEL LLAMA_ARG_ALIAS "    \
    "LLAMA_SERVER_ROUTER_PORT"

static uint64_t add_text(uint64_t key, const char *text) {
    return XXH64(text, strlen(text) + 1, key);
}

/* The variables may come in any order. */
static uint64_t hash_variables(void) {
    uint64_t sum = 0;

    for (char **entry = environ; *entry; entry++) {
        char *name = strndup(*entry, strcspn(*entry, "="));

        if (!name || ((text_starts_with(name, "LLAMA_") || text_starts_with(name, "GGML_")) &&
                      !flag_is_one_of(name, NEUTRAL_VARIABLES)))
            sum += add_text(0, *entry);
        free(name);
    }
    return sum;
}

uint64_t key_of_settings(const Command *command) {
    uint64_t key = hash_variables();
    char path[PATH_MAX], *text;
    size_t size;

    for (char **word = command->words + 1; *word; word++)
        if (flag_is_one_of(*word, NEUTRAL_SETTINGS) && word[1])
            word++;
        else if (!flag_is_one_of(*word, NEUTRAL_SWITCHES))
            key = add_text(key, *word);
    for (unsigned i = 0; config_ini_path(i, path); i++)
        if (file_read_whole(path, MIB, &text, &size) == 0) {
            key = add_text(key, text);
            free(text);
        }
    return key;
}

int key_check_model(const Command *command, const char *path) {
    GgufModel model = {0};
    bool has_long_rope =
        gguf_model_open(&model, path) == 0 && gguf_model_has_tensor(&model, "rope_factors_long.weight");

    gguf_model_close(&model);
    return has_long_rope && !command_setting(command, "-c --ctx-size", "LLAMA_ARG_CTX_SIZE").is_given
               ? fail(EINVAL,
                      "this model's positions depend on the context's size, which --fit may change; give -c")
               : 0;
}
