/* The changes to llama.cpp's flags and variables that keep mmap on. Without it, llama.cpp copies the experts
 * into private memory, where they cannot be paged. Each change comes with a sentence for the user. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define MOST_NOTES 8

typedef struct {
    int argc;
    char **argv;                      /* It shares the original's words. */
    const char *load_mode;            /* For $LLAMA_ARG_LOAD_MODE, or NULL. */
    const char *unwanted[MOST_NOTES]; /* These variables must go. The list ends with NULL. */
    char notes[MOST_NOTES][384];      /* Each is a sentence for the user. */
    size_t n_notes;                   /* It is 0 if nothing changes. */
    bool turns_mmap_off;              /* as the command was given */
} Corrections;

/* Changes nothing yet. `has_load_modes` says that the build knows mmap+mlock, so that its --mlock alone turns
 * mmap off. The caller frees `argv`. */
int corrections_find(Corrections *ret, char **argv, bool has_load_modes);
void corrections_change_environment(const Corrections *corrections);

/* Whether a flag, a variable or config.ini turns repacking on, which llama.cpp would do anyway. */
bool flags_ask_to_repack(char **argv);
