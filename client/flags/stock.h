/* When a model that has experts is left wholly to llama.cpp. `run` and `doctor` both go by this. */
#pragma once

#include "client/flags/command.h"
#include "proto/run_stats.h"

/* Whether files of this size may be copied into private memory. The answer follows from the memory's limit
 * and not from its use, so that one command always gives the same logits. */
bool stock_has_room(uint64_t file_bytes, const RunSettings *settings);

/* For a command that turns mmap off. llama.cpp then keeps the experts in memory that a GPU reads by itself,
 * which is faster than any upload from the arena. This starts `executable`, to learn whether there is a GPU.
 */
bool stock_pins_experts(const Command *command, const char *executable, const RunSettings *settings);
