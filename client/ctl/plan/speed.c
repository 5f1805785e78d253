#include "client/ctl/plan/speed.h"

#include <dirent.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "client/ctl/remote/remote.h"
#include "client/kernels/formats.h"
#include "proto/stored.h"

/* These were fitted to replays of real models' routing. */

/* Every expert counts as used this much more often, since a short run has not met them all. */
#define UNSEEN_USES 0.5
/* The live policy also follows the topic, so it misses less than the most used experts alone would. */
#define POLICY_EXPONENT 1.05
/* Without a profile, misses are (1 - held^USUAL_SKEW)^exponent. The fewer of its experts a token uses, the
 * more unevenly a model uses them, and the exponent follows that as far as it has been measured.
 * So if a token uses an eighth, an arena of 10%, 30% or 60% of the experts misses 64%, 33% or 10%. */
#define USUAL_SKEW 0.7
#define USUAL_EXPONENT(used_share) fmin(0.73 / sqrt(used_share), 3.5)

/* A shorter profile says less than the usual curve does. */
#define LEAST_TOKENS 16

static bool has_shape_of(const Wire__Profile *profile, const ModelSummary *model) {
    uint64_t n_experts = 0;

    if (profile->n_groups != model->n_groups + model->n_draft_groups)
        return false;
    for (size_t g = 0; g < model->n_groups; g++)
        n_experts += MIN(profile->groups[g]->n_hits, profile->groups[g]->n_misses);
    return n_experts == model->n_experts;
}

static int take_profile(MissCurve *curve, const Wire__Profile *profile, const ModelSummary *model) {
    if (profile->groups[0]->tokens < LEAST_TOKENS)
        return 0;
    curve->uses = calloc(model->n_experts, sizeof(double));
    if (!curve->uses)
        return fail_no_memory();
    for (size_t g = 0; g < model->n_groups; g++) {
        const Wire__GroupProfile *group = profile->groups[g];

        for (size_t e = 0; e < MIN(group->n_hits, group->n_misses); e++)
            curve->uses[curve->n_experts++] = (double)group->hits[e] + (double)group->misses[e] + UNSEEN_USES;
    }
    sort_descending(curve->uses, curve->n_experts);
    return 0;
}

static int read_profile(MissCurve *curve, const ModelSummary *model, const char *path, bool is_given) {
    ProtobufCMessage *message = NULL;
    int r = stored_read(&stored_profile, path, &message);
    const Wire__Profile *profile = (Wire__Profile *)message;

    if (r < 0)
        return r;
    /* A user may give that of another quantisation, which routes alike. */
    if (has_shape_of(profile, model) && (is_given || strcmp(profile->name, model->name) == 0))
        r = take_profile(curve, profile, model);
    else
        r = fail(EINVAL, "%s is a profile of %s, which has other experts than %s", path, profile->name,
                 model->name);
    protobuf_c_message_free_unpacked(message, NULL);
    return r;
}

static void search_directory(MissCurve *curve, const ModelSummary *model, const char *directory) {
    DIR *listing = opendir(directory);
    char found[2 * PATH_MAX];

    for (const struct dirent *entry; listing && !curve->uses && (entry = readdir(listing));) {
        snprintf(found, sizeof(found), "%s/%s", directory, entry->d_name);
        if (text_ends_with(found, ".profile"))
            read_profile(curve, model, found, false);
    }
    if (listing)
        closedir(listing);
}

/* Only the system's daemon can read its directory, so it is asked for the models that it holds. */
static void search_daemon(MissCurve *curve, const ModelSummary *model, Remote *remote,
                          const Wire__Stats *stats) {
    Wire__ToClient *answer = NULL;
    uint64_t id;

    if (stats_find_named(stats, model->name, &id) == 0 && remote_usage(remote, id, false, &answer) == 0 &&
        has_shape_of(answer->usage->profile, model))
        take_profile(curve, answer->usage->profile, model);
    wire__to_client__free_unpacked(answer, NULL);
    search_directory(curve, model, stats->state_dir);
}

int miss_curve_read(MissCurve *curve, const ModelSummary *model, const char *path) {
    Wire__ToClient *answer = NULL;
    char directory[PATH_MAX];
    Remote remote;

    *curve = (MissCurve){.used_share = (double)model->token_bytes / (double)MAX(model->expert_bytes, 1)};
    if (path)
        return read_profile(curve, model, path, true);
    if (remote_open_with_stats(&remote, &answer) == 0)
        search_daemon(curve, model, &remote, answer->stats);
    else if (path_of_user("XDG_STATE_HOME", ".local/state", "expertd", directory))
        search_directory(curve, model, directory);
    wire__to_client__free_unpacked(answer, NULL);
    remote_close(&remote);
    return 0;
}

/* The share of a token's experts that must be read, if the arena holds the share `held` of all. */
static double miss_curve_at(const MissCurve *curve, double held) {
    double all = 0, absent = 0;

    if (held >= 1)
        return 0;
    if (!curve->uses)
        return pow(1 - pow(held, USUAL_SKEW), USUAL_EXPONENT(curve->used_share));
    for (size_t rank = 0; rank < curve->n_experts; rank++) {
        all += curve->uses[rank];
        absent += (double)rank < held * (double)curve->n_experts ? 0 : curve->uses[rank];
    }
    return pow(absent / all, POLICY_EXPONENT);
}

void miss_curve_deinit(MissCurve *curve) {
    free(curve->uses);
}

/* These were fitted to benchmarks of llama-server. */

/* A layer's attention, its small operations and its barriers take 0.1 ms for one token. */
#define LAYER_TIME 100e-6
/* For a token of a prompt, they take as long as so many weights of Q4_K, for each value of the embedding. */
#define PROMPT_LAYER_WEIGHTS 9000

/* Slices take whole pages, and leave gaps. */
#define ARENA_FILL 0.95

/* One token's products, in seconds. */
typedef struct {
    double memory, cores; /* if only that were the limit */
    double in_batch;
} Products;

static void add_tensor(Products *products, const ModelSummary *model, Machine *machine,
                       const GgufTensor *tensor, bool is_head) {
    bool is_experts = gguf_tensor_is_experts(tensor);
    double share = is_experts ? fmin((double)model->top_k / (double)tensor->dims[2], 1) : 1;
    double for_each_core =
        share * (double)(tensor->dims[0] * tensor->dims[1] * tensor->dims[2]) / (double)machine->n_cores;
    KernelSpeed kernel = machine_kernel_speed(machine, tensor->type, tensor->dims[0]);

    products->memory += share * (double)tensor->size / (double)machine->memory_speed;
    products->cores += for_each_core / kernel.one_row;
    /* A prompt needs logits only for its last token. */
    products->in_batch += is_head ? 0 : for_each_core / kernel.many_rows;
}

/* Embeddings are looked up and not multiplied, unless they also serve as the output layer. */
static Products time_products(const ModelSummary *model, Machine *machine) {
    const GgufModel *gguf = &model->gguf;
    const char *head = gguf_model_has_tensor(gguf, "output.weight") ? "output.weight" : "token_embd.weight";
    uint64_t embedding = gguf->shards[0].values[GGUF_EMBEDDING_LENGTH];
    Products products = {0};

    for (const GgufFile *shard = gguf->shards; shard < gguf->shards + gguf->n_shards; shard++)
        for (const GgufTensor *tensor = shard->tensors; tensor < shard->tensors + shard->n_tensors;
             tensor++) {
            bool is_head = strcmp(tensor->name, head) == 0;

            if ((is_head || !strstr(tensor->name, "token_embd")) && !gguf_model_only_drafts(gguf, tensor))
                add_tensor(&products, model, machine, tensor, is_head);
        }
    products.in_batch += PROMPT_LAYER_WEIGHTS * (double)embedding * model->n_groups /
                         (double)machine->n_cores / machine_kernel_speed(machine, Q4_K, embedding).many_rows;
    return products;
}

Speed speed_predict(const ModelSummary *model, Machine *machine, const MissCurve *misses, uint64_t arena,
                    uint32_t batch) {
    ModelSizes sizes = model_summary_sizes(model);
    Products products = time_products(model, machine);
    double all_bytes = (double)model->expert_bytes, disk = (double)machine->disk_speed;
    double held = arena >= model_arena_bytes(&sizes) ? 1 : ARENA_FILL * (double)arena / all_bytes;
    Speed speed = {.miss_rate = miss_curve_at(misses, held)};

    /* The cores and the memory work side by side, but never quite hide each other. */
    double computing = sqrt(products.memory * products.memory + products.cores * products.cores) +
                       model->n_groups * LAYER_TIME;
    double layers_missing = model->n_groups * (1 - pow(1 - speed.miss_rate, model->top_k));
    double waiting =
        speed.miss_rate * (double)model->token_bytes / disk + layers_missing * machine->disk_latency;
    speed.generation = 1 / (computing + waiting);
    speed.limit = waiting > computing                ? LIMIT_DISK
                  : products.memory > products.cores ? LIMIT_MEMORY_BANDWIDTH
                                                     : LIMIT_CORES;

    /* A full batch uses nearly every expert, and reads each layer while it computes the one before. */
    double n_batches = ceil((double)PROMPT_TOKENS / batch);
    speed.prompt = PROMPT_TOKENS /
                   fmax(PROMPT_TOKENS * products.in_batch, n_batches * fmax(1 - held, 0) * all_bytes / disk);
    return speed;
}
