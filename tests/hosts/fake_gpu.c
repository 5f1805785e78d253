/* Preloaded into llama.cpp, to disguise every Vulkan device:
 *
 *     GPU_INTEGRATED   it is an integrated GPU
 *     VRAM_MIB         it has so much memory
 *     VRAM_FREE_MIB    of which so much is free, and otherwise all
 *     GPU_LOG          each use that would make a context under CUDA is written to this file */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"

enum { TYPE_INTEGRATED_GPU = 1, N_HEAPS = 16 };

typedef struct {
    uint32_t api_version, driver_version, vendor, device, type;
} Properties;

typedef struct {
    uint32_t structure_type;
    void *next;
    Properties properties;
} Properties2;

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

static void (*get_properties)(void *device, Properties *);
static void (*get_properties2)(void *device, Properties2 *);
static void (*get_memory)(void *device, MemoryProperties *);
static int (*create_device)(void *device, const void *, const void *, void *);

static void log_use(const char *use) {
    FILE *log = getenv("GPU_LOG") ? fopen(getenv("GPU_LOG"), "ae") : NULL;

    if (log) {
        fprintf(log, "%s\n", use);
        fclose(log);
    }
}

static void disguise(void *device, Properties *properties) {
    get_properties(device, properties);
    properties->type = getenv("GPU_INTEGRATED") ? TYPE_INTEGRATED_GPU : properties->type;
}

static void disguise2(void *device, Properties2 *properties) {
    get_properties2(device, properties);
    properties->properties.type =
        getenv("GPU_INTEGRATED") ? TYPE_INTEGRATED_GPU : properties->properties.type;
}

static void resize(void *device, MemoryProperties *memory) {
    const char *size = getenv("VRAM_MIB"), *free = getenv("VRAM_FREE_MIB");

    log_use("memory");
    get_memory(device, memory);
    for (uint32_t i = 0; size && i < memory->n_heaps; i++) {
        memory->heaps[i].size = strtoull(size, NULL, 10) * MIB;
        if (memory->budget) {
            memory->budget->budgets[i] = strtoull(free ? free : size, NULL, 10) * MIB;
            memory->budget->usages[i] = 0;
        }
    }
}

static int create(void *device, const void *options, const void *allocator, void *ret) {
    log_use("device");
    return create_device(device, options, allocator, ret);
}

EXPORTED void *vkGetInstanceProcAddr(void *instance, const char *name);

void *vkGetInstanceProcAddr(void *instance, const char *name) {
    static const struct {
        const char *name;
        void *original, *hook;
    } hooks[] = {{"vkGetPhysicalDeviceProperties", &get_properties, disguise},
                 {"vkGetPhysicalDeviceProperties2", &get_properties2, disguise2},
                 {"vkGetPhysicalDeviceMemoryProperties2", &get_memory, resize},
                 {"vkCreateDevice", &create_device, create}};
    void *(*original)(void *, const char *) =
        dlsym(dlopen("libvulkan.so.1", RTLD_LAZY | RTLD_NOLOAD), __func__);
    void *function = original(instance, name);

    for (size_t i = 0; function && i < N_ELEMENTS(hooks); i++)
        if (strcmp(name, hooks[i].name) == 0) {
            memcpy(hooks[i].original, &function, sizeof(function));
            return hooks[i].hook;
        }
    return function;
}
