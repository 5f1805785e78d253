/* What expertd decides about a llama.cpp command before it runs: which flags to add, and whether to leave the
 * model wholly to llama.cpp. `run`, `doctor` and `bench` all go by this, so they agree.
 *
 * Flags are added inside llama.cpp's process, just before its main(), so wrappers and a router's presets have
 * had their say. Only flags that the program has, and that the user has not given, are added. This module
 * reads the settings and spells the flags, and sizing/tuning.h chooses their values. */
#pragma once

#include "client/flags/command.h"
#include "client/sizing/tuning.h"
#include "proto/run_stats.h"

/* While llama.cpp lists its devices for expertd, this has the user's -dev. The others must not be touched. */
#define LISTED_DEVICES "EXPERTD_LISTED_DEVICES"

typedef struct {
    Tuning tuning;
    int n_leading; /* The program's name and its subcommand, after which flags may be put. */
    bool is_server, keeps_prompts;
    char model[MODEL_NAME_BYTES];
} TunedCommand;

/* `executable` is the file of the command's program. A command whose model has no experts, or whose program
 * is not known, is left as it is. */
TunedCommand tuned_command(const Command *command, const char *executable, const BuildReport *build,
                           const RunSettings *settings);

typedef struct {
    char text[160];
} AddedFlags;

/* The words are divided by single spaces, and there may be none. */
AddedFlags tuning_flags(const Tuning *tuning);

enum { MOST_ADDED_WORDS = 2 * N_SETTINGS };

/* Cuts the text into its words, and returns their number. */
int added_flags_split(AddedFlags *added, char **ret);

typedef struct {
    char text[512];
} Shortage;

/* For a command whose sizing does not fit. */
Shortage tuned_shortage(const TunedCommand *tuned);

/* Whether files of this size may be copied into private memory. The answer follows from the memory's limit
 * and not from its use, so that one command always gives the same logits. */
bool stock_has_room(uint64_t file_bytes, const RunSettings *settings);

/* For a command that turns mmap off. llama.cpp then keeps the experts in memory that a GPU reads by itself,
 * which is faster than any upload from the arena. This starts `executable`, to look for a GPU. */
bool stock_pins_experts(const Command *command, const char *executable, const RunSettings *settings);
