/* Stands in for libc's calls that open streams. Every build opens its model with one of them, after it has
 * loaded its backends and before it chooses buffers for the weights. That is the moment to attach. */
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "client/llama/attach/discovery.h"
#include "client/llama/model/loading.h"
#include "client/llama/saver.h"

#define CALLER __builtin_return_address(0)

/* Returns false if the model must not be loaded. */
static bool admit(int fd, const char *mode, const void *caller) {
    int saved_errno = errno;
    bool is_admitted = true;

    if (mode[0] == 'r' && strchr(mode, 'b') && loading_is_gguf(fd)) {
        int r = discovery_attach(caller);

        is_admitted = r == -ENODEV || loading_note_opening(fd, r);
        saver_note_file(fd);
    }
    errno = is_admitted ? saved_errno : ENOTSUP;
    return is_admitted;
}

/* Each is looked up only once, because dlsym() forgets an error that the host may be about to ask for. */
static void *original_of(const char *name, _Atomic(void *) *known) {
    if (!*known)
        *known = dlsym(RTLD_NEXT, name);
    return *known;
}

static FILE *open_stream(FILE *(*original)(const char *, const char *), const char *path, const char *mode,
                         const void *caller) {
    FILE *stream = original(path, mode);

    if (!stream || admit(fileno(stream), mode, caller))
        return stream;
    fclose(stream);
    errno = ENOTSUP;
    return NULL;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's are reserved names. */

EXPORTED FILE *fopen64(const char *path, const char *mode) {
    static _Atomic(void *) known;

    return open_stream(original_of("fopen64", &known), path, mode, CALLER);
}

/* Meson's large-file setting would rename it to fopen64. */
EXPORTED FILE *fopen_by_its_own_name(const char *, const char *) __asm__("fopen");
FILE *fopen_by_its_own_name(const char *path, const char *mode) {
    static _Atomic(void *) known;

    return open_stream(original_of("fopen", &known), path, mode, CALLER);
}

EXPORTED FILE *fdopen(int fd, const char *mode) {
    static _Atomic(void *) known;
    FILE *(*original)(int, const char *) = original_of("fdopen", &known);

    return admit(fd, mode, CALLER) ? original(fd, mode) : NULL;
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
