#include "client/llama/symbols.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "client/llama/notice.h"

static const char in_this_library;

void *library_holding(const void *address) {
    Dl_info info;

    return address && dladdr(address, &info) ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
}

static int find_ggml_base(struct dl_phdr_info *object, size_t size, void *ret_name) {
    *(const char **)ret_name = object->dlpi_name;
    return text_starts_with(path_last_component(object->dlpi_name), "libggml-base");
}

static void *foreign_symbol(void *library, const char *name) {
    void *symbol = library ? dlsym(library, name) : NULL;

    return symbol && library_holding(symbol) != library_holding(&in_this_library) ? symbol : NULL;
}

void *original_function(const char *name, const void *caller) {
    void *function = dlsym(RTLD_NEXT, name);
    const char *base;

    if (!function)
        function = foreign_symbol(library_holding(caller), name);
    /* After a tail call, the return address is not in the library that made it. */
    if (!function && dl_iterate_phdr(find_ggml_base, &base))
        function = foreign_symbol(dlopen(base, RTLD_LAZY | RTLD_NOLOAD), name);
    if (function)
        return function;
    notice("%s was called, but no loaded library has it", name);
    abort();
}

/* glibc relocates the addresses in a dynamic section, except on a few architectures. */
static const void *dynamic_table(const struct link_map *object, ElfW(Sxword) tag) {
    const ElfW(Dyn) *entry = object->l_ld;

    while (entry->d_tag != DT_NULL && entry->d_tag != tag)
        entry++;

    uintptr_t address = entry->d_tag == tag ? entry->d_un.d_ptr : 0;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    return (const void *)(address && address < object->l_addr ? address + object->l_addr : address);
}

static size_t dynamic_value(const struct link_map *object, ElfW(Sxword) tag) {
    for (const ElfW(Dyn) *entry = object->l_ld; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == tag)
            return entry->d_un.d_val;
    return 0;
}

bool library_imports(void *library, const char *name) {
    static const ElfW(Sxword) tables[][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    struct link_map *object;

    if (!library || dlinfo(library, RTLD_DI_LINKMAP, &object) < 0)
        return false;

    if (dynamic_value(object, DT_FLAGS) & DF_SYMBOLIC)
        return false;

    const ElfW(Sym) *symbols = dynamic_table(object, DT_SYMTAB);
    const char *names = dynamic_table(object, DT_STRTAB);
    for (size_t t = 0; symbols && names && t < N_ELEMENTS(tables); t++) {
        const ElfW(Rela) *relocations = dynamic_table(object, tables[t][0]);
        size_t n = relocations ? dynamic_value(object, tables[t][1]) / sizeof(*relocations) : 0;

        for (size_t i = 0; i < n; i++)
            if (strcmp(names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name, name) == 0)
                return true;
    }
    return false;
}
