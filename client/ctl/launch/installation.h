/* Finds expertd's other files from where this program is, under any prefix and in the build tree. */
#pragma once

#include <limits.h>
#include <stdbool.h>

int installation_daemon(char ret[PATH_MAX]);
int installation_witness(char ret[PATH_MAX]);
int installation_saver(char ret[PATH_MAX]);
int installation_wrapper(char ret[PATH_MAX]);
int installation_expertctl(char ret[PATH_MAX]);
/* The folder of the drop-in for Ollama's service, which the tarball lacks. */
int installation_drop_in(char ret[PATH_MAX]);
/* Whether every user can reach expertctl. */
bool installation_is_public(void);
/* Adds the preload library to $LD_PRELOAD. */
int installation_set_preload(void);
/* Undoes that. */
void installation_unset_preload(void);
