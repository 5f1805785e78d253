/* Preloaded into llama.cpp, to make every Vulkan device say that it is an integrated GPU. */
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

#include "base/macros.h"

enum { TYPE_INTEGRATED_GPU = 1 };

typedef struct {
    uint32_t api_version, driver_version, vendor, device, type;
} Properties;

typedef struct {
    uint32_t structure_type;
    void *next;
    Properties properties;
} Properties2;

static void (*get_properties)(void *device, Properties *);
static void (*get_properties2)(void *device, Properties2 *);

static void disguise(void *device, Properties *properties) {
    get_properties(device, properties);
    properties->type = TYPE_INTEGRATED_GPU;
}

static void disguise2(void *device, Properties2 *properties) {
    get_properties2(device, properties);
    properties->properties.type = TYPE_INTEGRATED_GPU;
}

EXPORTED void *vkGetInstanceProcAddr(void *instance, const char *name);

void *vkGetInstanceProcAddr(void *instance, const char *name) {
    void *(*original)(void *, const char *) =
        dlsym(dlopen("libvulkan.so.1", RTLD_LAZY | RTLD_NOLOAD), __func__);
    void *function = original(instance, name);

    if (function && strcmp(name, "vkGetPhysicalDeviceProperties") == 0) {
        get_properties = function;
        return disguise;
    }
    if (function && strcmp(name, "vkGetPhysicalDeviceProperties2") == 0) {
        get_properties2 = function;
        return disguise2;
    }
    return function;
}
