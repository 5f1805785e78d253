/* Stands in for the functions of llama.cpp that expertd needs and that are in no table. A static build calls
 * its own, which only makes its start slower. */
#include <dlfcn.h>
#include <stdlib.h>

#include "base/macros.h"
#include "client/flags/tuned_command.h"
#include "client/llama/model/registry.h"
#include "client/llama/saver.h"
#include "client/llama/symbols.h"

EXPORTED void ggml_backend_dev_memory(void *device, size_t *free, size_t *total);
EXPORTED void llama_set_warmup(void *context, bool warmup);
EXPORTED int32_t llama_tokenize(const void *vocabulary, const char *text, int32_t length, int32_t *tokens,
                                int32_t most_tokens, bool adds_special, bool parses_special);

typedef struct {
    const char *name;
    void *original;
} OriginalSearch;

static void take_original(const Library *library, void *argument) {
    OriginalSearch *search = argument;

    if (library_function(library, "ggml_init"))
        search->original = library_function(library, search->name);
}

static void *original_of(const char *name, const void *hook, const void *caller) {
    OriginalSearch search = {name, dlsym(RTLD_NEXT, name)};

    /* A host may have loaded llama.cpp privately. After a tail call, the caller is not even in it. */
    if (!search.original)
        search.original = function_beside(caller, name);
    if (!search.original || search.original == hook)
        libraries_visit(name, take_original, &search);
    return search.original == hook ? NULL : search.original;
}

/* In older builds a warm-up routes to every expert, which would read the whole model. */
void llama_set_warmup(void *context, bool warmup) {
    __typeof__(&llama_set_warmup) original =
        original_of(__func__, llama_set_warmup, __builtin_return_address(0));

    if (original)
        original(context, warmup && registry_is_empty());
}

/* A request that has started or woken a server is there before any other can be. Its text is turned into
 * tokens before it is given a slot, so that is where it waits for kept prompts. */
int32_t llama_tokenize(const void *vocabulary, const char *text, int32_t length, int32_t *tokens,
                       int32_t most_tokens, bool adds_special, bool parses_special) {
    __typeof__(&llama_tokenize) original = original_of(__func__, llama_tokenize, __builtin_return_address(0));

    saver_await_slots();
    return original ? original(vocabulary, text, length, tokens, most_tokens, adds_special, parses_special)
                    : INT32_MIN;
}

/* Asking a CUDA device for its memory makes a context on it. So while the program lists its devices for the
 * choice of flags, those that -dev does not name are not asked. */
void ggml_backend_dev_memory(void *device, size_t *free, size_t *total) {
    __typeof__(&ggml_backend_dev_memory) original =
        original_of(__func__, ggml_backend_dev_memory, __builtin_return_address(0));
    const char *listed = getenv(LISTED_DEVICES);
    const char *(*name_of)(void *) = listed ? function_beside(original, "ggml_backend_dev_name") : NULL;

    *free = *total = 0;
    if (original && (!name_of || strstr(listed, name_of(device))))
        original(device, free, total);
}
