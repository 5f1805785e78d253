expertd(8)

# NAME

expertd - one shared, bounded arena for the weights of Mixture-of-Experts models

# SYNOPSIS

*expertd* [*--config* _FILE_] [_OPTIONS_...]

# DESCRIPTION

*expertd* keeps the useful experts of every Mixture-of-Experts model on the machine
in one piece of shared memory, the _arena_, and reads the others from disk on
demand. It stays in the foreground. Its clients, such as llama.cpp, are started
with *expertctl run*.

SIGTERM and SIGINT end it. SIGHUP, like *expertctl reload*, reads the
configuration again. If the file has a mistake, the old settings stay.

It raises its own oom_score_adj to 1000, so that the kernel kills it first when
memory runs out. Its clients can go on without it.

If its socket or its state directory is deleted, the daemon makes it again
within a second. The exception is a socket that systemd passed to it, which only
systemd can make again.

# OPTIONS

Most options have a key in the configuration file. An option overrides its key,
and the log says so. A _SIZE_ is like 512M, 4G, 1.5GiB or 40%, in powers of 1024.

*--arena* _SIZE_|_auto_, *Arena=*
	The target: the most memory that the experts take. By default auto, which is
	all that is free on the host and in the daemon's cgroups, less a headroom.
	Either way, the arena gives memory back when other programs need it. With auto,
	llama.cpp computes a model that fits from the page cache, and not from the arena.

*--arena-min* _SIZE_, *ArenaMin=*
	The size below which the arena does not shrink, even if other programs need
	the memory. By default, 0. If this equals Arena, the arena's size is fixed.

*--arena-max* _SIZE_, *ArenaMax=*
	How far the target can be raised without a restart. By default, this is the
	target that the daemon started with, or all of the RAM if that was auto or the
	daemon is an automatic one.

*--socket* _PATH_, *Socket=*
	Where the daemon listens. By default, it uses the socket that systemd passes,
	or else $EXPERTD_SOCKET. Without either, root uses /run/expertd/expertd.sock,
	and any other user a socket of their own.

*--state-dir* _DIR_, *StateDir=*
	Where profiles and pins are kept. By default, this is systemd's
	$STATE_DIRECTORY. Without either, they are not stored. The daemon locks the
	directory, and does not start if another daemon has locked it.

*--preload* _yes_|_no_, *Preload=*
	Whether to read all experts of a model that fits in the arena, while the disk
	is idle. By default, yes.

*--admin-group* _GROUP_, *AdminGroup=*
	The group's members may resize the arena, reload the configuration and remove
	other users' pins, as root and the daemon's owner may.

*--exit-idle* _SECONDS_, *ExitIdle=*
	Exit after this long with no connection and no pin. By default, never.

*--automatic*
	Marks a daemon that *expertctl* has started, and that *expertctl* may therefore
	resize, stop and start again. This option has no key.

*--config* _FILE_
	The configuration file. Its lines are Key=value, under an optional [expertd].
	Letter case, spaces, quotes, CRLF and a byte order mark do not matter, and # or ;
	starts a comment. An unknown or repeated key is an error.
	A change of Socket, StateDir or ArenaMax needs a restart.

# FILES

/etc/expertd/expertd.conf, /var/lib/expertd
	The system service's configuration and state.

~/.config/expertd/expertd.conf, ~/.local/state/expertd
	The configuration and state of a user's service. A daemon that *expertctl*
	starts uses them too, and logs to a file beside its socket.

# EXIT STATUS

0 on success, 1 on failure, 2 on wrong usage.

# SEE ALSO

*expertctl*(1)
