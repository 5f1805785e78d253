/* Preloaded into Debian's llama.cpp, to give it what other builds of ggml have:
 *
 *     ACCELERATOR   a device like ZenDNN's, which multiplies the experts of large batches where they lie
 *     GRAPH_LOG     a CPU backend that heeds graphs' ids, each of which is written to this file with its size
 */
#include <dlfcn.h>
#include <ggml-backend.h>
#include <ggml-cpu.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"

/* ggml installs no header for these. */
enum { GET_NAME = 0, GET_TYPE = 3, INIT_BACKEND = 5, SUPPORTS_OP = 9, DEVICE_WORDS = 17, GRAPH_ID = 11 };

static void *device[DEVICE_WORDS], *cpu;
static void **(*init_cpu_backend)(void *device, const char *parameters);

static const char *get_name(void *self) {
    return "Accelerator";
}

static enum ggml_backend_dev_type get_type(void *self) {
    return GGML_BACKEND_DEVICE_TYPE_ACCEL;
}

static bool supports_op(void *self, const struct ggml_tensor *node) {
    return node->op == GGML_OP_MUL_MAT_ID && node->ne[2] > 128;
}

static void *init_backend(void *self, const char *parameters) {
    void **backend = init_cpu_backend(cpu, parameters), **word = backend;

    while (*word != cpu)
        word++;
    *word = device;
    return backend;
}

EXPORTED void llama_numa_init(int strategy);

/* llama.cpp's programs call this once their backends are loaded. */
void llama_numa_init(int strategy) {
    if (!getenv("ACCELERATOR"))
        return;
    cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    memcpy(device, cpu, sizeof(device));
    init_cpu_backend = device[INIT_BACKEND];
    device[GET_NAME] = get_name;
    device[GET_TYPE] = get_type;
    device[INIT_BACKEND] = init_backend;
    device[SUPPORTS_OP] = supports_op;
    ggml_backend_device_register((ggml_backend_dev_t)device);
}

EXPORTED enum ggml_status ggml_graph_compute(struct ggml_cgraph *graph, struct ggml_cplan *plan) {
    FILE *log = getenv("GRAPH_LOG") ? fopen(getenv("GRAPH_LOG"), "ae") : NULL;
    Dl_info backend;

    if (log) {
        fprintf(log, "%" PRIu64 " %d\n", ((uint64_t *)graph)[GRAPH_ID], ggml_graph_n_nodes(graph));
        fclose(log);
    }
    dladdr(((void **)ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU))[GET_NAME], &backend);

    __typeof__(&ggml_graph_compute) original =
        dlsym(dlopen(backend.dli_fname, RTLD_LAZY | RTLD_NOLOAD), __func__);
    return original(graph, plan);
}
