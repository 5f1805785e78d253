/* One catalog that clients on several threads share. They have no daemon, and so read the file themselves. */
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <string.h>
#include <unistd.h>

#include "client/lib/include/expertd.h"
#include "tests/support/unit.h"

#define N_GROUPS 2000
#define N_THREADS 4
#define SLICE_BYTES 8

static char bytes[N_GROUPS * SLICE_BYTES];
static pthread_barrier_t start;

/* Every other group repeats the one before it, which the first opening has to merge. */
static uint64_t offset_of(uint32_t group) {
    return (uint64_t)group / 2 * SLICE_BYTES;
}

static void stay_silent(const char *text, void *userdata) {}

/* Returns its argument if every slice was right. */
static void *open_and_read(void *catalog) {
    expertd_client *client = NULL;
    expertd_model *model = NULL;
    bool is_right = expertd_connect("/nonexistent", EXPERTD_OPTIONAL, &client) == 0;

    expertd_on_notice(client, stay_silent, NULL);
    pthread_barrier_wait(&start);
    is_right = is_right && expertd_open(client, catalog, &model) == 0;
    for (uint32_t group = 0; is_right && group < N_GROUPS; group++) {
        expertd_request request = {.group = group, .experts = &(uint32_t){0}, .n_experts = 1};
        expertd_slice slice;

        is_right = expertd_acquire(model, &request) == 0 && expertd_wait(model, &slice) == 1 &&
                   memcmp(slice.data, bytes + offset_of(group), SLICE_BYTES) == 0 &&
                   expertd_release(model, &slice) == 0;
    }
    expertd_disconnect(client);
    return is_right ? catalog : NULL;
}

static void several_threads_open_one_catalog_at_once(void **state) {
    int fd = open("/proc/self/exe", O_RDONLY | O_CLOEXEC);

    assert_int_equal(read(fd, bytes, sizeof(bytes)), sizeof(bytes));
    pthread_barrier_init(&start, NULL, N_THREADS);
    for (int round = 0; round < 10; round++) {
        expertd_catalog *catalog = NULL;
        pthread_t threads[N_THREADS];
        void *results[N_THREADS];

        assert_int_equal(expertd_catalog_new("shared", &catalog), 0);
        assert_int_equal(expertd_catalog_add_file(catalog, fd), 0);
        for (uint32_t group = 0; group < N_GROUPS; group++) {
            assert_int_equal(expertd_catalog_add_group(catalog, group, 1), group);
            assert_int_equal(
                expertd_catalog_add_part(catalog, "part", &(expertd_extent){offset_of(group), SLICE_BYTES}),
                0);
        }
        for (size_t i = 0; i < N_THREADS; i++)
            assert_int_equal(pthread_create(&threads[i], NULL, open_and_read, catalog), 0);
        for (size_t i = 0; i < N_THREADS; i++)
            pthread_join(threads[i], &results[i]);
        for (size_t i = 0; i < N_THREADS; i++)
            assert_non_null(results[i]);
        expertd_catalog_unref(catalog);
    }
    close(fd);
}

RUN_TESTS(TEST(several_threads_open_one_catalog_at_once))
