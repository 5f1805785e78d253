/* Preloaded into llama.cpp, to make every Vulkan device say that it has $VRAM_MIB of memory, all of it free.
 */
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"

enum { N_HEAPS = 16 };

typedef struct {
    uint32_t structure_type;
    void *next;
    uint64_t budgets[N_HEAPS], usages[N_HEAPS];
} Budget;

typedef struct {
    uint32_t structure_type;
    Budget *budget; /* ggml chains nothing else. */
    uint32_t n_types, types[32][2], n_heaps;
    struct {
        uint64_t size;
        uint32_t flags;
    } heaps[N_HEAPS];
} MemoryProperties;

static void (*get_memory)(void *device, MemoryProperties *);

static void shrink(void *device, MemoryProperties *memory) {
    const char *size = getenv("VRAM_MIB");

    get_memory(device, memory);
    for (uint32_t i = 0; size && i < memory->n_heaps; i++) {
        memory->heaps[i].size = strtoull(size, NULL, 10) * MIB;
        if (memory->budget) {
            memory->budget->budgets[i] = memory->heaps[i].size;
            memory->budget->usages[i] = 0;
        }
    }
}

EXPORTED void *vkGetInstanceProcAddr(void *instance, const char *name);

void *vkGetInstanceProcAddr(void *instance, const char *name) {
    void *(*original)(void *, const char *) =
        dlsym(dlopen("libvulkan.so.1", RTLD_LAZY | RTLD_NOLOAD), __func__);
    void *function = original(instance, name);

    if (!function || strcmp(name, "vkGetPhysicalDeviceMemoryProperties2") != 0)
        return function;
    get_memory = function;
    return shrink;
}
