#include "client/ctl/plan/speed.h"

#include <math.h>
#include <string.h>

#include "client/kernels/formats.h"

/* These were fitted to benchmarks, as docs/planning.md describes. */

/* A layer's attention, its small operations and its barriers take so many seconds for one token. */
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

static void add_tensor(Products *products, const Outline *model, Machine *machine, const GgufTensor *tensor,
                       bool is_head) {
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
static Products time_products(const Outline *model, Machine *machine) {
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

Speed speed_predict(const Outline *model, Machine *machine, const MissCurve *misses, uint64_t arena,
                    uint32_t batch) {
    ModelSizes sizes = outline_sizes(model);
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
