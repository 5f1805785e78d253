/* What shapes a slot's state, apart from the files: llama-server's flags, variables and config.ini.
 *
 * Everything counts unless it is known not to matter, so a flag that is new costs a recomputation at worst.
 */
#pragma once

#include "client/flags/command.h"

uint64_t key_of_settings(const Command *command);
/* Fails, and says why, if the state would depend on something that no key can hold. */
int key_check_model(const Command *command, const char *path);
