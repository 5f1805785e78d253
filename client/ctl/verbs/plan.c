/* `plan` takes a file, a name, a URL or a repository. It only asks the daemon, and starts none. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/size.h"
#include "client/ctl/model/checkpoint.h"
#include "client/ctl/output/console.h"
#include "client/ctl/plan/plan.h"
#include "client/ctl/plan/repository.h"
#include "client/ctl/verbs/verbs.h"
#include "client/flags/command.h"

#define MOST_CORES 1024

static const char usage[] =
    "Usage: expertctl plan MODEL [OPTIONS...]\n"
    "\n"
    "Show whether a model fits in memory, and how fast it would be. It reads only headers,\n"
    "so MODEL may also be an unfinished download, a URL, or a Hugging Face OWNER/NAME:QUANT.\n"
    "Without :QUANT, it compares all that the repository has.\n"
    "\n"
    "  --memory SIZE        to plan for (default: what is free now, and a running daemon's arena)\n"
    "  --arena SIZE         the arena's limit\n"
    "  -c, --context N      tokens, as in llama.cpp (default: the model's, if it fits well)\n"
    "  --cache-type-k TYPE  as in llama.cpp, such as q8_0 (default: f16)\n"
    "  --cache-type-v TYPE  the same for the values\n"
    "  --parallel N         as in llama.cpp: sequences that divide the context (default: 1)\n"
    "  --cores N            these three describe another machine, and are otherwise measured\n"
    "  --disk-speed SIZE    bytes a second, such as 7G\n"
    "  --memory-speed SIZE  the same for the memory\n"
    "  --profile FILE       how the model routes (default: the daemon's profile of it, if any)\n"
    "  --no-speed           measure and predict nothing\n"
    "  --json               for programs\n";

static int plan_one(Planner *planner, const char *path_or_url, bool json) {
    ModelPlan plan;
    int r = plan_make(planner, path_or_url, &plan);

    if (r == 0 && plan.model.missing_bytes)
        say("%s is truncated or still being downloaded: %s of it are missing", path_or_url,
            size_format(plan.model.missing_bytes).text);
    return r < 0 ? r : report_plan(planner, &plan, json);
}

/* One damaged file does not hide the others. A refusal or a lost connection would only repeat itself. */
static int compare(Planner *planner, const RepositoryModels *models, bool json) {
    ModelPlan *plans = calloc(models->n_urls, sizeof(*plans));
    size_t n = 0;
    int r = plans ? 0 : fail_no_memory();

    for (size_t i = 0; r == 0 && i < models->n_urls; i++) {
        progress_draw_count("Reading headers", i, models->n_urls);
        r = plan_make(planner, models->urls[i], &plans[n]);
        progress_clear();
        n += r == 0;
        if (r < 0 && r != -EACCES && r != -EAGAIN && r != -ENETUNREACH && (n || i + 1 < models->n_urls)) {
            say("%s", error_text());
            r = 0;
        }
    }
    if (r == 0)
        r = report_comparison(planner, plans, n, json);
    free(plans);
    return r;
}

static int plan_repository(Planner *planner, const char *name, bool json) {
    RepositoryModels models;
    int r = repository_list(&planner->http, name, &models);

    if (r == 0)
        r = strchr(name, ':') ? plan_one(planner, models.urls[0], json) : compare(planner, &models, json);
    repository_models_free(&models);
    return r;
}

static int plan(Planner *planner, const char *model, bool json) {
    char path[PATH_MAX];

    if (http_is_url(model))
        return plan_one(planner, model, json);

    /* Ollama's names have a repository's form, so what is on this machine comes first. */
    int r = checkpoint_find(model, path);
    if (repository_is_named_by(model) && (r == -ENOENT || !checkpoint_is_name(model)))
        return plan_repository(planner, model, json);
    return r < 0 ? r : plan_one(planner, path, json);
}

/* A percentage is of `whole`. `ret` is left alone if the option was not given. */
static int option_size(const Option *option, uint64_t whole, uint64_t *ret) {
    if (option->value && size_parse(option->value, whole, ret) < 0)
        return fail(EINVAL, "--%s: %s", option->name, error_text());
    return option->value && !*ret ? fail(EINVAL, "--%s: '%s' comes to nothing", option->name, option->value)
                                  : 0;
}

/* The advice speaks in llama.cpp's flags, so those are taken too. */
static void accept_llamas_flags(int argc, char **argv) {
    static const char *const names[][2] = {{"-c --ctx-size", "--context"},
                                           {"-ctk", "--cache-type-k"},
                                           {"-ctv", "--cache-type-v"},
                                           {"-np", "--parallel"}};

    for (int i = 1; i < argc && strcmp(argv[i], "--") != 0; i++)
        for (size_t n = 0; n < N_ELEMENTS(names); n++)
            if (flag_is_one_of(argv[i], names[n][0]))
                argv[i] = (char *)names[n][1];
}

int verb_plan(int argc, char **argv) {
    enum {
        MEMORY,
        ARENA,
        CONTEXT,
        KEYS,
        VALUES,
        PARALLEL,
        CORES,
        DISK_SPEED,
        MEMORY_SPEED,
        PROFILE,
        NO_SPEED,
        JSON,
        HELP
    };
    Option options[] = {{"memory", true},
                        {"arena", true},
                        {"context", true},
                        {"cache-type-k", true},
                        {"cache-type-v", true},
                        {"parallel", true},
                        {"cores", true},
                        {"disk-speed", true},
                        {"memory-speed", true},
                        {"profile", true},
                        {"no-speed"},
                        {"json"},
                        {"help"}};

    accept_llamas_flags(argc, argv);

    int first = options_parse_all(argc, argv, options, N_ELEMENTS(options), 1);
    uint64_t total = memory_read("").total;
    Planner planner = {
        {.cache.n_sequences = 1}, .predicts = !options[NO_SPEED].value, .profile = options[PROFILE].value};
    SizingRequest *request = &planner.request;

    if (first >= 0 &&
        (option_size(&options[MEMORY], total, &request->memory) < 0 ||
         option_size(&options[ARENA], request->memory ? request->memory : total, &request->arena) < 0 ||
         option_count(&options[CONTEXT], 1, UINT32_MAX, &request->n_tokens) < 0 ||
         option_count(&options[PARALLEL], 1, MOST_SEQUENCES, &request->cache.n_sequences) < 0 ||
         cache_type_parse(options[KEYS].value, &request->cache.key_type) < 0 ||
         cache_type_parse(options[VALUES].value, &request->cache.value_type) < 0 ||
         option_count(&options[CORES], 1, MOST_CORES, &planner.machine.n_cores) < 0 ||
         option_size(&options[DISK_SPEED], 0, &planner.machine.disk_speed) < 0 ||
         option_size(&options[MEMORY_SPEED], 0, &planner.machine.memory_speed) < 0))
        first = -EINVAL;

    int status = check_usage(first, &options[HELP], usage);
    if (status != KEEP_GOING)
        return status;
    planner.memory_limit = request->memory ? request->memory : total;
    planner.n_slots = options[PARALLEL].value ? request->cache.n_sequences : SERVERS_SLOTS;
    if (!request->memory)
        request->memory = plan_default_memory();

    int r = plan(&planner, argv[first], options[JSON].value);
    if (r == 0 && machine_disturbance(&planner.machine))
        say(DISTURBANCE_NOTICE, machine_disturbance(&planner.machine));
    http_close(&planner.http);
    return conclude(r);
}
