/* Finds expertd's other files from where this program is, under any prefix and in the build tree. */
#pragma once

#include <limits.h>

int installation_daemon(char ret[PATH_MAX]);
int installation_witness(char ret[PATH_MAX]);
int installation_saver(char ret[PATH_MAX]);
/* Adds the preload library to $LD_PRELOAD. */
int installation_set_preload(void);
/* Undoes that. */
void installation_unset_preload(void);
