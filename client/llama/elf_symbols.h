/* Reads the functions of an executable from its .symtab. Nothing in the file is trusted. */
#pragma once

#include <link.h>
#include <stdint.h>

/* The segments of the program as the loader mapped them. */
typedef struct {
    const ElfW(Phdr) * headers;
    size_t n;
} ElfSegments;

typedef struct {
    ElfW(Sym) * functions;
    size_t n_functions;
    char *names;
} ElfSymbols;

/* Keeps the global functions that lie in executable segments. The file must have exactly these `segments`.
 * Returns -ENODATA if it has been stripped. elf_symbols_deinit() is safe after a failure too. */
int elf_symbols_read(ElfSymbols *symbols, int fd, ElfSegments segments);
void elf_symbols_deinit(ElfSymbols *symbols);

/* The function's address before relocation. 0 if there is none, or if two functions have the name. */
uintptr_t elf_symbols_find(const ElfSymbols *symbols, const char *name);
