expertd(8)

# NAME

expertd - one shared, bounded arena for the weights of Mixture-of-Experts models

# SYNOPSIS

*expertd* [*--config* _FILE_] [_OPTIONS_...]

# DESCRIPTION

*expertd* keeps the useful experts of every Mixture-of-Experts model on the machine
in shared memory, the _arena_, and reads the others from disk on
demand. It stays in the foreground. Its clients, such as llama.cpp, are started
with *expertctl run*.

SIGTERM and SIGINT end it. SIGHUP, like *expertctl reload*, reads the
configuration again. If the file has a mistake, the old settings stay.

If its socket or its state directory is deleted, the daemon makes it again,
unless the socket came from systemd. Its entries in the journal have the field
EXPERTD_MODEL or EXPERTD_CLIENT_PID.

# OPTIONS

Most options have a key in the configuration file. An option overrides its key,
and the log says so. A _SIZE_ is like 512M, 4G, 1.5GiB or 40%, in powers of 1024.

*--arena* _SIZE_|_auto_, *Arena=*
	The arena's limit, which is the most memory that it takes. By default auto, which
	allows it all the memory of the host or of the daemon's cgroup. Only with auto is a
	model that fits computed from the page cache, and not from the arena.

*--arena-min* _SIZE_, *ArenaMin=*
	The size below which the arena does not shrink, even if other programs need
	the memory. By default, 0. If this equals Arena, the arena's size is fixed.

*--arena-max* _SIZE_, *ArenaMax=*
	How far the limit can be raised without a restart. By default, this is the
	limit that the daemon started with, or all of the RAM if that was auto or the
	daemon is an automatic one.

*--socket* _PATH_, *Socket=*
	Where the daemon listens. By default, it uses the socket that systemd passes,
	or else $EXPERTD_SOCKET. Without either, root uses /run/expertd/expertd.sock,
	and any other user $XDG_RUNTIME_DIR/expertd/expertd.sock. Without that variable,
	a user's socket is under /run/user/UID, or else in /tmp/expertd-UID.

*--state-dir* _DIR_, *StateDir=*
	Where profiles and pins are kept. By default, this is systemd's
	$STATE_DIRECTORY. Without either, they are not stored. The daemon locks the
	directory, and does not start if another daemon has locked it.

*--preload* _yes_|_no_, *Preload=*
	Whether to read all experts of a model that fits in the arena, while the disk is
	idle. By default, yes. With no, only the experts that its profile shows to be in
	use are read ahead. Either way, this evicts only models that nobody is using.

*--admin-group* _GROUP_, *AdminGroup=*
	The group's members may change the arena's limit, reload the configuration and remove
	other users' pins, as root and the daemon's owner may.

*--exit-idle* _SECONDS_, *ExitIdle=*
	Exit after this long with no connection and no pin. By default, never, or after 60
	seconds with *--automatic*.

*--automatic*
	Marks a daemon that *expertctl* has started, and that *expertctl* may therefore
	resize, stop and start again. This option has no key.

*--config* _FILE_
	The configuration file. Its lines are Key=value, under an optional [expertd].
	Letter case, spaces, quotes, CRLF and a byte order mark do not matter, and # or ;
	starts a comment. An unknown or repeated key is an error.
	A change of Socket, StateDir or ArenaMax needs a restart.

# MEMORY

The arena's size is the free memory less a headroom, up to its limit. The headroom is 5%
of the memory, but at least 192 MiB and at most 4 GiB. It is up to four times as large
if the arena has no huge pages. In a cgroup with memory.max or memory.high, or under
numactl --membind, the daemon counts only that memory. The arena is charged to the
daemon's cgroup, and is spread evenly over the NUMA nodes that it may use.

The page cache counts as free, unless a program has it mapped or the kernel begins to
swap in order to keep it. So llama.cpp's dense weights stay in memory without being
locked. ZFS's cache counts as free down to zfs_arc_min. If other programs use much
shared memory, the size may be smaller than it could be, because the kernel counts that
memory together with mapped files.

When the size falls, the arena first gives up models that nobody uses, then the least
useful experts, and pins last. Pinned experts return once there is room and their model
is open. A read that has hung keeps its part of the arena until it ends.

The kernel cannot take the arena's pages by itself, so the daemon must be quicker than
the program that wants them. It can lose that race while it is frozen, or to a program
that touches huge pages on many cores. It also loses if a cgroup's limit is lowered
below what is in use, so lower *Arena=* first. Set *Arena=* too if the limit is on a
cgroup above the daemon's container, where the daemon cannot see it.

The daemon sets its oom_score_adj to 1000, so that the kernel kills it first. Its
clients go on without it, and systemd or *expertctl run* starts it again. The arena's
pages are free only once every client has let go of them, so the kernel may kill a
second process.

systemd may stop a whole unit when the kernel kills one of its processes, so an
automatic daemon moves to a scope of its own. It stays in your unit if your user has no
systemd, or if moving would escape one of your limits. Give such a unit
OOMPolicy=continue.

The daemon reads with io_uring (Linux 5.6), and gets huge pages with MADV_COLLAPSE
(Linux 6.1). It works more slowly without them. A model on tmpfs is used from there, and
takes no room in the arena.

# FILES

/etc/expertd/expertd.conf, /var/lib/expertd
	The system service's configuration and state.

~/.config/expertd/expertd.conf, ~/.local/state/expertd
	The configuration and state of a user's service. A daemon that *expertctl*
	starts uses them too, and logs to a file beside its socket.

# EXIT STATUS

0 on success, 1 on failure, 2 on wrong usage.

# SEE ALSO

*expertctl*(1), *expertd-files*(5)
