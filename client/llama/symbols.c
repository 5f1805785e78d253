#include "client/llama/symbols.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "base/array.h"
#include "base/error.h"

typedef struct {
    char **names;
    size_t n, capacity;
} Names;

/* The names are copied, because the loader is locked during the walk and an object may go after it. */
static int add_name(struct dl_phdr_info *object, size_t size, void *argument) {
    Names *list = argument;

    if (RESERVE(list->names, list->capacity, list->n + 1) &&
        (list->names[list->n] = strdup(object->dlpi_name)))
        list->n++;
    return 0;
}

static bool defines(void *handle, const char *name) {
    struct link_map *own, *holder;
    void *function = dlsym(handle, name);
    Dl_info info;

    return function && dlinfo(handle, RTLD_DI_LINKMAP, &own) == 0 &&
           dladdr1(function, &info, (void **)&holder, RTLD_DL_LINKMAP) && holder == own;
}

unsigned libraries_visit(const char *name, void (*visit)(const Library *, void *), void *userdata) {
    unsigned n_found = 0;
    Names list = {0};

    dl_iterate_phdr(add_name, &list);
    for (size_t i = 0; i < list.n; i++) {
        Library library = {.handle = dlopen(*list.names[i] ? list.names[i] : NULL, RTLD_LAZY | RTLD_NOLOAD)};

        if (library.handle && defines(library.handle, name)) {
            n_found++;
            if (visit)
                visit(&library, userdata);
        } else if (library.handle) {
            dlclose(library.handle);
        }
        free(list.names[i]);
    }
    free(list.names);
    /* The host must not take our failed lookups for its own. */
    dlerror();
    return n_found;
}

typedef struct {
    const void *address; /* NULL for the executable, which the loader lists first */
    ElfSegments segments;
    uintptr_t bias;
    const char *name;
} Object;

static bool segment_holds(const ElfW(Phdr) * segment, uintptr_t bias, const void *address) {
    return (uintptr_t)address - bias - segment->p_vaddr < segment->p_memsz;
}

static int match_object(struct dl_phdr_info *candidate, size_t size, void *argument) {
    Object *object = argument;
    bool matches = !object->address;

    for (size_t i = 0; !matches && i < candidate->dlpi_phnum; i++)
        matches = candidate->dlpi_phdr[i].p_type == PT_LOAD &&
                  segment_holds(&candidate->dlpi_phdr[i], candidate->dlpi_addr, object->address);
    if (matches) {
        object->segments = (ElfSegments){candidate->dlpi_phdr, candidate->dlpi_phnum};
        object->bias = candidate->dlpi_addr;
        object->name = candidate->dlpi_name;
    }
    return matches;
}

/* It has no segments if no object lies at the address. */
static Object object_at(const void *address) {
    Object object = {.address = address};

    dl_iterate_phdr(match_object, &object);
    return object;
}

static int read_symbols(Library *library, const char *path, ElfSegments segments) {
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);

    if (fd < 0)
        return fail_errno("its file cannot be read");

    int r = elf_symbols_read(&library->symbols, fd, segments);
    close(fd);
    return r;
}

int library_open_executable(Library *library) {
    Object executable = object_at(NULL);
    /* If the dynamic loader was run as the program, /proc names the loader. */
    bool is_run_by_loader = !getauxval(AT_BASE);

    *library = (Library){.bias = executable.bias};
    return read_symbols(library, is_run_by_loader ? program_invocation_name : "/proc/self/exe",
                        executable.segments);
}

void library_close(Library *library) {
    elf_symbols_deinit(&library->symbols);
}

void *library_function(const Library *library, const char *name) {
    if (library->handle)
        return dlsym(library->handle, name);

    uintptr_t address = elf_symbols_find(&library->symbols, name);
    return address ? (void *)(library->bias + address) : NULL; /* NOLINT(performance-no-int-to-ptr) */
}

void *function_beside(const void *address, const char *name) {
    const char *object = object_at(address).name;
    void *handle = object ? dlopen(*object ? object : NULL, RTLD_LAZY | RTLD_NOLOAD) : NULL;

    return handle ? dlsym(handle, name) : NULL;
}

bool object_has_text(const void *address, const char *text) {
    Object object = object_at(address);

    for (size_t i = 0; i < object.segments.n; i++) {
        const ElfW(Phdr) *segment = &object.segments.headers[i];
        const void *start = (void *)(object.bias + segment->p_vaddr); /* NOLINT(performance-no-int-to-ptr) */

        if (segment->p_type == PT_LOAD && (segment->p_flags & (PF_R | PF_W)) == PF_R &&
            memmem(start, segment->p_filesz, text, strlen(text)))
            return true;
    }
    return false;
}

bool address_is_constant(const void *address) {
    Object object = object_at(address);

    for (size_t i = 0; i < object.segments.n; i++) {
        const ElfW(Phdr) *segment = &object.segments.headers[i];
        bool is_read_only =
            segment->p_type == PT_GNU_RELRO || (segment->p_type == PT_LOAD && !(segment->p_flags & PF_W));

        if (is_read_only && segment_holds(segment, object.bias, address))
            return true;
    }
    return false;
}
