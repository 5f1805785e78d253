/* A whole engine in miniature: it lists a model of its own format, and runs tokens through it.
 *
 *     cc engine.c $(pkg-config --cflags --libs expertd) -o engine
 *     expertctl run --arena 16M -- ./engine FILE [TOKENS]
 *
 * Any file will do as the model. It is cut into layers, experts and matrices of one size, and a "matrix
 * product" is a checksum. The result does not depend on the arena, or on whether there is a daemon. */
#include <errno.h>
#include <expertd.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LAYERS = 4, EXPERTS = 32, PARTS = 3, TOP_K = 2 };

/* Says where each matrix lies. A real engine reads this from its file's header. */
static int list_slices(expertd_catalog *catalog, int fd, uint64_t file_size) {
    uint64_t length = file_size / LAYERS / EXPERTS / PARTS, offset = 0;
    int r = expertd_catalog_add_file(catalog, fd);

    for (uint32_t layer = 0; r >= 0 && layer < LAYERS; layer++) {
        r = expertd_catalog_add_group(catalog, layer, EXPERTS);
        for (uint32_t part = 0; r >= 0 && part < PARTS; part++) {
            expertd_extent extents[EXPERTS];

            for (uint32_t expert = 0; expert < EXPERTS; expert++, offset += length)
                extents[expert] = (expertd_extent){.offset = offset, .length = length, .file = 0};
            r = expertd_catalog_add_part(catalog, (const char *[]){"gate", "up", "down"}[part], extents);
        }
    }
    return r < 0 ? r : 0;
}

/* This router looks only at the token, so its next choice is certain. A real one's would be a guess. */
static expertd_request route(uint32_t token, uint32_t layer, uint32_t experts[TOP_K]) {
    for (uint32_t i = 0; i < TOP_K; i++)
        experts[i] = (token * token + 5 * layer + 7 * i) % EXPERTS;
    return (expertd_request){.group = layer, .n_experts = TOP_K, .experts = experts};
}

static uint64_t multiply(const expertd_slice *matrix, uint64_t input) {
    for (size_t i = 0; i < matrix->size; i++)
        input = 31 * input + ((const uint8_t *)matrix->data)[i];
    return input;
}

static int run_layer(expertd_model *model, uint32_t token, uint32_t layer, uint64_t *state) {
    uint32_t experts[TOP_K], next_experts[TOP_K];
    expertd_request request = route(token, layer, experts), next = route(token, layer + 1, next_experts);
    uint64_t results[PARTS][TOP_K] = {0};
    expertd_slice slice;
    int r = expertd_acquire(model, &request);

    if (r == 0 && layer + 1 < LAYERS)
        r = expertd_prefetch(model, &next, NULL);
    for (uint32_t part = 0; r == 0 && part < PARTS; part++)
        while ((r = expertd_wait(model, &slice)) > 0) {
            /* A slice that was overwritten in use comes again, so this must write and not add. */
            results[part][slice.index] = multiply(&slice, part ? results[part - 1][slice.index] : *state);
            r = expertd_release(model, &slice);
            if (r < 0 && r != -ESTALE)
                return r;
        }
    /* Slices arrive in any order. Mixing in the router's order keeps the result the same. */
    for (uint32_t i = 0; r == 0 && i < TOP_K; i++)
        *state = 31 * *state + results[PARTS - 1][i];
    return r;
}

static int generate(expertd_client *client, expertd_catalog *catalog, uint32_t n_tokens) {
    expertd_model *model = NULL;
    uint64_t state = 0;
    int r = expertd_open(client, catalog, &model);

    for (uint32_t token = 0; r == 0 && token < n_tokens; token++) {
        for (uint32_t layer = 0; r == 0 && layer < LAYERS; layer++)
            r = run_layer(model, token, layer, &state);
        /* If the file has changed, the token may have mixed old weights with new. */
        if (r == 0)
            r = expertd_catalog_check(catalog);
        expertd_flush(client);
    }
    if (r == 0)
        printf("%" PRIu32 " tokens, checksum %016" PRIx64 "\n", n_tokens, state);
    return r;
}

int main(int argc, char **argv) {
    expertd_catalog *catalog = NULL;
    expertd_client *client = NULL;
    struct stat status;

    if (argc < 2 || argc > 3) {
        fprintf(stderr, "Usage: %s FILE [TOKENS]\n", argv[0]);
        return 2;
    }

    int fd = open(argv[1], O_RDONLY | O_CLOEXEC);
    if (fd < 0 || fstat(fd, &status) < 0) {
        perror(argv[1]);
        return 1;
    }

    const char *slash = strrchr(argv[1], '/');
    int r = expertd_catalog_new(slash ? slash + 1 : argv[1], &catalog);
    if (r == 0)
        r = list_slices(catalog, fd, (uint64_t)status.st_size);
    close(fd);
    if (r == 0)
        r = expertd_connect(NULL, EXPERTD_OPTIONAL, &client);
    if (r == 0)
        r = generate(client, catalog, argc == 3 ? (uint32_t)strtoul(argv[2], NULL, 10) : 100);
    if (r < 0)
        fprintf(stderr, "%s\n", expertd_error());
    expertd_disconnect(client);
    expertd_catalog_unref(catalog);
    return r < 0;
}
