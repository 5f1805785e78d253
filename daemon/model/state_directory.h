/* The directory in which profiles and pins are kept. A daemon locks it, since two would overwrite each
 * other's files. These calls may stall, and any thread may make them. */
#pragma once

#include <stdbool.h>

/* Makes and locks it. With "", nothing is kept. */
int state_directory_open(const char *path);
void state_directory_close(void);
/* It is "" if nothing is kept. This does not stall. */
const char *state_directory_path(void);

/* Makes and locks it again if it has been deleted or replaced. It fails if another daemon has done so. */
int state_directory_ensure(void);
/* Whether that has happened since the last call. This does not stall. */
bool state_directory_was_remade(void);
