#include "client/flags/corrections.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "client/flags/command.h"

#define MODE_FLAGS "-lm --load-mode"
#define MODE_VARIABLE "LLAMA_ARG_LOAD_MODE"

#define COPIES " is ignored: it would copy the experts into private memory"
#define LOCKS " becomes mmap+mlock, which locks the dense weights and pages the experts"

static void PRINTF_LIKE(2, 3) note(Corrections *corrections, const char *format, ...) {
    va_list arguments;

    if (corrections->n_notes == MOST_NOTES)
        return;
    va_start(arguments, format);
    vsnprintf(corrections->notes[corrections->n_notes++], sizeof(*corrections->notes), format, arguments);
    va_end(arguments);
}

/* Returns the modes to use instead, or NULL if these will do. llama-bench takes a list. */
static const char *better_modes(const char *modes) {
    enum { AUTO = 1, MMAP = 2, LOCKED = 4, COPYING = 8 };
    static const char *const lists[] = {NULL,
                                        "auto",
                                        "mmap",
                                        "auto,mmap",
                                        "mmap+mlock",
                                        "auto,mmap+mlock",
                                        "mmap,mmap+mlock",
                                        "auto,mmap,mmap+mlock"};
    static const struct {
        const char *name;
        unsigned meaning;
    } known[] = {{"auto", AUTO},           {"mmap", MMAP},          {"mmap+mlock", LOCKED},
                 {"none", MMAP | COPYING}, {"dio", MMAP | COPYING}, {"mlock", LOCKED | COPYING}};
    unsigned wanted = 0;

    for (const char *mode = modes; *mode; mode += strspn(mode, ",")) {
        size_t length = strcspn(mode, ","), i = 0;

        while (i < N_ELEMENTS(known) && (strncmp(mode, known[i].name, length) != 0 || known[i].name[length]))
            i++;
        /* llama.cpp will refuse it in its own words. */
        if (i == N_ELEMENTS(known))
            return NULL;
        wanted |= known[i].meaning;
        mode += length;
    }
    return wanted & COPYING ? lists[wanted - COPYING] : NULL;
}

static const char *reason_for(const char *value) {
    return strcmp(value, "mlock") == 0 ? LOCKS : COPIES;
}

/* Before it had load modes, llama-bench had switches that take 0 or 1. */
static const char *better_value(const char *flag, const char *value, bool has_load_modes) {
    if (flag_is_one_of(flag, MODE_FLAGS))
        return has_load_modes || !strstr(value, "mlock") ? better_modes(value) : NULL;
    if (flag_is_one_of(flag, "-mmp --mmap") && flag_is_one_of(value, "0 0,1 1,0"))
        return "1";
    return flag_is_one_of(flag, "-dio --direct-io") && flag_is_one_of(value, "1 0,1 1,0") ? "0" : NULL;
}

static void put(Corrections *corrections, const char *word) {
    corrections->argv[corrections->argc++] = (char *)word;
}

static void correct_flags(Corrections *corrections, char **word, bool has_load_modes) {
    for (; *word; word++) {
        const char *value = word[1] ? word[1] : "", *better = better_value(*word, value, has_load_modes);

        if (better || (flag_takes_free_text(*word) && word[1])) {
            if (better)
                note(corrections, "%s %s%s", *word, value, reason_for(value));
            put(corrections, *word++);
            put(corrections, better ? better : value);
        } else if (flag_is_one_of(*word, "--no-mmap -dio --direct-io") && strcmp(value, "0") != 0) {
            note(corrections, "%s" COPIES, *word);
        } else if (has_load_modes && strcmp(*word, "--mlock") == 0) {
            note(corrections, "--mlock" LOCKS);
            put(corrections, "--load-mode");
            put(corrections, "mmap+mlock");
        } else {
            put(corrections, *word);
        }
    }
}

static void correct_old_variables(Corrections *corrections, bool has_load_modes) {
    const char *mmap = getenv("LLAMA_ARG_MMAP"), *direct = getenv("LLAMA_ARG_DIO"),
               *lock = getenv("LLAMA_ARG_MLOCK"), **unwanted = corrections->unwanted;

    if (getenv("LLAMA_ARG_NO_MMAP"))
        *unwanted++ = "LLAMA_ARG_NO_MMAP";
    if (mmap && !flag_is_one_of(mmap, TRUE_VALUES))
        *unwanted++ = "LLAMA_ARG_MMAP";
    if (direct && !flag_is_one_of(direct, FALSE_VALUES))
        *unwanted++ = "LLAMA_ARG_DIO";
    for (const char **name = corrections->unwanted; name < unwanted; name++)
        note(corrections, "%s" COPIES, *name);
    if (has_load_modes && lock && flag_is_one_of(lock, TRUE_VALUES)) {
        *unwanted = "LLAMA_ARG_MLOCK";
        corrections->load_mode = "mmap+mlock";
        note(corrections, "LLAMA_ARG_MLOCK" LOCKS);
    }
}

/* A flag beats the variable, and the variable beats config.ini. */
static void correct_default_mode(Corrections *corrections, bool has_load_modes) {
    const char *mode = getenv(MODE_VARIABLE);
    Configured configured;

    if (corrections->load_mode || flag_value(corrections->argv, MODE_FLAGS, NULL))
        return;
    if (mode && (corrections->load_mode = better_value("-lm", mode, has_load_modes)))
        note(corrections, MODE_VARIABLE "=%s%s", mode, reason_for(mode));
    if (!mode && has_load_modes && config_ini_find("load-mode lm " MODE_VARIABLE, &configured) &&
        (corrections->load_mode = better_modes(configured.value)))
        note(corrections, "load-mode = %.32s in %.240s%s", configured.value, configured.file,
             reason_for(configured.value));
}

int corrections_find(Corrections *ret, char **argv, bool has_load_modes) {
    size_t n = 0;

    while (argv[n])
        n++;
    /* No word becomes more than two. */
    *ret = (Corrections){.argv = calloc(2 * n + 1, sizeof(char *))};
    if (!ret->argv)
        return fail_no_memory();
    correct_flags(ret, argv, has_load_modes);
    correct_old_variables(ret, has_load_modes);
    correct_default_mode(ret, has_load_modes);
    ret->turns_mmap_off = ret->n_notes;
    if (command_switch(&(Command){argv}, "--check-tensors", "", NULL) > 0)
        note(ret, "--check-tensors reads the whole model, so it will be slow to load");
    return 0;
}

void corrections_change_environment(const Corrections *corrections) {
    for (const char *const *name = corrections->unwanted; *name; name++)
        unsetenv(*name);
    if (corrections->load_mode)
        setenv(MODE_VARIABLE, corrections->load_mode, true);
}

/* llama-bench's flag takes a list of 0 and 1. */
bool flags_ask_to_repack(char **argv) {
    const char *value = flag_value(argv, "--repack", NULL);

    return command_switch(&(Command){argv}, "--repack", "-nr --no-repack", "LLAMA_ARG_REPACK") > 0 &&
           !(value && strcmp(value, "0") == 0);
}
