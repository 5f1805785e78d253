expertctl(1)

# NAME

expertctl - run llama.cpp through expertd, and look after the daemon

# SYNOPSIS

*expertctl* _COMMAND_ [_OPTIONS_...]

# DESCRIPTION

*expertd*(8) keeps some of a Mixture-of-Experts model's experts in a piece of
shared memory, the _arena_, and reads the others from disk when they are needed.
This is called _paging_ them. *expertctl* runs programs with their experts paged,
and inspects and controls the daemon. The page docs/concepts.md defines
the other words that are used here.

# COMMANDS

Every command has *--help*, and all but *run* have *--json*. A _MODEL_ is a GGUF
file, any shard of one, or a folder of safetensors. It may also be a name or id from
*expertctl models*, or the name of a model in Hugging Face's cache or Ollama's.
If an engine has described a model to the daemon in a format of its own, you can
give that model only by its name or id.

*run* [*--arena* _SIZE_|_auto_] [*--keep-prompts*[=_SIZE_]] [*--no-tune*] [*--program* _FILE_] [*--strict*] [*--verbose*] *--* _COMMAND_...
	Runs llama.cpp, or an engine that uses libexpertd, with its experts paged, and
	passes on its exit status. The command gets each signal once. At the end, *run*
	prints the hit rate, the speed and a verdict, as *stats* does. A program or model
	that cannot be paged runs as it would without expertd, with a notice. With
	*--strict*, it fails instead. The same holds for each program that the command
	starts.

	It chooses llama.cpp's batch sizes and llama-server's caches to suit the memory,
	unless you have set them or give *--no-tune*. The first line names the flags that it
	added, and the logits are those of the same command with those flags. With --repack,
	a model that fits in memory is left to llama.cpp. See docs/llama.md. If the context
	does not fit in memory, *run* warns, and names one that does.

	*--keep-prompts* saves llama-server's prompts on disk, in up to _SIZE_ (16G by
	default), and restores them when it starts again. See docs/prompts.md. *--verbose*
	adds the counts of operations, the routers and the kernels to the summary.
	*--program* runs _FILE_, and the command's first word is then only its name.

	If no daemon is running, *run* starts an _automatic_ daemon for this user, which
	exits after a minute without clients or pins. If another daemon is using the
	user's state directory, the new one stores no pins or profiles, and *run* says so.
	It also starts one if a private model keeps this user from sharing the system's
	daemon. See docs/security.md.

	*--arena* sets the largest size of an automatic daemon's arena, even if that daemon
	is running already. If the automatic daemon dies, *run* starts it again, after a
	pause that begins at 0.5 s and doubles up to 64 s. If the kernel kills the command
	for lack of memory, *run* says so, and names the memory limit.

*wrap* [*--undo*] _PROGRAM_...
	Makes a llama.cpp program run as under *run*, whoever starts it and with whatever
	environment. A wrapper takes its place, and it is kept beside that as
	_PROGRAM_.before-expertd. *--undo* puts it back, unless an update has replaced the
	wrapper. If expertd is removed, the program still starts. See docs/llama.md.

*stop*
	Ends an automatic daemon, and waits until it has saved its state. Commands that
	still run go on without it, and do not start it again.

*prompts* [*--clear*]
	Lists the prompts that *run --keep-prompts* has kept, or deletes them all.

*stats* [*--verbose*|*--prometheus*], *models* [*--verbose*], *clients* [*--verbose*]
	Show the hit rate, bytes read, disk throughput, read latency and time
	stalled: in total, by model and by client. For each client they give its
	recent speed in tokens a second, and a _verdict_, which says whether the disk,
	compute or memory limits the client, and which one change would help most.

	*stats* also shows how much the arena may hold now (the budget) and what sets that,
	how many slices were read on a guess, and each device and mirror of an open model.
	*--verbose* adds the figures for developers, which the JSON always has.

	*stats* and *models* list your pins on models that are not loaded. An administrator
	sees everyone's. In the JSON of *stats*, these are the _absent_pins_.

*top* [*--model* _NAME_]
	Shows a live view, with maps of which experts are resident and which are used
	most. *n* shows the next model, and *q* quits.

*plan* _MODEL_ [*--memory* _SIZE_] [*-c*|*--context* _N_] [_OPTIONS_...]
	Shows whether a model fits in memory, and if not, the largest context that does.
	It gives the sizes of the dense weights, the experts, the KV cache and recurrent
	state, what is left for the arena, and the flags that *run* would add. A model past
	one of the daemon's limits does not fit, and that limit is named. It needs no daemon. Its exit status is 0 even
	if the model does not fit, so a script should read _fits_ in the JSON.

	It reads only headers, so _MODEL_ may also be an unfinished download, a URL, or a
	Hugging Face _OWNER/NAME:QUANT_. Without _:QUANT_, it compares the repository's
	models in a table, or a JSON array. For a folder of safetensors, the KV cache is
	not counted, since it depends on the engine, and no speed is predicted.

	*--cache-type-k* _TYPE_, *--cache-type-v* _TYPE_ and *--parallel* _N_ are as in
	llama.cpp, and so are *-ctk*, *-ctv* and *-np*. *--arena* _SIZE_ limits the arena.

	It also measures this machine, and predicts a range for the speed. *--cores* _N_,
	*--disk-speed* _SIZE_ and *--memory-speed* _SIZE_ describe another machine, with
	speeds in bytes a second. *--profile* _FILE_ says how the model uses its experts;
	by default that is the daemon's profile of it, if there is one. *--no-speed*
	skips both the measurement and the prediction.

*bench* _MODEL_ [*--stock*] [_OPTIONS_...] [*--* _FLAGS_...]
	Measures this machine, starts llama-server with the model paged, and times two
	requests. It prints a table with what a bug report needs, and a verdict.
	_FLAGS_ go to llama-server. With *--stock*, it first times llama-server without
	expertd, gives both runs --no-repack, and compares the text that they generate,
	and the probabilities of the likeliest tokens.

	*--server* _PROGRAM_ names the llama-server, and *--arena* and *--no-tune* are as for *run*.
	*--prompt-tokens* _N_ and *--tokens* _N_ set the size of a request, which by default
	has 512 tokens of prompt and generates 64.

*doctor* [*--* _COMMAND_...]
	Checks the daemon, permissions, io_uring, O_DIRECT and huge pages, and
	whether the command would be paged and fit in memory. It names the flags that *run*
	would add. Each fault comes with a remedy. Without a command, it looks for llama.cpp,
	Ollama, LM Studio and KoboldCpp in their usual places, and says for each whether it
	is paged, or which command makes it so.

	The command's program is loaded, but is stopped before its main function, so a
	script cannot be checked. If a daemon is running, *doctor* has it open the command's
	model, which reveals a FUSE mount that lacks *allow_other*. It also warns if direct
	reads of the model would go through the page cache, as on compressed btrfs.

*pin* _MODEL_ [_CHOICE_], *unpin* _MODEL_ [_CHOICE_]
	*pin* keeps experts in the arena until *unpin* releases them, even across restarts
	of the daemon. Pins may take seven eighths of the arena's _target_, the largest size
	that it is allowed. By default, *pin* takes the model's most used experts, up to
	25% of the target, and *unpin* removes all of your pins on the model.

	Pins belong to a user and a file, so a model and its fine-tune each have their
	own. If the file has been deleted or replaced, give *unpin* the path or name
	that *models* shows. The pins of such a file can only be removed all at once.

*load* _MODEL_ [_CHOICE_], *evict* _MODEL_ [_CHOICE_]
	*load* reads experts into the arena now, the most used first, and *evict* drops them
	and returns their memory to the system. By default, both take all of the model's
	experts. *load* may push out experts that are not in use, and reports how many of
	the chosen ones are in the arena at the end.

*mirror* _MODEL_ _DIR_ [*--system*], *mirror --remove* _MODEL_ [_DIR_] [*--system*], *mirror --list*
	Copies a model to a directory on another drive, or adopts a copy that is there.
	Programs that load the model from then on read from both drives. Run it again to
	resume a copy that was cut short. It never overwrites another file, and
	*--remove* leaves the copy on the drive. Nobody can read the copy who cannot
	read the model. It needs no daemon, but if one is running,
	it waits until that daemon has compared the copy with the model.

	Mirrors are listed in $XDG_CONFIG_HOME/expertd/mirrors, or with *--system* in
	/etc/expertd/mirrors, which applies to all users.

*profile save*|*load* _MODEL_ _FILE_, *profile show* _MODEL_|_FILE_ [*--top* _N_]
	A profile is the daemon's count of each expert's hits and misses. When the model is
	next opened, the daemon reads its most used experts in advance. *save* writes the
	profile to _FILE_, and *load* replaces it with the one in _FILE_. *show* says how
	unevenly each layer uses its experts: it gives the Gini coefficient, and the share
	of uses that went to the _N_ most used experts.

*resize* _SIZE_|_auto_, *reload*
	*resize* changes the arena's target while clients run. *reload* makes the daemon
	read its configuration again.

*restore* [*--config* _FILE_]
	Reads the experts of stored pins back into the arena, without waiting for a client
	to open their models. If a model's file cannot be opened, its pins are kept, with a
	notice. expertd-restore.service runs this command with /etc/expertd/models.conf
	whenever the daemon starts.

	_FILE_ lists further models to load or pin. Each *Model=*_PATH_ starts an entry,
	and *Layers=* and *Experts=* narrow it to some experts. *Pin=* is yes, no, or a
	_SIZE_ up to which the most used experts are pinned. *Load=* is yes (the default)
	or no. Taking an entry out of the file does not unpin its model.

*trace* [*--output* _FILE_] [*--pid* _PID_] [*--model* _NAME_] [*--tokens* _N_] [*--* _COMMAND_...]
	Records which experts one model chooses for each generated token, in one process
	and its descendants. By default, it follows the first process and model that choose
	any. Concurrent requests and speculative decoding are recorded as batches, which
	include rejected tokens. The recording goes on after a llama-server has slept and
	loaded its model again.

	Prompts are left out, with two exceptions. A prompt's batch is recorded if it also
	generates tokens for other requests. A prompt of up to 128 tokens is recorded as a
	batch if the engine sends all of it through the last layer.

	If the output is a pipe that closes, _COMMAND_ keeps running.

*simulate* _TRACE_ [*--slots* _N_]
	Replays a trace through the daemon's eviction policy, LRU and the optimal policy,
	and compares their misses. _N_ is the number of experts that the simulated arena
	holds, or a percentage of all experts.

# CHOICE OF EXPERTS

These options make up the _CHOICE_ of *pin*, *unpin*, *load* and *evict*.

*--layers* _LIST_, *--experts* _LIST_
	Only these layers, or only these experts of each layer. A _LIST_ is like 0,3,8-11.

*--all*
	Every expert.

*--size* _SIZE_, *--profile* _FILE_
	Only the most used of the chosen experts, up to _SIZE_, which may be a percentage
	of the arena's target. Their use is taken from the profile in _FILE_, or else from
	the daemon's profile.

# OUTPUT FILES

*trace --output* and *profile save* overwrite an existing file only if it is empty,
or is itself a trace or a profile respectively. The new file takes the old one's
place when it is complete, and keeps the old one's mode and, where that is allowed,
its owner. If the daemon stops during a recording, what was recorded is kept unless
it would replace an older trace.
Pipes and devices are written to directly. If the model is private, only you can read a
new file.

# ENVIRONMENT

HF_TOKEN, HF_ENDPOINT, MODEL_ENDPOINT
	For *plan*: the token for a gated or private repository, and another address
	for the Hub. The token goes only to that address. The usual proxy variables,
	such as https_proxy, apply.

HF_TOKEN_PATH, HF_HOME, HF_HUB_DISABLE_IMPLICIT_TOKEN
	Without HF_TOKEN, *plan* uses the token that *hf auth login* has saved. These
	variables move that file or turn it off, as they do for Hugging Face's tools.

SSL_CERT_FILE
	For *plan*: the certificates to trust, in place of the system's.

EXPERTD_SOCKET
	The daemon to use. Otherwise the system's is tried, then the user's.

EXPERTD_KERNELS
	*0* leaves all weights and attention to ggml's kernels, and *avx2* keeps expertd's
	from using AVX-512. The logits are the same either way. The summary of *run --verbose*
	says which kernels ran.

EXPERTD_LOOKAHEAD
	*0* turns off lookahead, which guesses the next layer's experts and reads them
	early. The logits are the same either way.

EXPERTD_THREADS
	By default, llama.cpp's *-t* is the most threads that run, and fewer do while
	that is faster. *fixed* always runs them all. The logits are the same either way.

EXPERTD_VERBOSE
	*1* has the effect of *run --verbose*, also where the library is preloaded without *run*.

XDG_CACHE_HOME
	Kept prompts are in $XDG_CACHE_HOME/expertd/prompts, or else in ~/.cache/expertd/prompts.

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
its status or by its signal. If it cannot start the command, it exits with 126 or
127, as a shell does.

# SEE ALSO

*expertd*(8), *expertd-mlp*(1)
