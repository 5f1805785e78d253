/* Stands in for the one function of llama.cpp that paging needs and that is in no table. A static build calls
 * its own, which only makes its start slower. */
#include <dlfcn.h>

#include "base/macros.h"
#include "client/llama/load/registry.h"
#include "client/llama/symbols.h"

#define NAME "llama_set_warmup"

typedef void (*SetWarmup)(void *context, bool warmup);

EXPORTED void llama_set_warmup(void *context, bool warmup);

static void take_original(const Library *library, void *ret) {
    if (library_function(library, "llama_model_default_params"))
        *(SetWarmup *)ret = library_function(library, NAME);
}

/* In older builds a warm-up routes to every expert, which would read the whole model. */
void llama_set_warmup(void *context, bool warmup) {
    SetWarmup original = dlsym(RTLD_NEXT, NAME);

    /* A host may have loaded llama.cpp privately. After a tail call, the caller is not even in that library.
     */
    if (!original)
        original = function_beside(__builtin_return_address(0), NAME);
    if (!original || original == llama_set_warmup)
        libraries_visit(NAME, take_original, &original);
    if (original && original != llama_set_warmup)
        original(context, warmup && registry_is_empty());
}
