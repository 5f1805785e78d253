/* Runs one layer of a checkpoint through libexpertd-mx.
 *
 *     mixer CHECKPOINT LAYER TOP_K arena|memory|closing REPEATS <input >output
 *
 * The input is a 32-bit count of tokens, then for each its floats, then all the experts and all the weights.
 * The output is float32. "closing" is "arena", but all descriptors are closed and reused before each repeat.
 */
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/mx/expertd-mx.h"

#define MOST_DESCRIPTORS 512

static void check(int result, const char *(*cause)(void)) {
    if (result < 0) {
        fprintf(stderr, "mixer: %s\n", cause());
        _exit(EXIT_FAILURE);
    }
}

static void *take(size_t size) {
    void *bytes = malloc(size + 1);

    if (!bytes || fread(bytes, 1, size, stdin) != size)
        abort();
    return bytes;
}

static void replace_descriptors(void) {
    if (close_range(3, ~0U, 0) < 0)
        abort();
    for (int fd = 3; fd < MOST_DESCRIPTORS; fd++)
        dup2(STDIN_FILENO, fd);
}

int main(int argc, char **argv) {
    expertd_mx_checkpoint *checkpoint = NULL;
    expertd_mx_engine *engine = NULL;
    expertd_client *client = NULL;
    expertd_model *model = NULL;
    uint32_t n_tokens = 0;

    if (argc != 6 || fread(&n_tokens, sizeof(n_tokens), 1, stdin) != 1 || !n_tokens)
        return 2;
    check(expertd_mx_checkpoint_open(argv[1], &checkpoint), expertd_mx_error);
    check(expertd_mx_engine_new(2, EXPERTD_MX_BEST_PATH, EXPERTD_MX_BEST_SCHEDULE, &engine),
          expertd_mx_error);

    bool closing = strcmp(argv[4], "closing") == 0;
    if (strcmp(argv[4], "memory") != 0) {
        check(expertd_connect(NULL, 0, &client), expertd_error);
        check(expertd_open(client, expertd_mx_checkpoint_catalog(checkpoint), &model), expertd_error);
    }

    size_t hidden = expertd_mx_checkpoint_hidden(checkpoint), size = n_tokens * hidden * sizeof(float);
    expertd_mx_routing routing = {(uint32_t)strtoul(argv[2], NULL, 10), (uint32_t)strtoul(argv[3], NULL, 10)};
    float *values = take(size);
    uint32_t *experts = take((size_t)n_tokens * routing.top_k * sizeof(uint32_t));
    float *weights = take((size_t)n_tokens * routing.top_k * sizeof(float));
    void *packed = malloc(n_tokens * expertd_mx_row_bytes(hidden));
    expertd_mx_call call = {n_tokens, packed, .output = values, .output_type = EXPERTD_MX_F32};

    routing.experts = experts;
    routing.weights = weights;
    call.workspace_bytes =
        expertd_mx_layer_workspace(engine, checkpoint, routing.layer, routing.top_k, n_tokens);
    call.workspace = malloc(call.workspace_bytes + 1);
    check(expertd_mx_quantize(values, n_tokens, hidden, packed), expertd_mx_error);
    for (unsigned long repeats = strtoul(argv[5], NULL, 10); repeats > 0; repeats--) {
        if (closing)
            replace_descriptors();
        check(expertd_mx_layer(engine, checkpoint, model, &routing, &call), expertd_mx_error);
        expertd_flush(client);
        fwrite(call.output, size, 1, stdout);
    }
    free(values);
    free(experts);
    free(weights);
    free(packed);
    free(call.workspace);
    expertd_disconnect(client);
    expertd_mx_engine_free(engine);
    expertd_mx_checkpoint_close(checkpoint);
    for (int fd = 3; closing && fd < MOST_DESCRIPTORS; fd++)
        if (fcntl(fd, F_GETFD) < 0)
            abort();
    return 0;
}
