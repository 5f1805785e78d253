/* A software GPU copies too promptly to show a segment that is reused early. This device reads each source as
 * late as ggml allows. */
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "client/llama/upload/staging.h"
#include "tests/support/unit.h"

#define TENSOR_BYTES (80 * MIB)
#define UNTOUCHED 0x55
#define MOST_TRANSFERS 1024

static struct {
    struct {
        char *to;
        const void *from;
        size_t size;
    } transfers[MOST_TRANSFERS];
    size_t n_queued, n_done, n_synchronisations, staging_bytes;
    bool has_events;
} device;

static void finish_transfers(size_t n) {
    for (; device.n_done < n; device.n_done++)
        memcpy(device.transfers[device.n_done].to, device.transfers[device.n_done].from,
               device.transfers[device.n_done].size);
}

static void set_async(void *backend, Tensor *to, const void *data, size_t offset, size_t size) {
    assert_true(device.n_queued < MOST_TRANSFERS);
    device.transfers[device.n_queued].to = (char *)to->data + offset;
    device.transfers[device.n_queued].from = data;
    device.transfers[device.n_queued++].size = size;
}

static void set(Tensor *to, const void *data, size_t offset, size_t size) {
    memcpy((char *)to->data + offset, data, size);
}

static void synchronize(void *backend) {
    finish_transfers(device.n_queued);
    device.n_synchronisations++;
}

static void *event_new(void *unused) {
    return device.has_events ? calloc(1, sizeof(size_t)) : NULL;
}

static void event_record(void *event, void *backend) {
    *(size_t *)event = device.n_queued;
}

static void event_synchronize(void *event) {
    finish_transfers(*(size_t *)event);
}

static void *buffer_new(void *type, size_t size) {
    device.staging_bytes += size;
    return malloc(size);
}

static void *identity(void *object) {
    return object;
}

static const Ggml ggml = {
    .device_host_buffer_type = identity,
    .transfer = {.set = set,
                 .buffer_new = buffer_new,
                 .buffer_base = identity,
                 .buffer_free = free,
                 .event_new = event_new,
                 .event_record = event_record,
                 .event_synchronize = event_synchronize,
                 .event_free = free},
};

/* A byte of 0 stands for a slice that went stale. */
static bool is_intact(const void *userdata, const void *owner) {
    return *(const char *)owner;
}

/* Some transfers are tiny, so that the list of chunks fills before the segment does. */
static void check_uploads(Gpu gpu, bool has_events) {
    static const char stale = 0, whole = 1;
    Tensor tensor = {.data = malloc(TENSOR_BYTES)};
    char *source = malloc(TENSOR_BYTES), *expected = malloc(TENSOR_BYTES);
    Staging staging = {gpu, is_intact, NULL, 3};
    uint64_t seed = 1;

    memset(&device, 0, sizeof(device));
    device.has_events = has_events;
    memset(tensor.data, UNTOUCHED, TENSOR_BYTES);
    memset(expected, UNTOUCHED, TENSOR_BYTES);
    for (size_t at = 0; at < TENSOR_BYTES; at++)
        source[at] = (char)(at + at / 251 + at / MIB);
    assert_int_equal(staging_prepare(&staging), 0);
    for (size_t at = 0, size, n = 0; at < TENSOR_BYTES; at += size, n++) {
        uint32_t kind = random_below(&seed, 5);

        size = 1 + random_below(&seed, n < 2 * MOST_CHUNKS ? KIB : 3 * MIB);
        size = MIN(size, TENSOR_BYTES - at);
        if (kind == 0) {
            staging_add(&staging, (GpuWrite){source + at, &tensor, at, size, &stale});
        } else if (kind == 1) {
            staging_add(&staging, (GpuWrite){NULL, &tensor, at, size});
            memset(expected + at, 0, size);
        } else {
            staging_add(&staging, (GpuWrite){source + at, &tensor, at, size, &whole});
            memcpy(expected + at, source + at, size);
        }
    }
    staging_send(&staging);
    staging_deinit(&staging);
    assert_int_equal(memcmp(tensor.data, expected, TENSOR_BYTES), 0);
    assert_in_range(device.staging_bytes, 1, TENSOR_BYTES / 2);
    free(tensor.data);
    free(source);
    free(expected);
}

static void a_device_with_events_is_never_drained(void **state) {
    check_uploads((Gpu){&ggml, &device, NULL, set_async, synchronize}, true);
    assert_int_equal(device.n_synchronisations, 1);
}

static void a_device_without_events_is_synchronised(void **state) {
    check_uploads((Gpu){&ggml, &device, NULL, set_async, synchronize}, false);
}

static void a_device_that_copies_at_once(void **state) {
    check_uploads((Gpu){&ggml, &device}, false);
}

RUN_TESTS(TEST(a_device_with_events_is_never_drained), TEST(a_device_without_events_is_synchronised),
          TEST(a_device_that_copies_at_once))
