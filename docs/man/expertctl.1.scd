expertctl(1)

# NAME

expertctl - run llama.cpp through expertd, and look after the daemon

# SYNOPSIS

*expertctl* _COMMAND_ [_OPTIONS_...]

# DESCRIPTION

*expertd*(8) keeps some of a Mixture-of-Experts model's experts in shared memory, the
_arena_, and reads the others from disk when they are needed. This is called _paging_
them. *expertctl* runs programs with their experts paged, and inspects and controls the
daemon. The page docs/concepts.md defines the other words that are used here.

The default command is *stats*. Every command has *--help*, and all but *run* have
*--json*. A _MODEL_ is a GGUF file, any shard of one, or a folder of safetensors. It may
also be a name or id from *expertctl models*, or the name of a model in Hugging Face's
cache or Ollama's, such as qwen3:30b. A model in an engine's own format can be given
only by its name or id, and loaded only while that engine runs.

# RUNNING PROGRAMS

*run* [*--arena* _SIZE_|_auto_] [*--keep-prompts*[=_SIZE_]] [*--no-tune*] [*--program* _FILE_] [*--strict*] [*--verbose*] *--* _COMMAND_...
	Runs llama.cpp, or an engine that uses libexpertd, with its experts paged. The
	command gets each signal once. At the end, *run* prints the hit rate, the speed and
	a verdict. *expertd-llama*(7) says what changes in llama.cpp.

	If no daemon is running, *run* starts an _automatic_ one, and starts it again if it
	dies, after a pause that doubles from 0.5 to 60 seconds. If another daemon is using
	the user's state directory, the new one stores no pins or profiles. If none can be
	started, the command runs unpaged. If the context does not fit in memory, *run*
	warns, and names one that does.

	*--arena* sets an automatic daemon's limit, even if that daemon is running already.
	*--keep-prompts* saves llama-server's prompts on disk, in up to _SIZE_ (16G by
	default). *--no-tune* keeps llama.cpp's batch sizes and caches. *--program* runs
	_FILE_, and the command's first word is then only its name. *--strict* fails if a
	model or a program cannot be paged, even a program that the command starts.
	*--verbose* adds the counts of operations, the routers and the kernels to the
	summary.

*wrap* [*--undo*] _PROGRAM_...
	Makes a llama.cpp program run as under *run*, whoever starts it and with whatever
	environment. Its parent then sees *expertctl*, and llama.cpp is a child of that. A
	bare name is looked up in the PATH, and a symbolic link is followed. A script, or a
	program that cannot be paged, is refused.
	If an update has replaced the wrapper, *--undo* keeps the update and deletes the
	older program. If expertd is removed, the program runs unpaged, and you can rename
	_PROGRAM_.before-expertd back.

*stop*
	Ends an automatic daemon, and waits until it has saved its state. Commands that
	still run go on without it, and do not start it again.

*prompts* [*--clear*]
	Lists the prompts that *run --keep-prompts* has kept, or deletes them all.

# CHECKING AND MEASURING

*stats* [*--verbose*|*--prometheus*], *models* [*--verbose*], *clients* [*--verbose*]
	Show the figures that are explained under FIGURES. *stats* and *models* also list
	your pins on models that are not loaded. Another user's private model is shown as
	"(private)", and a model's path only to administrators and whoever opened it last.

*top* [*--model* _NAME_]
	Shows the figures live, with two maps in which layers run down and experts across.
	The left one shows which experts are resident, and the right one which are used
	most. P marks pins. *n* shows the next model, and *q* quits.

*plan* _MODEL_ [*--memory* _SIZE_] [*-c*|*--context* _N_] [_OPTIONS_...]
	Shows whether a model fits, the flags that *run* would add, and a range for the
	speed. It needs no daemon. _MODEL_ may also be a URL, a Hugging Face
	_OWNER/NAME_[:_QUANT_], or a download whose shards have all begun to arrive. The
	exit status is 0 even if the model does not fit, so a script should read _fits_ in
	the JSON. For a whole repository, the JSON is an array. A busy web server is asked up
	to five more times.

	The memory is by default what is free now, plus what a running daemon's arena has.
	A tenth of it, and 256 MiB at least, is kept as a margin, and the arena needs 64
	MiB. The context is by default the model's own, or a shorter one if that would
	leave the arena less than half of the memory. Layers that only draft (MTP), and a
	table that llama.cpp can leave on the disk, do not count as dense weights. A model
	that exceeds one of the daemon's limits does not fit.

	*--cache-type-k* _TYPE_, *--cache-type-v* _TYPE_ and *--parallel* _N_ are as in
	llama.cpp, and so are *-ctk*, *-ctv* and *-np*. *plan* assumes one sequence, while
	llama-server has four, and each has a recurrent state in a hybrid model. *--arena*
	_SIZE_ gives the arena's limit. For a few architectures the KV cache is only rough,
	and *plan* says so. For safetensors it gives neither a KV cache nor a speed.

	A token's predicted time has two parts. One is for computing, at the measured
	speed of the memory and the kernels. The other is for reading the bytes that miss,
	at the disk's speed and latency. The misses follow from the model's profile, or
	else are guessed from the share of its experts that a token uses. The system's
	daemon gives out only the profiles of models that *models* lists.

	*--cores* _N_, *--disk-speed* _SIZE_ and *--memory-speed* _SIZE_ describe another
	machine. *--profile* _FILE_ says how the model uses its experts, and may come from
	another quantisation. *--no-speed* measures and predicts nothing. For a remote model,
	the disk is measured with a temporary file of 64 MiB in ~/.cache. The JSON has
	_disturbed_ if other programs got in the way.

*bench* _MODEL_ [*--stock*] [_OPTIONS_...] [*--* _FLAGS_...]
	Measures this machine, starts llama-server with _FLAGS_, and times two requests.
	With *--stock*, it first times llama-server without expertd, and compares the texts
	and the probabilities of the 32 likeliest tokens at 8 positions. Both runs then get
	the flags that *run* would add, and *--no-repack*, without which stock cannot load a
	model that is larger than the RAM. To compare with stock's default, put *--repack* in
	_FLAGS_.

	*--server* _PROGRAM_ names the llama-server, and *--arena* and *--no-tune* are as for
	*run*. *--prompt-tokens* _N_ and *--tokens* _N_ set the size of a request, by default
	512 and 64. No cache is emptied, and *--arena* does not limit stock. To give both the
	same memory, stop the daemon, and put *systemd-run --user --scope -p MemoryMax=8G*
	in front.

*doctor* [*--* _COMMAND_...]
	Checks the daemon, permissions, io_uring, O_DIRECT and huge pages, and whether the
	command would be paged and fit in memory. The command's program is stopped before
	its main function, so a script cannot be checked. A running daemon is asked to open
	the model. Without a command, it looks for llama.cpp, Ollama, LM Studio and
	KoboldCpp in their usual places.

*trace* [*-o*|*--output* _FILE_] [*--pid* _PID_] [*--model* _NAME_] [*--tokens* _N_] [*--arena* _SIZE_] [*--* _COMMAND_...]
	Records which experts one model chooses for each generated token, in one process
	and its descendants. By default, it follows the first process and model that choose
	any. Concurrent requests and speculative decoding are recorded as batches. A prompt
	is left out, unless its batch also generates, or it has at most 128 tokens that all
	pass through the last layer. A _COMMAND_ is run as by *run*. Without one, the
	recording ends at Ctrl-C or after _N_ tokens.

*simulate* _TRACE_ [*--slots* _N_]
	Replays a trace through the daemon's eviction policy, LRU and the optimal policy,
	and compares their misses. _N_ is the number of experts that the simulated arena
	holds, or a percentage of all experts.

# STEERING THE DAEMON

*pin* _MODEL_ [_CHOICE_], *unpin* _MODEL_ [_CHOICE_]
	*pin* keeps experts in the arena until *unpin* releases them. Pins may take seven
	eighths of the arena's limit, and must leave room for four of the largest slices.
	By default, *pin* takes the most used experts, up to 25% of the limit, and *unpin*
	removes all of your pins on the model.

	Pins belong to a user and a file. They follow a file that is moved, but a copy or a
	fine-tune has its own. If the file is gone, give *unpin* the path or name that
	*models* shows, and no _CHOICE_.

*load* _MODEL_ [_CHOICE_], *evict* _MODEL_ [_CHOICE_]
	*load* reads experts into the arena now, the most used first, and may push out
	others that are not in use. *evict* drops experts and returns their memory to the
	system. By default, both take all of the model's experts.

*mirror* _MODEL_ _DIR_ [*--system*], *mirror --remove* _MODEL_ [_DIR_] [*--system*], *mirror --list*
	Copies a model to another drive, adopts a copy that is there, or resumes one that
	was cut short. It never overwrites another file, and *--remove* leaves the copy.
	Nobody can read the copy who cannot read the model, and a drive that cannot ensure
	that is refused. Mirrors are listed in ~/.config/expertd/mirrors, or for all users,
	with *--system*, in /etc/expertd/mirrors.

	The daemon compares a mirror with the model after each restart, and uses only the
	parts that it has compared. If a daemon is running, *mirror* waits for the
	comparison. A mirror that differs, changes, fails or is silent for 5 seconds is
	dropped until the model is next loaded.

*profile save*|*load* _MODEL_ _FILE_, *profile show* _MODEL_|_FILE_ [*--top* _N_]
	*save* writes the daemon's profile of a model to _FILE_, and *load* replaces it
	with the one in _FILE_. *show* says how unevenly each layer uses its experts, by the
	Gini coefficient and by the share of the _N_ most used experts.

*resize* _SIZE_|_auto_, *reload*
	*resize* changes the arena's limit until the next reload or restart. *reload* makes
	the daemon read its configuration again. Both wait for the arena's new size, and
	print it.

*restore* [*--config* _FILE_]
	Reads pinned experts back into the arena, without waiting for a client to open
	their models. expertd-restore.service runs this with /etc/expertd/models.conf
	whenever the system's daemon starts.

	_FILE_ lists further models to load or pin. Each *Model=*_PATH_ starts an entry,
	and *Layers=* and *Experts=* narrow it to some experts. *Pin=* is yes, no, or a
	_SIZE_ up to which the most used experts are pinned. *Load=* is yes (the default)
	or no. Taking an entry out of the file does not unpin its model.

These options make up a _CHOICE_ of experts:

*--layers* _LIST_, *--experts* _LIST_, *--all*
	Only these layers, only these experts of each layer, or every expert. A _LIST_ is
	like 0,3,8-11.

*--size* _SIZE_, *--profile* _FILE_
	Only the most used of the chosen experts, up to _SIZE_, which may be a percentage
	of the arena's limit. Their use is taken from _FILE_, or else from the daemon's profile.
	An expert that has never been used is left out.

# FIGURES

Hits, Stalled
	The share of slices that were resident when they were asked for, and how long
	clients have waited for the others.

Read
	What the daemon has read. llama.cpp's process reads a mapped model by itself, so
	only the last line of *run* counts that.

Guesses, Uploaded
	The slices that were read on a guess, and the bytes of experts that went to a GPU.

Fallback
	Reads that could not take the fast path. *doctor* gives the cause.

RESIDENT
	How much of a model is in the arena, or "mapped" if it needs no room there.

TOKENS/S, PROMPT/S
	A client's speed in its last 5 to 10 seconds of generation, and of prompts.
	Rejected drafts count. A batch is generation if it has up to 32 tokens that all pass
	through every layer.

DEVICE, SHARE, BUSY, DISK/S
	A drive as MAJOR:MINOR (see *lsblk*), its part of the bytes read, the part of the
	time in which it was reading, and its speed in that time.

Ops, DECODE, PREFILL (with *--verbose*)
	Multiplications by experts, for a few tokens and for many.

Loop, IN FLIGHT, WINDOW (with *--verbose*)
	The longest that the daemon has worked without answering anyone, the bytes that are
	being read from a drive, and the most that the daemon reads from it at once.

A client's verdict is on prompts or on generation, whichever has taken more time.
*stats* judges its recent work, and *run* the whole run. From how long the client has
waited and computed, *expertctl* estimates the gain from twice the drives, twice the
arena and twice the threads, and reports the largest. The gain from threads is an upper
bound, since the memory's bandwidth may keep them from helping.

In the JSON of *stats*, the arena's limit is _target_bytes_ and its size is
_arena_bytes_. _min_bytes_ is ArenaMin=, and _limited_by_ says what sets the size. Pins
on models that are not loaded are _absent_pins_, and each model has _mapped_. Each
client has _generation_speed_, _prompt_speed_, _threads_, _most_threads_ (its -t), and a
_verdict_, which is null or has _limit_, _gain_ and _text_. That _limit_ is disk, memory
or compute, and a GPU counts as compute.

The output of *--prometheus* describes each metric, and is meant for node_exporter's
textfile folder. For a speed, divide the rate of expertd_client_generated_tokens_total by
that of expertd_client_generation_seconds_total.

# OUTPUT FILES

*trace* and *profile save* replace an existing file only if it is empty or of their own
kind, and only once the new one is complete. The new file keeps the old one's mode, and
its owner where that is allowed. If the model is private, only you can read a new file.
Pipes and devices are written to directly.

# ENVIRONMENT

EXPERTD_SOCKET
	The daemon to use. Otherwise the system's is tried, then the user's.

HF_TOKEN, HF_ENDPOINT, MODEL_ENDPOINT
	For *plan*: the token for a gated or private repository, and another address
	for the Hub. The token goes only to that address. The usual proxy variables,
	such as https_proxy, apply.

HF_TOKEN_PATH, HF_HOME, HF_HUB_DISABLE_IMPLICIT_TOKEN
	Without HF_TOKEN, *plan* uses the token that *hf auth login* has saved. These
	variables move that file or turn it off, as they do for Hugging Face's tools.

SSL_CERT_FILE
	For *plan*: the certificates to trust, in place of the system's.

XDG_CACHE_HOME, XDG_CONFIG_HOME, XDG_STATE_HOME
	These take the places of ~/.cache, ~/.config and ~/.local/state.

NO_COLOR
	Turns colour off.

*expertd-llama*(7) has the variables that act inside llama.cpp.

# EXIT STATUS

0 on success, 1 on failure, 2 on wrong usage. *run* ends as its command did, with
its status or by its signal. If it cannot start the command, it exits with 126 or
127, as a shell does.

# SEE ALSO

*expertd*(8), *expertd-llama*(7), *expertd-files*(5), *expertd-mlp*(1)
