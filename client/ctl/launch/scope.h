/* Gives an automatic daemon a systemd scope of its own. When the kernel kills a process for lack of memory,
 * systemd may end all others in its unit, and the daemon would otherwise share a terminal's or a server's. */
#pragma once

#include <stddef.h>

#define SCOPE_WORDS 8

typedef struct {
    char slice[272];
} Scope;

/* Fills in the words that go before the daemon's command, and returns their number. They point into `scope`.
 * There are none without a user's systemd, or if the daemon would escape a limit that this process is under.
 */
size_t scope_prefix(Scope *scope, char *words[SCOPE_WORDS]);
