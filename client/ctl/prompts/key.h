/* The key of a kept prompt is a hash of all that shapes its state. The server gives the part for its files:
 * the inode, size and times of the program and of every GGUF file that it has opened. This gives the rest. */
#pragma once

#include "client/flags/command.h"

/* A hash of llama-server's flags, variables and config.ini. Everything counts unless it is known not to
 * matter, so a flag that is new costs a recomputation at worst. */
uint64_t key_of_settings(const Command *command);
/* Fails, and says why, if the state would depend on something that no key can hold. */
int key_check_model(const Command *command, const char *path);
