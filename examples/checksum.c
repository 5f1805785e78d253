/* Sums the bytes of some experts of a model's first layer, served from expertd's arena.
 *
 *     cc checksum.c $(pkg-config --cflags --libs expertd) -o checksum
 *     ./checksum model.gguf 0 5 7 */
#include <errno.h>
#include <expertd.h>
#include <stdio.h>
#include <stdlib.h>

#define MOST_EXPERTS 64

static int sum_part(expertd_model *model, const expertd_catalog *catalog) {
    expertd_slice slice;
    int r;

    while ((r = expertd_wait(model, &slice)) > 0) {
        unsigned long sum = 0;

        for (size_t i = 0; i < slice.size; i++)
            sum += ((const unsigned char *)slice.data)[i];
        r = expertd_release(model, &slice);
        /* A stale slice was overwritten meanwhile, and will be handed out again. */
        if (r == -ESTALE)
            continue;
        if (r < 0)
            return r;
        printf("%s %u %lu\n", expertd_catalog_part_name(catalog, 0, slice.part), slice.expert, sum);
    }
    return r;
}

int main(int argc, char **argv) {
    uint32_t experts[MOST_EXPERTS];
    expertd_request request = {.group = 0, .experts = experts};
    expertd_catalog *catalog = NULL;
    expertd_client *client = NULL;
    expertd_model *model = NULL;

    if (argc < 3 || argc > 2 + MOST_EXPERTS) {
        fprintf(stderr, "Usage: %s MODEL.gguf EXPERT...\n", argv[0]);
        return 2;
    }
    for (int i = 2; i < argc; i++)
        experts[request.n_experts++] = (uint32_t)strtoul(argv[i], NULL, 10);

    int r = expertd_catalog_from_gguf(argv[1], &catalog);
    if (r == 0)
        r = expertd_connect(NULL, 0, &client);
    if (r == 0)
        r = expertd_open(client, catalog, &model);
    if (r == 0)
        r = expertd_acquire(model, &request);
    for (uint32_t part = 0; r == 0 && part < expertd_catalog_n_parts(catalog, 0); part++)
        r = sum_part(model, catalog);
    if (r == 0)
        r = expertd_catalog_check(catalog);
    if (r < 0)
        fprintf(stderr, "%s\n", expertd_error());
    expertd_disconnect(client);
    expertd_catalog_unref(catalog);
    return r < 0;
}
