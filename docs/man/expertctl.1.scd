expertctl(1)

# NAME

expertctl - run llama.cpp through expertd, and look after the daemon

# SYNOPSIS

*expertctl* _COMMAND_ [_OPTIONS_...]

# COMMANDS

Every command has *--help*, and all but *run* have *--json*. A _MODEL_ is a GGUF
file, any shard of one, or a folder of safetensors. It may also be a name or id from
*expertctl models*, or the name of a model in Hugging Face's cache or Ollama's.
A model that an engine has listed in a way of its own is reached by name or id only.

*run* [*--arena* _SIZE_|_auto_] [*--strict*] *--* _COMMAND_...
	Runs llama.cpp, or an engine that uses libexpertd, with its experts paged, and
	passes on its exit status. With no
	daemon, starts one for this user, which exits after a minute without clients
	or pins. If another daemon is using the user's state directory, the new one
	runs without it, and *run* says so. What cannot be paged runs untouched, with
	a notice. *--strict* fails instead. The command gets each signal once.

	*--arena* sets the most that such an automatic daemon's arena takes, also if it
	is running already. If the daemon is lost, *run* starts it again, after a pause
	of 0.5 s that doubles up to 64 s. If the kernel kills the command for lack of
	memory, *run* says so, and names the limit.

*stop*
	Ends an automatic daemon, and waits until it has saved its state. Commands that
	still run go on without it, and do not start it again.

*stats* [*--prometheus*], *models*, *clients*
	Show the hit rate, bytes read, disk throughput, read latency, time stalled and
	operations, in total, by model and by client. *stats* also shows the budget
	and what sets it, the guesses of lookahead, each device and mirror of an open
	model, and the longest turn of the daemon's event loop.
	*stats* and *models* list your pins on models that are not loaded, or everyone's
	for an administrator. In JSON these are the _absent_pins_ of *stats*.

*top* [*--model* _NAME_]
	Shows a live view, with maps of which experts are resident and which are used
	most. *n* shows the next model, and *q* quits.

*plan* _MODEL_ [*--memory* _SIZE_] [*--context* _N_] [*--cache-type-k* _TYPE_] [*--cache-type-v* _TYPE_] [*--parallel* _N_]
	Shows whether a model fits in memory, and if not, the largest context that does.
	It gives the sizes of the dense weights, the experts, the KV cache and recurrent
	state, and what is left for the arena. It needs no daemon. Its status is 0 also
	for a model that does not fit; the JSON has _fits_.

	It reads only headers, so _MODEL_ may also be an unfinished download, a URL, or a
	Hugging Face _OWNER/NAME:QUANT_. Without _:QUANT_, it compares the repository's
	models in a table, or a JSON array. For a folder of safetensors, the KV cache is
	not counted, since it depends on the engine.

*doctor* [*--* _COMMAND_...]
	Checks the daemon, permissions, io_uring, O_DIRECT and huge pages, and
	whether the command would be paged. Its program is loaded, but stopped before
	it begins, so a script cannot be checked. It has a running daemon open the command's
	model, which finds a FUSE mount without *allow_other*. It warns if direct reads
	of the model would go through the page cache, as on compressed btrfs. Each
	fault comes with a remedy.

*pin* _MODEL_ [_CHOICE_], *unpin* _MODEL_ [_CHOICE_]
	A pin lasts until it is removed, across restarts. Pins may take seven eighths
	of the arena's target. By default *pin* takes the hottest experts, up to 25% of
	that, and *unpin* takes all of yours.

	Pins belong to a user and a file, so a model and its fine-tune each have their
	own. If the file has been deleted or replaced, give *unpin* the path or name
	that *models* shows. Such pins can only be removed all at once.

*load* _MODEL_ [_CHOICE_], *evict* _MODEL_ [_CHOICE_]
	Read experts now, the hottest first, or drop them. By default, all. What *load*
	reads outranks the experts that lie idle, and it reports what stayed. *evict*
	returns the memory.

*mirror* _MODEL_ _DIR_ [*--system*], *mirror --remove* _MODEL_ [_DIR_] [*--system*], *mirror --list*
	Copies a model to a directory on another drive, or adopts a copy that is there.
	Programs that load the model from then on read from both drives. Run it again to
	resume a copy that was cut short. It never overwrites another file, and
	*--remove* deletes none. It needs no daemon, but waits for one that is running to
	compare the copy with the model.

	Mirrors are listed in $XDG_CONFIG_HOME/expertd/mirrors, or with *--system* in
	/etc/expertd/mirrors, which counts for all users.

*profile save*|*load* _MODEL_ _FILE_, *profile show* _MODEL_|_FILE_ [*--top* _N_]
	The daemon counts each expert's hits and misses, and warms the arena from
	them when the model is next opened. *show* gives each layer's Gini
	coefficient and the share of its _N_ most used experts.

*resize* _SIZE_|_auto_, *reload*
	Change the arena's target while clients run, or read the configuration again.

*restore* [*--config* _FILE_]
	Reads stored pins back without waiting for a client. The pins of a file that
	cannot be opened are kept, with a notice. In _FILE_, each
	*Model=*_PATH_ starts an entry, with *Layers=* and *Experts=* to narrow it,
	*Pin=* yes, no or the _SIZE_ of the hottest, and *Load=* yes (the default) or
	no. Taking an entry out does not unpin it. expertd-restore.service runs this
	with /etc/expertd/models.conf whenever the daemon starts.

*trace* [*--output* _FILE_] [*--pid* _PID_] [*--model* _NAME_] [*--tokens* _N_] [*--* _COMMAND_...]
	Records the routing of one model's decoded tokens, in one process and those
	below it. By default that is the first to route. It records concurrent requests
	and speculative decoding as the batches that they are, rejected tokens included,
	and follows a server through its sleep.

	A prompt is left out unless other requests get tokens from its batch. A prompt of
	up to 128 tokens counts as a batch if the engine sends all of it through the last
	layer. If the output is a pipe that closes, the command runs on.

*simulate* _TRACE_ [*--slots* _N_]
	Replays a trace through the daemon's policy, LRU and the optimum.

# CHOICE OF EXPERTS

*--layers* _LIST_, *--experts* _LIST_
	A _LIST_ is like 0,3,8-11.

*--all*
	Every expert.

*--size* _SIZE_, *--profile* _FILE_
	The hottest of those, up to _SIZE_ (a percentage is of the target), by _FILE_
	or else by the daemon's profile.

# OUTPUT FILES

*trace --output* and *profile save* replace only an empty file or one of the same
kind. The new file takes the old one's place when it is complete, and keeps its
mode and, where that is allowed, its owner. If the daemon stops during a
recording, what was recorded is kept unless it would replace an older trace.
Pipes and devices are written to directly.

# ENVIRONMENT

HF_TOKEN, HF_ENDPOINT, MODEL_ENDPOINT
	For *plan*: the token for a gated or private repository, and another address
	for the Hub. The token goes only to that address. The usual proxy variables,
	such as https_proxy, apply.

EXPERTD_SOCKET
	The daemon to use. Otherwise the system's is tried, then the user's.

EXPERTD_KERNELS
	*0* leaves all experts to ggml's kernels, and *avx2* keeps expertd's from using
	AVX-512. The logits are the same. The closing line of *run* says which ran.

EXPERTD_LOOKAHEAD
	*0* stops the guessing of the next layer's experts. The logits are the same.

XDG_CONFIG_HOME
	A daemon that *expertctl* starts reads $XDG_CONFIG_HOME/expertd/expertd.conf,
	or else ~/.config/expertd/expertd.conf.

XDG_STATE_HOME
	A daemon that *expertctl* starts keeps pins and profiles in
	$XDG_STATE_HOME/expertd, or else in ~/.local/state/expertd.

NO_COLOR
	Turns colour off.

# EXIT STATUS

0 on success, 1 on failure, 2 on wrong usage. *run* ends as its command did, with
its status or by its signal. It gives 126 or 127 as a shell does if it cannot start it.

# SEE ALSO

*expertd*(8), *expertd-mlp*(1)
