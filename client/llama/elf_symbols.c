#include "client/llama/elf_symbols.h"

#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"

/* A static build for CUDA has tables of a few tens of megabytes. */
#define LARGEST_TABLE (256 * MIB)

typedef struct {
    int fd;
    uint64_t size;
} ElfFile;

static int malformed(const char *part) {
    return fail(EBADMSG, "its %s is damaged or of an unusual kind", part);
}

/* It reads rather than maps, so that a short file is an error and not a signal. NULL on failure. */
static void *read_table(const ElfFile *file, uint64_t offset, uint64_t size) {
    bool is_inside = size && size <= LARGEST_TABLE && offset <= file->size && size <= file->size - offset;
    void *table = is_inside ? malloc(size) : NULL;

    if (table && pread(file->fd, table, size, (off_t)offset) == (ssize_t)size)
        return table;
    free(table);
    return NULL;
}

static bool has_segments(const ElfFile *file, const ElfW(Ehdr) * header, ElfSegments segments) {
    size_t size = segments.n * sizeof(ElfW(Phdr));
    bool fits = header->e_phnum == segments.n && header->e_phentsize == sizeof(ElfW(Phdr));
    void *own = fits ? read_table(file, header->e_phoff, size) : NULL;
    bool same = own && memcmp(own, segments.headers, size) == 0;

    free(own);
    return same;
}

static bool is_code(const ElfW(Sym) * symbol, ElfSegments segments) {
    for (const ElfW(Phdr) *segment = segments.headers; segment < segments.headers + segments.n; segment++) {
        uint64_t offset = symbol->st_value - segment->p_vaddr;

        if (segment->p_type == PT_LOAD && (segment->p_flags & PF_X) && symbol->st_value >= segment->p_vaddr &&
            offset < segment->p_filesz && symbol->st_size <= segment->p_filesz - offset)
            return true;
    }
    return false;
}

/* An optimiser may change how a local function takes its arguments, and keep its name. A hidden one is local
 * only because the linker made it so. */
static bool keeps_calling_convention(const ElfW(Sym) * symbol) {
    return ELF64_ST_BIND(symbol->st_info) == STB_GLOBAL ||
           ELF64_ST_VISIBILITY(symbol->st_other) == STV_HIDDEN;
}

static int read_functions(ElfSymbols *symbols, const ElfFile *file, const ElfW(Shdr) * table,
                          const ElfW(Shdr) * names, ElfSegments segments) {
    if (table->sh_entsize != sizeof(ElfW(Sym)) || table->sh_size % sizeof(ElfW(Sym)) ||
        names->sh_type != SHT_STRTAB || ((table->sh_flags | names->sh_flags) & SHF_COMPRESSED))
        return malformed("symbol table");
    symbols->functions = read_table(file, table->sh_offset, table->sh_size);
    symbols->names = read_table(file, names->sh_offset, names->sh_size);
    if (!symbols->functions || !symbols->names || symbols->names[names->sh_size - 1])
        return malformed("symbol table");

    for (size_t i = 0; i < table->sh_size / sizeof(ElfW(Sym)); i++) {
        const ElfW(Sym) *symbol = &symbols->functions[i];

        if (symbol->st_name >= names->sh_size)
            return malformed("symbol table");
        if (ELF64_ST_TYPE(symbol->st_info) != STT_FUNC || symbol->st_shndx == SHN_UNDEF ||
            !keeps_calling_convention(symbol))
            continue;
        if (symbol->st_size && is_code(symbol, segments))
            symbols->functions[symbols->n_functions++] = *symbol;
    }
    return 0;
}

static int read_sections(ElfSymbols *symbols, const ElfFile *file, const ElfW(Ehdr) * header,
                         ElfSegments segments) {
    size_t n = header->e_shnum, i = 0;
    ElfW(Shdr) *sections = header->e_shentsize == sizeof(*sections)
                               ? read_table(file, header->e_shoff, n * sizeof(*sections))
                               : NULL;
    int r;

    while (sections && i < n && sections[i].sh_type != SHT_SYMTAB)
        i++;
    if (!header->e_shoff || (sections && i == n))
        r = fail(ENODATA, "it has been stripped of its symbols");
    else if (!sections || sections[i].sh_link >= n)
        r = malformed("section table");
    else
        r = read_functions(symbols, file, &sections[i], &sections[sections[i].sh_link], segments);
    free(sections);
    return r;
}

int elf_symbols_read(ElfSymbols *symbols, int fd, ElfSegments segments) {
    const unsigned char identity[] = {ELFMAG0,
                                      ELFMAG1,
                                      ELFMAG2,
                                      ELFMAG3,
                                      __ELF_NATIVE_CLASS == 64 ? ELFCLASS64 : ELFCLASS32,
                                      BYTE_ORDER == LITTLE_ENDIAN ? ELFDATA2LSB : ELFDATA2MSB,
                                      EV_CURRENT};
    struct stat status;
    ElfW(Ehdr) header;

    *symbols = (ElfSymbols){0};
    if (fstat(fd, &status) < 0)
        return fail_errno("its file cannot be read");

    ElfFile file = {fd, (uint64_t)status.st_size};
    if (pread(fd, &header, sizeof(header), 0) != sizeof(header) ||
        memcmp(header.e_ident, identity, sizeof(identity)) != 0)
        return malformed("ELF header");
    if (!has_segments(&file, &header, segments))
        return fail(EBADMSG, "its file is not the one that is running");

    int r = read_sections(symbols, &file, &header, segments);
    if (r < 0)
        elf_symbols_deinit(symbols);
    return r;
}

void elf_symbols_deinit(ElfSymbols *symbols) {
    free(symbols->functions);
    free(symbols->names);
    *symbols = (ElfSymbols){0};
}

uintptr_t elf_symbols_find(const ElfSymbols *symbols, const char *name) {
    uintptr_t address = 0;

    for (size_t i = 0; i < symbols->n_functions; i++) {
        const ElfW(Sym) *symbol = &symbols->functions[i];

        if (strcmp(symbols->names + symbol->st_name, name) != 0)
            continue;
        if (address && address != symbol->st_value)
            return 0;
        address = symbol->st_value;
    }
    return address;
}
