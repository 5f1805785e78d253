/* Finds functions in the program and in the libraries that it has loaded. */
#pragma once

#include <stdbool.h>

#include "client/llama/elf_symbols.h"

/* A library with those that it needs, or else the executable by itself. */
typedef struct {
    void *handle; /* for dlsym(); NULL for the executable, whose .symtab is used */
    ElfSymbols symbols;
    uintptr_t bias;
} Library;

/* Calls `visit` for each loaded object that exports `name`, and returns their number. These objects then stay
 * loaded, so addresses that were found through them stay valid. */
unsigned libraries_visit(const char *name, void (*visit)(const Library *, void *), void *userdata);

/* Reads the executable's .symtab. library_close() is safe after a failure too. */
int library_open_executable(Library *library);
void library_close(Library *library);

/* NULL if there is none. */
void *library_function(const Library *library, const char *name);
/* The same for the library at `address`, which then stays loaded. */
void *function_beside(const void *address, const char *name);

/* Whether the constants of the object at `address`, or of the executable for NULL, include `text`. */
bool object_has_text(const void *address, const char *text);
/* Whether `address` lies in a part of a loaded object that cannot be written to. */
bool address_is_constant(const void *address);
