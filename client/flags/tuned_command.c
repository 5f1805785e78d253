#include "client/flags/tuned_command.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/memory.h"
#include "base/size.h"
#include "base/text.h"
#include "client/flags/program_help.h"
#include "client/formats/model_stores.h"

/* A private copy can never give way, so it must leave room for the context and for other programs. Much less
 * would page models that stock runs well, and much more would get the process killed. */
#define MOST_PERCENT_OF_MEMORY 75

/* `known` is the name to look for in --help, and `names` are all that the user may have given. */
static const struct {
    const char *added, *known, *names, *variable;
} flags[N_SETTINGS] = {
    [SETTING_BATCH] = {"-b", "--batch-size", "-b --batch-size", "LLAMA_ARG_BATCH"},
    [SETTING_UBATCH] = {"-ub", "--ubatch-size", "-ub --ubatch-size", "LLAMA_ARG_UBATCH"},
    [SETTING_FIT_TARGET] = {"--fit-target", "--fit-target", "-fitt --fit-target", "LLAMA_ARG_FIT_TARGET"},
    [SETTING_CACHE_RAM] = {"--cache-ram", "--cache-ram", "-cram --cache-ram", "LLAMA_ARG_CACHE_RAM"},
    [SETTING_CHECKPOINTS] = {"--ctx-checkpoints", "--ctx-checkpoints",
                             "-ctxcp --ctx-checkpoints --swa-checkpoints", "LLAMA_ARG_CTX_CHECKPOINTS"},
    [SETTING_CACHE_IDLE_SLOTS] = {"--no-cache-idle-slots", "--no-cache-idle-slots", "--cache-idle-slots",
                                  "LLAMA_ARG_CACHE_IDLE_SLOTS"},
};

static int64_t number(const Command *command, const char *names, const char *variable, int64_t otherwise) {
    Given given = command_setting(command, names, variable);

    return given.is_given ? strtoll(given.text, NULL, 10) : otherwise;
}

static bool is_off(const Command *command, const char *names, const char *variable) {
    return flag_is_one_of(command_setting(command, names, variable).text, FALSE_VALUES);
}

static GgufType cache_type(const Command *command, const char *names, const char *variable) {
    GgufType type;

    if (cache_type_parse(command_setting(command, names, variable).text, &type) < 0)
        cache_type_parse(NULL, &type);
    return type;
}

static void read_settings(TuningRequest *request, const Command *command, const char *help) {
    for (SettingKind kind = 0; kind < N_SETTINGS; kind++) {
        Setting *setting = &request->settings[kind];
        bool is_given =
            kind == SETTING_CACHE_IDLE_SLOTS
                ? command_switch(command, flags[kind].names, flags[kind].added, flags[kind].variable)
                : command_setting(command, flags[kind].names, flags[kind].variable).is_given;

        setting->is_open = !is_given && help_has_flag(help, flags[kind].known);
        if (kind != SETTING_CACHE_IDLE_SLOTS)
            setting->value = number(
                command, flags[kind].names, flags[kind].variable,
                help_default(help, flags[kind].known, kind == SETTING_CHECKPOINTS ? 0 : setting->value));
    }
}

/* A negative -np lets the server choose its slots, which then share one cache. With no -c, the context is the
 * model's own, for each stream that has a cache, and --fit may cut it down to --fit-ctx. */
static void read_context(TuningRequest *request, const Command *command, const char *help,
                         const GgufModel *model) {
    SizingRequest *sizing = &request->sizing;
    int64_t parallel =
        number(command, "-np --parallel", "LLAMA_ARG_N_PARALLEL", help_default(help, "--parallel", 1));
    int64_t asked = number(command, "-c --ctx-size", "LLAMA_ARG_CTX_SIZE", -1);
    int64_t tokens = asked >= 0 ? asked : help_default(help, "--ctx-size", 0);
    int64_t per_slot = number(command, "--kv-unified-per-slot", "LLAMA_ARG_KV_UNIFIED_PER_SLOT", 0);
    bool is_unified = parallel < 0 || command_switch(command, "-kvu --kv-unified", "-no-kvu --no-kv-unified",
                                                     "LLAMA_ARG_KV_UNIFIED") > 0;
    bool has_fit = help_has_flag(help, "--fit") && !is_off(command, "-fit --fit", "LLAMA_ARG_FIT");

    sizing->cache.n_sequences =
        parallel < 0 ? SERVERS_SLOTS : (uint64_t)MIN(MAX(parallel, 1), MOST_SEQUENCES);
    sizing->cache.has_full_windows = command_switch(command, "--swa-full", "", "LLAMA_ARG_SWA_FULL") > 0;
    sizing->cache.key_type = cache_type(command, "-ctk --cache-type-k", "LLAMA_ARG_CACHE_TYPE_K");
    sizing->cache.value_type = cache_type(command, "-ctv --cache-type-v", "LLAMA_ARG_CACHE_TYPE_V");

    uint64_t streams = is_unified ? 1 : sizing->cache.n_sequences;
    if (asked < 0 && per_slot > 0)
        tokens = MIN(per_slot, UINT32_MAX) * (int64_t)sizing->cache.n_sequences;
    sizing->n_tokens = tokens > 0 ? (uint64_t)tokens
                                  : model->shards[0].values[GGUF_CONTEXT_LENGTH] * (has_fit ? streams : 1);
    sizing->n_tokens = MIN(MAX(sizing->n_tokens, 1), UINT32_MAX);
    if (has_fit && asked < 0 && tokens <= 0)
        request->least_context =
            streams * (uint64_t)MAX(number(command, "-fitc --fit-ctx", "LLAMA_ARG_FIT_CTX",
                                           help_default(help, "--fit-ctx", 0)),
                                    1);
    request->fits_layers = has_fit;
}

/* The program `llama` takes a subcommand. */
static int n_leading_words(char **words) {
    return 1 + (strcmp(path_last_component(*words), "llama") == 0 && words[1] && *words[1] != '-');
}

static char *list_devices(const Command *command, const char *executable, const Given *chosen) {
    if (strcmp(chosen->text, "none") == 0)
        return NULL;
    if (chosen->is_given)
        setenv(LISTED_DEVICES, chosen->text, true);

    char *answer = program_ask(executable, command->words, n_leading_words(command->words), "--list-devices");
    unsetenv(LISTED_DEVICES);
    return answer;
}

static void count_gpus(Gpus *gpus, const Command *command, const char *executable) {
    Given chosen = command_setting(command, "-dev --device", "LLAMA_ARG_DEVICE");
    char *answer = list_devices(command, executable, &chosen);
    uint64_t bytes, smallest = UINT64_MAX;
    char name[32];

    for (char *rest = answer; devices_next(&rest, name, &bytes);)
        if (!chosen.is_given || strstr(chosen.text, name)) {
            gpus->n++;
            gpus->bytes += bytes;
            smallest = MIN(smallest, bytes);
        }
    /* Only one GPU is then used, and the smallest is the safe guess. */
    if (gpus->n &&
        strcmp(command_setting(command, "-sm --split-mode", "LLAMA_ARG_SPLIT_MODE").text, "none") == 0)
        *gpus = (Gpus){1, smallest};
    free(answer);
}

static bool offloads_ops(const Command *command) {
    return command_switch(command, "--op-offload", "--no-op-offload", NULL) >= 0;
}

/* --fit leaves the layers alone once the user has placed any. */
static void read_placement(TuningRequest *request, const Command *command, const GgufModel *model) {
    Gpus *gpus = &request->gpus;
    Given layers = command_setting(command, "-ngl --gpu-layers --n-gpu-layers", "LLAMA_ARG_N_GPU_LAYERS");
    Given overrides = command_setting(command, "-ot --override-tensor", "LLAMA_ARG_OVERRIDE_TENSOR");
    double all = (double)MAX(model->shards[0].values[GGUF_LAYERS], 1);
    double on_cpu = (double)number(command, "-ncmoe --n-cpu-moe", "LLAMA_ARG_N_CPU_MOE", 0);
    bool is_count = layers.text[0] >= '0' && layers.text[0] <= '9';
    bool moves_all_experts = strstr(overrides.text, "exps") && text_ends_with(overrides.text, "=CPU") &&
                             !strpbrk(overrides.text, "0123456789(,");

    if (moves_all_experts || command_switch(command, "-cmoe --cpu-moe", "", "LLAMA_ARG_CPU_MOE") > 0)
        on_cpu = all;
    gpus->dense_share = is_count ? fmin(strtod(layers.text, NULL) / all, 1) : 1;
    gpus->expert_share = fmax(fmin(gpus->dense_share, 1 - on_cpu / all), 0);
    gpus->is_unknown = (overrides.is_given && !moves_all_experts) ||
                       command_setting(command, "-ts --tensor-split", "LLAMA_ARG_TENSOR_SPLIT").is_given;
    gpus->computes_prompts = offloads_ops(command);
    gpus->bytes -=
        MIN(gpus->bytes, (uint64_t)number(command, "--moe-cache-mib", "LLAMA_ARG_MOE_CACHE_MIB", 0) * MIB);
    request->fits_layers &=
        !is_count && strcmp(layers.text, "all") != 0 && on_cpu == 0 && !overrides.is_given;
}

static uint64_t file_bytes(const Command *command, const char *names, const char *variable) {
    struct stat status;

    return stat(command_setting(command, names, variable).text, &status) == 0 ? (uint64_t)status.st_size : 0;
}

static void read_batch(TuningRequest *request, const Command *command, const TunedCommand *tuned,
                       const BuildReport *build) {
    const char *name = path_last_component(*command->words);
    bool generates =
        tuned->is_server || tuned->n_leading > 1 || strstr(name, "-cli") || strstr(name, "-completion");
    uint64_t draft = file_bytes(command, DRAFT_FLAGS, "LLAMA_ARG_SPEC_DRAFT_MODEL");

    request->other_bytes = draft + file_bytes(command, "-mm --mmproj", "LLAMA_ARG_MMPROJ");
    request->has_draft =
        draft || strstr(command_setting(command, "--spec-type", "LLAMA_ARG_SPEC_TYPE").text, "draft");
    request->batch = (BatchSettings){
        .has_flash_attention = !is_off(command, "-fa --flash-attn", "LLAMA_ARG_FLASH_ATTN"),
        .computes_all_logits =
            !generates || command_switch(command, "--embedding --embeddings --rerank --reranking", "",
                                         "LLAMA_ARG_EMBEDDINGS") > 0,
        .reserves_all_logits = !tuned->is_server || !build->limits_outputs,
        .has_half_masks = build->limits_outputs,
    };
}

/* Returns whether the command has a model, which is left closed if it is yet to be downloaded. */
static bool open_model(GgufModel *model, const Command *command) {
    Given file = command_setting(command, "-m --model", "LLAMA_ARG_MODEL");
    Given repository = command_setting(command, "-hf -hfr --hf-repo", "LLAMA_ARG_HF_REPO");
    bool downloads =
        repository.is_given || command_setting(command, "-mu --model-url", "LLAMA_ARG_MODEL_URL").is_given;

    if (repository.is_given && !file.is_given)
        stores_find_download(repository.text,
                             command_setting(command, "-hff --hf-file", "LLAMA_ARG_HF_FILE").text, file.text);
    if (gguf_model_open(model, file.text) == 0)
        return true;
    gguf_model_close(model);
    return downloads;
}

TunedCommand tuned_command(const Command *command, const char *executable, const BuildReport *build,
                           const RunSettings *settings) {
    char **words = command->words;
    TunedCommand tuned = {.tuning.sizing.fits = true, .n_leading = n_leading_words(words)};
    TuningRequest request =
        tuning_default_request((SizingRequest){memory_read("").total, 0, settings->arena_bytes});
    GgufModel model = {0};
    /* These take the flags, but compute nothing. */
    bool has_model = !flag_is_one_of(path_last_component(*words), "llama-tokenize llama-fit-params") &&
                     open_model(&model, command);
    bool has_experts = has_model && (!model.n_shards || gguf_model_expert_bytes(&model));
    char *help = has_experts || (has_model && settings->prompt_bytes)
                     ? program_ask(executable, words, tuned.n_leading, "--help")
                     : NULL;

    tuned.is_server = help_has_flag(help, "--api-prefix");
    tuned.keeps_prompts = settings->prompt_bytes && help_has_flag(help, "--slot-save-path");
    request.kept_bytes = settings->kept_bytes;
    request.is_arena_apart = settings->is_arena_apart;
    read_settings(&request, command, help);

    bool keeps_slots = tuned.keeps_prompts && request.settings[SETTING_CACHE_IDLE_SLOTS].is_open;
    for (SettingKind kind = 0; settings->is_untuned && kind < N_SETTINGS; kind++)
        request.settings[kind].is_open = false;
    /* llama-bench has no such flag. It is there to compare the settings that it is given. */
    if (has_experts && help_has_flag(help, "--ctx-size") && model.n_shards) {
        ModelSizes sizes = model_sizes(&model);

        memcpy(tuned.model, model.name, sizeof(tuned.model));
        read_context(&request, command, help, &model);
        read_batch(&request, command, &tuned, build);
        count_gpus(&request.gpus, command, executable);
        if (request.gpus.n)
            read_placement(&request, command, &model);
        tuned.tuning = tuning_for(&sizes, &request);
    } else if (has_experts && !model.n_shards) {
        tuned.tuning = tuning_for(NULL, &request);
    }
    /* The server cannot save what it has moved to its cache. */
    tuned.tuning.is_changed[SETTING_CACHE_IDLE_SLOTS] |= keeps_slots;
    gguf_model_close(&model);
    free(help);
    return tuned;
}

AddedFlags tuning_flags(const Tuning *tuning) {
    AddedFlags added = {""};

    for (SettingKind kind = 0; kind < N_SETTINGS; kind++) {
        size_t n = strlen(added.text);

        if (tuning->is_changed[kind])
            snprintf(added.text + n, sizeof(added.text) - n,
                     kind == SETTING_CACHE_IDLE_SLOTS ? "%s%s" : "%s%s %" PRId64, n ? " " : "",
                     flags[kind].added, tuning->values[kind]);
    }
    return added;
}

int added_flags_split(AddedFlags *added, char **ret) {
    int n = 0;

    for (char *rest = added->text; rest && *rest;)
        ret[n++] = strsep(&rest, " ");
    return n;
}

Shortage tuned_shortage(const TunedCommand *tuned) {
    const Sizing *sizing = &tuned->tuning.sizing;
    MemorySummary memory = memory_read("");
    Shortage shortage;

    snprintf(shortage.text, sizeof(shortage.text),
             "%s%" PRIu64 " tokens of context%s %s: %.160s would need %s, and %.160s has %s",
             tuned->tuning.is_context_cut ? "the roughly " : "", sizing->n_tokens,
             tuned->tuning.is_context_cut ? " that --fit will choose" : "",
             sizing->is_hopeless ? "do not fit" : "leave too little for experts", tuned->model,
             size_format(sizing->needed).text, memory.name, size_format(memory.total).text);
    return shortage;
}

bool stock_has_room(uint64_t file_bytes, const RunSettings *settings) {
    return !settings->has_sized_arena && file_bytes <= memory_read("").total / 100 * MOST_PERCENT_OF_MEMORY;
}

bool stock_pins_experts(const Command *command, const char *executable, const RunSettings *settings) {
    CommandModel model = command_read_model(command);
    Gpus gpus = {0};

    if (model.is_known && !model.is_dense && stock_has_room(model.file_bytes, settings) &&
        offloads_ops(command))
        count_gpus(&gpus, command, executable);
    return gpus.n;
}
