#include "client/mx/tool/block.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/size.h"
#include "client/formats/numbers.h"

typedef struct {
    const BlockJob *job;
    expertd_mx_engine *engine;
    expertd_mx_checkpoint *checkpoint;
    expertd_client *client;
    expertd_model *model;
    uint32_t layer;
    size_t hidden, n_tokens;
    TensorShape shape;
    float *states; /* the input, and then the output */
} BlockRun;

/* A mistyped command must not cost a shard or the input. */
static int check_output(const char *path) {
    SafetensorsFile file;
    struct stat status;

    if (stat(path, &status) < 0 || !S_ISREG(status.st_mode) || !status.st_size)
        return 0;

    bool is_earlier_output =
        safetensors_open(&file, path) == 0 && file.n_tensors == 1 && safetensors_find(&file, "output");
    safetensors_close(&file);
    return is_earlier_output ? 0
                             : fail(EEXIST, "will not overwrite %s, which is not an earlier output", path);
}

static int make_states(BlockRun *run) {
    run->states = calloc(run->n_tokens * run->hidden + 1, sizeof(float));
    return run->states ? 0 : fail(ENOMEM, "there is no memory for a batch of %zu tokens", run->n_tokens);
}

static int take_states(BlockRun *run, const SafetensorsFile *file) {
    const SafeTensor *tensor = file->n_tensors == 1 ? file->tensors : safetensors_find(file, "hidden_states");
    Numbers stored;

    if (!tensor)
        return fail(ENOENT, "%s has %zu tensors, and none is called hidden_states", file->path,
                    file->n_tensors);
    run->shape = tensor->shape;
    if (!run->shape.n_dims || run->shape.dims[run->shape.n_dims - 1] != run->hidden)
        return fail(EINVAL, "%s: %s has the shape %s, not [..., %zu]", file->path, tensor->name,
                    shape_text(&run->shape).text, run->hidden);

    int r = numbers_expect(file, tensor->name, &run->shape, &stored);
    if (r < 0)
        return r;
    run->n_tokens = 1;
    for (size_t i = 0; i + 1 < run->shape.n_dims; i++)
        run->n_tokens *= run->shape.dims[i];
    r = make_states(run);
    if (r < 0)
        return r;
    numbers_widen(stored, run->n_tokens * run->hidden, run->states);
    for (size_t i = 0; i < run->n_tokens * run->hidden; i++)
        if (!isfinite(run->states[i]))
            return fail(EDOM, "%s: token %zu of %s is not finite", file->path, i / run->hidden, tensor->name);
    return 0;
}

static int read_states(BlockRun *run) {
    SafetensorsFile file;
    int r = safetensors_open(&file, run->job->input);

    if (r == 0)
        r = take_states(run, &file);
    safetensors_close(&file);
    return r;
}

/* They have a variance of one, like the normalised states that a block gets. */
static void draw_states(const BlockRun *run, unsigned short seed[3]) {
    for (size_t i = 0; i < run->n_tokens * run->hidden; i++)
        run->states[i] = (float)((2 * erand48(seed) - 1) * sqrt(3));
}

static uint32_t first_routed_layer(const expertd_mx_checkpoint *checkpoint) {
    const expertd_catalog *catalog = expertd_mx_checkpoint_catalog(checkpoint);

    for (uint32_t group = 0; group < expertd_catalog_n_groups(catalog); group++)
        if (expertd_mx_checkpoint_experts(checkpoint, expertd_catalog_layer(catalog, group)))
            return expertd_catalog_layer(catalog, group);
    return expertd_catalog_layer(catalog, 0);
}

static int compute(const BlockRun *run, expertd_model *model, size_t n_tokens) {
    int r =
        expertd_mx_block(run->engine, run->checkpoint, model, run->layer, n_tokens, run->states, run->states);

    expertd_flush(run->client);
    return r < 0 ? fail(-r, "%s", expertd_mx_error()) : 0;
}

static int prepare(BlockRun *run) {
    const BlockJob *job = run->job;
    int r = job->output ? check_output(job->output) : 0;

    if (r < 0)
        return r;
    r = expertd_mx_checkpoint_open(job->checkpoint, &run->checkpoint);
    if (r < 0)
        return fail(-r, "%s", expertd_mx_error());
    run->layer =
        job->layer == FIRST_ROUTED_LAYER ? first_routed_layer(run->checkpoint) : (uint32_t)job->layer;
    run->hidden = expertd_mx_checkpoint_hidden(run->checkpoint);
    run->n_tokens = job->n_tokens;
    run->shape = (TensorShape){2, {run->n_tokens, run->hidden}};
    r = job->input ? read_states(run) : make_states(run);
    /* An empty batch finds what is wrong with the layer, before the daemon reads anything. */
    if (r == 0)
        r = compute(run, NULL, 0);
    if (r < 0)
        return r;
    r = expertd_connect(NULL, EXPERTD_OPTIONAL, &run->client);
    if (r == 0)
        r = expertd_open(run->client, expertd_mx_checkpoint_catalog(run->checkpoint), &run->model);
    return r < 0 ? fail(-r, "%s", expertd_error()) : 0;
}

static int time_call(const BlockRun *run) {
    uint64_t bytes_before = expertd_get_counter(run->client, EXPERTD_BYTES_READ), start = now_ns();
    int r = compute(run, run->model, run->n_tokens);
    double milliseconds = (double)(now_ns() - start) / MILLISECOND;
    uint64_t bytes = expertd_get_counter(run->client, EXPERTD_BYTES_READ) - bytes_before;

    if (r == 0 && run->job->json)
        printf("{\"layer\": %u, \"tokens\": %zu, \"milliseconds\": %.3f, \"bytes_read\": %" PRIu64 "}\n",
               run->layer, run->n_tokens, milliseconds, bytes);
    else if (r == 0)
        printf("Layer %u, %zu token%s: %.2f ms, %s read\n", run->layer, run->n_tokens,
               run->n_tokens == 1 ? "" : "s", milliseconds, size_format(bytes).text);
    return r == 0 && fflush(stdout) != 0 ? fail_errno("cannot print the timing") : r;
}

int block_job_run(expertd_mx_engine *engine, const BlockJob *job) {
    BlockRun run = {job, engine};
    unsigned short seed[3] = {1};
    int r = prepare(&run);

    if (r == 0 && job->input)
        r = compute(&run, run.model, run.n_tokens);
    for (uint64_t i = 0; r == 0 && !job->input && i < job->n_repeats; i++) {
        draw_states(&run, seed);
        r = time_call(&run);
    }
    if (r == 0 && job->output)
        r = safetensors_write(
            job->output,
            &(SafeTensor){"output", "F32", run.shape, .size = run.n_tokens * run.hidden * sizeof(float)},
            run.states);
    free(run.states);
    expertd_disconnect(run.client);
    expertd_mx_checkpoint_close(run.checkpoint);
    return r;
}
