expertd(8)

# NAME

expertd - one shared, bounded arena for the weights of Mixture-of-Experts models

# SYNOPSIS

*expertd* [*--config* _FILE_] [_OPTIONS_...]

# DESCRIPTION

*expertd* keeps the useful experts of every model on the host in one piece of
shared memory, and reads the others from disk on demand. It stays in the
foreground. Clients are started with *expertctl run*.

SIGTERM and SIGINT end it. SIGHUP, like *expertctl reload*, reads the
configuration again; if that is wrong, the old settings stay.

It raises its own oom_score_adj to 1000, since its clients can go on without it.

If its socket or its state directory is deleted, the daemon makes it again
within a second. Only systemd can do that for a socket that it passed.

# OPTIONS

Each option has a key in the configuration file. An option overrides its key,
and the log says so. A _SIZE_ is like 512M, 4G, 1.5GiB or 40%, in powers of 1024.

*--arena* _SIZE_|_auto_, *Arena=*
	The target: the most memory that the experts take. By default auto, which is
	all that is free on the host and in the daemon's cgroups, less a headroom.
	Either way, the arena gives memory back when other programs need it.

*--arena-min* _SIZE_, *ArenaMin=*
	How much of the arena never gives way. By default, 0. With the same size as
	Arena, the arena is fixed.

*--arena-max* _SIZE_, *ArenaMax=*
	How far the target can be raised without a restart. By default, its size at
	the start, or all of the RAM for auto.

*--socket* _PATH_, *Socket=*
	By default the one that systemd passes, else $EXPERTD_SOCKET, else
	/run/expertd/expertd.sock for root and the user's own for others.

*--state-dir* _DIR_, *StateDir=*
	Where profiles and pins are kept. By default systemd's $STATE_DIRECTORY,
	else nowhere. The daemon locks the directory, and does not start if another
	daemon has it.

*--preload* _yes_|_no_, *Preload=*
	Whether to read all of a model that fits, while the disk is idle. By
	default, yes.

*--admin-group* _GROUP_, *AdminGroup=*
	Its members may resize and reload, and remove other users' pins, as root and
	the daemon's owner may.

*--exit-idle* _SECONDS_, *ExitIdle=*
	Exit after this long with no connection and no pin. By default, never.

*--automatic*
	Marks a daemon that *expertctl* has started, and may resize, stop and start
	again. It has no key.

*--config* _FILE_
	Lines of Key=value, under an optional [expertd]. Letter case, spaces, quotes,
	CRLF and a byte order mark do not matter; # and ; start comments. An unknown
	or repeated key is an error. A change of Socket, StateDir or ArenaMax needs a
	restart.

# FILES

/etc/expertd/expertd.conf, /var/lib/expertd
	The system service's configuration and state.

~/.config/expertd/expertd.conf, ~/.local/state/expertd
	The user service's. A daemon that *expertctl* starts shares the state, and
	logs to a file beside its socket.

# EXIT STATUS

0 on success, 1 on failure, 2 on wrong usage.

# SEE ALSO

*expertctl*(1)
