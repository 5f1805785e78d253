/* expertd's other files. They are found from where this program is, so a tree works under any prefix,
 * after it is moved, and in the build folder. */
#pragma once

#include <limits.h>
#include <stdbool.h>

typedef enum {
    INSTALLED_EXPERTCTL,
    INSTALLED_DAEMON,
    INSTALLED_PRELOAD,
    INSTALLED_WITNESS,
    INSTALLED_SAVER,
    INSTALLED_WRAPPER,
    INSTALLED_DROP_IN, /* the folder of the drop-in for Ollama's service, which the tarball lacks */
} InstalledFile;

int installation_find(InstalledFile file, char ret[PATH_MAX]);
/* Whether every user can reach expertctl. */
bool installation_is_public(void);
/* Adds the preload library to $LD_PRELOAD. */
int installation_set_preload(void);
/* Undoes that. */
void installation_unset_preload(void);
