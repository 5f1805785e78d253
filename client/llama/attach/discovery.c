#include "client/llama/attach/discovery.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"
#include "client/llama/attach/devices.h"

#define REGISTRY_FUNCTION "ggml_backend_dev_count"
#define MODULE_FUNCTION "ggml_backend_init"
/* This is in every ggml since mid-2024, so it shows one that has no symbols. */
#define GGML_TEXT "GGML_ASSERT(%s) failed"

typedef struct {
    bool attaches; /* Otherwise it only looks. */
    bool has_succeeded;
    int error; /* This and `cause` are of the last failure. */
    char cause[sizeof(((BuildReport *)0)->reason)];
} Discovery;

static void note_result(Discovery *discovery, int r) {
    discovery->has_succeeded |= r == 0;
    if (r == 0)
        return;
    discovery->error = r;
    snprintf(discovery->cause, sizeof(discovery->cause), "%s", error_text());
}

/* `list` is NULL for ggml's registry, whose functions take no such argument. */
typedef struct {
    void *list;
    size_t (*count)(void);
    void *(*get)(size_t);
    size_t (*count_in)(void *list);
    void *(*get_in)(void *list, size_t);
} Devices;

static void *device_at(const Devices *devices, size_t i) {
    return devices->list ? devices->get_in(devices->list, i) : devices->get(i);
}

static int attach_devices(Ggml *ggml, const Devices *devices) {
    size_t n = devices->list ? devices->count_in(devices->list) : devices->count();
    int r = 0;

    for (size_t i = 0; i < n; i++)
        if (ggml->device_type(device_at(devices, i)) == DEVICE_CPU)
            device_learn_props(ggml, device_at(devices, i));
    for (size_t i = 0; r == 0 && i < n; i++)
        r = device_attach(ggml, device_at(devices, i));
    return r;
}

static int learn(Ggml *ggml, const Library *library) {
    int r = ggml_learn(ggml, library);

    if (r == -ENOENT && !library->handle)
        return fail(ENOTSUP, "this llama.cpp is linked statically, and %s; " STATIC_BUILD_REMEDY,
                    error_text());
    if (r < 0)
        return fail(ENOTSUP, "this llama.cpp is too old, too new or a fork: %s; " MAINLINE_REMEDY,
                    error_text());
    if (!library->handle)
        ggml->traits_of = library_function(library, TRAITS_FUNCTION);
    return 0;
}

static void use_registry(const Library *library, void *argument) {
    Devices devices = {.count = library_function(library, REGISTRY_FUNCTION),
                       .get = library_function(library, "ggml_backend_dev_get")};
    Discovery *discovery = argument;
    Ggml ggml;
    int r = learn(&ggml, library);

    if (r == 0 && (!devices.count || !devices.get))
        r = fail(ENOTSUP, "this llama.cpp has no list of its devices; " MAINLINE_REMEDY);
    note_result(discovery, r == 0 && discovery->attaches ? attach_devices(&ggml, &devices) : r);
}

/* A program without symbols may still load its backends as libraries, with a second libggml-base. */
static void use_module(const Library *library, void *argument) {
    void *(*start)(void) = library_function(library, MODULE_FUNCTION);
    Devices devices = {.count_in = library_function(library, "ggml_backend_reg_dev_count"),
                       .get_in = library_function(library, "ggml_backend_reg_dev_get")};
    Ggml ggml;
    int r = learn(&ggml, library);

    if (r == 0 && !(devices.count_in && devices.get_in && (devices.list = start())))
        return;
    note_result(argument, r == 0 ? attach_devices(&ggml, &devices) : r);
}

static int lacks_devices(void) {
    return fail(
        ENOTSUP,
        "this build has no device interface, as in ik_llama.cpp and other old forks; " MAINLINE_REMEDY);
}

static void use_executable(Discovery *discovery, const Library *executable) {
    if (library_function(executable, REGISTRY_FUNCTION))
        use_registry(executable, discovery);
    else if (library_function(executable, "ggml_init") &&
             library_function(executable, "ggml_tensor_overhead"))
        note_result(discovery, lacks_devices());
    else
        note_result(discovery,
                    fail(ENOTSUP, "this llama.cpp is linked statically, and its functions' symbols "
                                  "are gone; " STATIC_BUILD_REMEDY));
}

static void note_features(const Library *library, void *report) {
    void *function = library_function(library, "llama_load_mode_name");
    void *defaults = library_function(library, "llama_model_default_params");

    ((BuildReport *)report)->is_llama = defaults;
    ((BuildReport *)report)->limits_outputs = defaults && object_has_text(defaults, "n_outputs_max");
    ((BuildReport *)report)->has_load_modes = function && object_has_text(function, "mmap+mlock");
}

/* `report` may be NULL. */
static int search_process(Discovery *discovery, const void *caller, BuildReport *report) {
    Library executable = {0};

    libraries_visit(REGISTRY_FUNCTION, use_registry, discovery);
    if (!discovery->has_succeeded && !discovery->error && object_has_text(NULL, GGML_TEXT)) {
        if (library_open_executable(&executable) == 0)
            use_executable(discovery, &executable);
        else
            note_result(discovery,
                        fail(ENOTSUP, "this llama.cpp is linked statically, and %s; " STATIC_BUILD_REMEDY,
                             error_text()));
        if (report)
            note_features(&executable, report);
        library_close(&executable);
    }
    if (!discovery->has_succeeded && discovery->attaches)
        libraries_visit(MODULE_FUNCTION, use_module, discovery);

    if (discovery->has_succeeded)
        return 0;
    /* This comes first, because a program that asserts with ggml's macro looks like a static one. */
    if (libraries_visit("ggml_init", NULL, NULL) && !libraries_visit("ggml_backend_dev_init", NULL, NULL))
        return lacks_devices();
    if (discovery->error)
        return fail(-discovery->error, "%s", discovery->cause);
    if (caller && object_has_text(caller, GGML_TEXT) && !function_beside(caller, "ggml_init"))
        return fail(
            ENOTSUP,
            "this llama.cpp lies in a library that hides its symbols; build it with BUILD_SHARED_LIBS=ON");
    return fail(ENODEV, "no llama.cpp is loaded");
}

int discovery_attach(const void *caller) {
    return search_process(&(Discovery){.attaches = true}, caller, NULL);
}

BuildReport discovery_report(void) {
    BuildReport report = {0};
    int r = search_process(&(Discovery){0}, NULL, &report);

    libraries_visit("llama_model_default_params", note_features, &report);
    report.status = r == 0 ? BUILD_PAGEABLE : r == -ENODEV ? BUILD_ABSENT : BUILD_UNPAGEABLE;
    if (r < 0)
        text_copy_plain(report.reason, sizeof(report.reason), error_text());
    return report;
}
