libexpertd(3)

# NAME

libexpertd - take an inference engine's experts from expertd's arena

# SYNOPSIS

*#include <expertd.h>*

Build with the flags of *pkg-config --cflags --libs expertd*.

# DESCRIPTION

The header documents each function, and the page docs/library.md shows how they fit
together. This page says what the library does by itself when something goes wrong. When
it starts to read slices from the file, it says so once on standard error, or to the
callback of *expertd_on_notice*().

The disk is slow
	It waits for as long as the daemon reports progress.

The daemon is silent for 2 seconds
	It reads slices from the file until the daemon answers. If that happens again within
	a minute, it does without the daemon for 4 seconds, and for twice as long after each
	repeat, up to 64.

The daemon dies, or is of an older release
	It reads slices from the file, and reconnects at the next token after a new daemon
	has started.

The daemon turns it away because of a private model
	It moves to the user's own daemon, which *expertctl run* starts.

A slice is overwritten while in use
	It asks the daemon for the slice again, and after eight failures reads it from the
	file.

A read from the file fails
	*expertd_wait*() fails, and *expertd_error*() names the file and the offset.

The model has many files
	It raises the process's soft limit on open files, and keeps its descriptors above
	those that select() can take.

The program forks
	The child lets go of the connection and the arena at once, and reconnects if it uses
	the client.

# SEE ALSO

*expertctl*(1), *expertd-mx*(3), *expertd*(8)
