/* The folder of --slot-save-path, which any client of the server can read and write through it.
 *
 * No state ever lies there. For one call it holds a link to a file elsewhere, under a name that nobody can
 * guess.
 */
#pragma once

#include <limits.h>

typedef struct {
    char path[PATH_MAX];
    int fd;
    int events; /* It is readable when something has strayed in. It is -1 for a folder of the user's. */
} Inbox;

typedef struct {
    char text[48];
} LinkName;

/* `given` is the user's folder, or empty to have one made in `workspace`. */
int inbox_open(Inbox *inbox, const char *given, const char *workspace);
int inbox_link(const Inbox *inbox, const char *target, LinkName *ret);
void inbox_unlink(const Inbox *inbox, const LinkName *name);
/* Deletes what clients have saved. */
void inbox_sweep(const Inbox *inbox);
