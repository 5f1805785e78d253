/* A client of libexpertd that compares every slice it accepts with the file, and prints its counters as JSON.
 *
 *     verifier FILE [--layout GROUPS,EXPERTS,PARTS,BYTES] [--steps N | --seconds N | --script FILE] ...
 *
 * FILE is a GGUF model, or with --layout any file, cut into slices from its second byte on.
 * A script has a routing decision on each line: TOKENS GROUP EXPERT... Otherwise decisions are random.
 * A token ends with the last group. */
#include <errno.h>
#include <expertd.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/options.h"
#include "tests/support/random.h"

#define MOST_EXPERTS 1024
#define EXIT_WRONG_BYTES 3

enum {
    LAYOUT,
    STEPS,
    SECONDS,
    SCRIPT,
    SEED,
    TOP_K,
    STOP_HOLDING,
    STOPS,
    LINGER,
    UNCHECKED,
    STAY,
    ECHO,
    VISITS,
    NAME,
    N_OPTIONS
};

static Option options[N_OPTIONS] = {
    {"layout", true}, {"steps", true}, {"seconds", true}, {"script", true},
    {"seed", true},   {"top-k", true}, {"stop-holding"}, /* stop itself while it holds its first slice */
    {"stops", true},                                     /* do that for each of its first N slices */
    {"linger", true}, /* microseconds between taking a slice and reading it */
    {"unchecked"},    /* compare nothing, so as to leave the page cache alone */
    {"stay"},         /* at the end, stay connected until standard input closes */
    {"echo"},         /* print the counters after each line of the script */
    {"visits", true}, /* list each group of the layout so many times */
    {"name", true},   /* of the layout's model */
};

static expertd_catalog *catalog;
static expertd_client *client;
static expertd_model *model;
static int file;
static uint64_t n_accepted, n_steps, n_taken;

static int check(int result) {
    if (result < 0) {
        fprintf(stderr, "verifier: %s\n", expertd_error());
        _exit(EXIT_FAILURE);
    }
    return result;
}

static uint64_t number(int option, uint64_t otherwise) {
    return options[option].value ? strtoull(options[option].value, NULL, 10) : otherwise;
}

static void lay_out(const char *path) {
    uint64_t n[4];
    char *text = (char *)options[LAYOUT].value;

    for (size_t i = 0; i < 4; i++)
        n[i] = strtoull(text + (i > 0), &text, 10);

    expertd_extent *extents = calloc(n[1], sizeof(*extents));
    check(expertd_catalog_new(options[NAME].value ? options[NAME].value : path, &catalog));
    check(expertd_catalog_add_file(catalog, file));
    for (uint32_t group = 0; group < n[0] * number(VISITS, 1); group++) {
        uint64_t offset = 1 + group % n[0] * n[1] * n[2] * n[3];

        check(expertd_catalog_add_group(catalog, group, (uint32_t)n[1]));
        for (uint32_t part = 0; part < n[2]; part++) {
            for (size_t expert = 0; expert < n[1]; expert++, offset += n[3])
                extents[expert] = (expertd_extent){offset, n[3], 0};
            check(expertd_catalog_add_part(catalog, "part", extents));
        }
    }
    free(extents);
}

static bool equals_file(uint32_t group, const expertd_slice *slice) {
    uint64_t offset = expertd_catalog_extents(catalog, group, slice->part)[slice->expert].offset;
    char *expected = malloc(slice->size);
    bool equal = expected && pread(file, expected, slice->size, (off_t)offset) == (ssize_t)slice->size &&
                 memcmp(expected, slice->data, slice->size) == 0;

    free(expected);
    return equal;
}

static void perform(const expertd_request *request) {
    expertd_slice slice;

    check(expertd_acquire(model, request));
    for (uint32_t part = 0; part < expertd_catalog_n_parts(catalog, request->group); part++)
        while (check(expertd_wait(model, &slice))) {
            if (n_taken++ < number(STOPS, options[STOP_HOLDING].value != NULL))
                raise(SIGSTOP);
            if (options[LINGER].value)
                usleep((useconds_t)number(LINGER, 0));

            bool right = options[UNCHECKED].value || equals_file(request->group, &slice);
            int r = expertd_release(model, &slice);
            if (r == -ESTALE)
                continue;
            check(r);
            n_accepted++;
            if (!right) {
                fprintf(stderr, "verifier: accepted wrong bytes of expert %u\n", slice.expert);
                _exit(EXIT_WRONG_BYTES);
            }
        }
    if (request->group + 1 == expertd_catalog_n_groups(catalog))
        expertd_flush(client);
    n_steps++;
}

static void print_counters(void) {
    static const char *const names[] = {"hits",     "misses",        "bytes_read",
                                        "stall_ns", "private_reads", "retries"};

    printf("{\"accepted\": %" PRIu64 ", \"steps\": %" PRIu64, n_accepted, n_steps);
    for (expertd_counter i = EXPERTD_HITS; i <= EXPERTD_RETRIES; i++)
        printf(", \"%s\": %" PRIu64, names[i], expertd_get_counter(client, i));
    puts("}");
    fflush(stdout);
}

static void follow_script(FILE *script) {
    uint32_t experts[MOST_EXPERTS];
    char line[8 * MOST_EXPERTS], *at;

    while (fgets(line, sizeof(line), script)) {
        expertd_request request = {.experts = experts, .n_tokens = (uint32_t)strtoul(line, &at, 10)};

        request.group = (uint32_t)strtoul(at, &at, 10);
        while (*at == ' ' && request.n_experts < MOST_EXPERTS)
            experts[request.n_experts++] = (uint32_t)strtoul(at, &at, 10);
        perform(&request);
        if (options[ECHO].value)
            print_counters();
    }
    fclose(script);
}

static void improvise(void) {
    uint64_t seed = number(SEED, 1), end = now_ns() + number(SECONDS, 0) * SECOND;
    uint32_t experts[MOST_EXPERTS];

    while (n_steps < number(STEPS, 0) || now_ns() < end) {
        expertd_request request = {(uint32_t)(n_steps % expertd_catalog_n_groups(catalog)),
                                   .experts = experts};
        uint32_t n_all = expertd_catalog_n_experts(catalog, request.group),
                 wanted = (uint32_t)number(TOP_K, 4);

        for (uint32_t expert = 0; expert < n_all; expert++)
            if (random_below(&seed, n_all - expert) < wanted - request.n_experts)
                experts[request.n_experts++] = expert;
        perform(&request);
    }
}

int main(int argc, char **argv) {
    int first = options_parse_all(argc, argv, options, N_OPTIONS, 1);

    if (first < 0 || (file = open(argv[first], O_RDONLY | O_CLOEXEC)) < 0)
        return EXIT_USAGE;
    if (options[LAYOUT].value)
        lay_out(argv[first]);
    else
        check(expertd_catalog_from_gguf(argv[first], &catalog));
    check(expertd_connect(NULL, EXPERTD_OPTIONAL, &client));
    check(expertd_open(client, catalog, &model));

    FILE *script = options[SCRIPT].value ? fopen(options[SCRIPT].value, "re") : NULL;
    if (script)
        follow_script(script);
    else
        improvise();
    expertd_flush(client);
    if (!options[STAY].value)
        expertd_close(model);
    print_counters();
    while (options[STAY].value && getchar() != EOF)
        continue;
    expertd_disconnect(client);
    expertd_catalog_unref(catalog);
    return 0;
}
