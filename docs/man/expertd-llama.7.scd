expertd-llama(7)

# NAME

expertd-llama - what expertd changes in llama.cpp

# DESCRIPTION

*expertctl run* loads the library libexpertd-llama.so into llama.cpp, which makes
it a client of *expertd*(8). Where *expertctl* cannot be the parent, name that library
in LD_PRELOAD, and start a daemon yourself.

A program's children are paged too, even if it clears their environment. sudo, and
launchers that are static or written in Go, can drop the library all the same.
*expertctl* then names the process that is not paged. A program may fork, or close all
its descriptors between two calls of llama_decode(). The model is then opened again by
its path, and goes on unpaged if it has moved.

# FLAGS THAT IT OVERRIDES

Some of llama.cpp's flags would defeat paging, so expertd overrides them and says so. It
does so too if they come from a LLAMA_ARG\_\* variable, config.ini or a router's preset.

*--no-mmap*, *--direct-io*, *--load-mode* none or dio, *--repack*
	These would copy the model, and are ignored. A draft model is not repacked either.
	The exception is a model that is left wholly to llama.cpp, as described below.

*--mlock*, *--load-mode* mlock or mmap+mlock
	Only the dense weights are locked.

*--fit*
	llama.cpp does not count the experts, honours a cgroup's limit, and treats the
	arena above ArenaMin= as free. If it chooses a context that leaves the arena too
	little, a warning names a *-c* that fits.

*--lazy-mode*
	The table that stays on the disk is never locked, copied or watched for changes.

*--check-tensors* still reads the whole model, and flags such as *--cpu-moe*,
*--n-cpu-moe*, *-ot* and *--no-op-offload* work as usual.

A model is left wholly to llama.cpp if you gave *--repack*, if you turned mmap off and
a GPU computes prompts, or if expertd has no kernels for the processor. That happens
only if its files take at most three quarters of the memory, and you have neither given
*--strict* nor set the arena's limit.

# FLAGS THAT IT ADDS

The page docs/tuning.md lists these flags. The larger batches and llama-server's caches
together may take 30% of the memory that the arena could have, or more if the experts do
not need it. The batches come first. They stay as they are if you place tensors with
*-ts*, or with an *-ot* other than exps=CPU. A model that *-hf* has yet to download gets
only a smaller cache, until its next start. llama-bench and libraries such as
llama-cpp-python get no flags.

# KEPT PROMPTS

*expertctl run --keep-prompts* adds *--no-cache-idle-slots* and *--slot-save-path*, and
uses the server's own /slots calls. Whatever the server's clients save in the folder of
*--slot-save-path* is deleted, unless you gave that flag yourself.

Changed slots are saved once the server has been quiet for a quarter of a second, and
saving takes at most a tenth of the time. They are restored at the start and after
*--sleep-idle-seconds*, and a request waits up to a second for that. A crash or a damaged
file costs only the computing. Conversations that begin alike take each other's slot.
A model on an image, such as a squashfs, keeps its prompts only while that stays mounted,
and only on Linux 6.8 or later.

# KERNELS

expertd's kernels give the same bits as those of the llama.cpp that they run in. Before
the first token, a trial compares the two, and ggml's kernels still compute every case
in which they differ. The summary of *expertctl run --verbose* says which kernels ran.

expertd's kernels need AVX2, and use AVX-512 VNNI if it is there. They take weights in
Q2_K to Q6_K, Q2_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, the IQ types, MXFP4, NVFP4, F8_E4M3,
BF16, F16 and F32, but not in Q1_0, TQ1_0 or TQ2_0. They leave AMX unused. A matrix must
have a multiple of 64 inputs, and an expert's matrix also a multiple of 32 outputs.

Their attention needs a cache in F16 or Q8_0, heads whose sizes are multiples of 64, a
mask that all heads share, and no ALiBi. It is not used with *-fa off*. If the summary
says "ggml's attention", generation may have to run all of *-t* from the 257th token on.

Results can differ from stock's in one case. If the KV cache holds an infinity or a
NaN, ggml may pass it to a token from which the mask hides it, and expertd does not.

# GPUS

llama.cpp uploads experts for batches of 32 tokens or more. They go from the arena
through 32 MiB of pinned memory for each GPU and context. With several Vulkan GPUs,
that takes a driver with VK_EXT_external_memory_host and a build as recent as 11669,
or else each upload costs one more copy. expertd touches no GPU that *-dev* leaves
out, except that it asks a static build once for its list of devices.

With *--moe-cache-mib*, the daemon sees only the experts that VRAM lacks, so hit
rates, profiles and traces describe those alone. If a read for that cache fails, the
process ends, since the cache would give wrong results.

On an integrated GPU, mmap stays on. The experts stay on the CPU if the model is
larger than the RAM and the GPU's own memory together. Where a GPU reports the host's
free memory as its own, *--fit* is told that the arena will give way.

# ENVIRONMENT

None of these changes the logits.

EXPERTD_KERNELS
	*0* leaves all weights and attention to ggml's kernels, and *avx2* keeps expertd's
	from using AVX-512.

EXPERTD_LOOKAHEAD
	While one layer generates, expertd guesses the next layer's experts with that
	layer's router, and reads them early. It stops by itself where the guesses are
	poor, and makes none for experts that a GPU computes. *0* turns the guessing off.
	In a long prompt, the whole next layer is read in any case.

EXPERTD_THREADS
	*fixed* always runs all the threads of *--threads* and *--threads-batch*.

EXPERTD_VERBOSE
	*1* has the effect of *expertctl run --verbose*.

# CAVEATS

expertd hashes a model's table of tensors and dense weights as it loads. Whenever the
file's size or timestamps change, the next token waits until they have been hashed
again. The process ends if they differ, or if experts that have a copy in VRAM have
changed. The KV cache keeps what older experts gave. A write that goes around the file
system, as to a mounted disk image, is missed. Truncating the file in the middle of a
token can end llama.cpp with SIGBUS, just as it can without expertd.

Builds up to 9222 warm up by routing to every expert. expertd turns that off in shared
builds, but a static one needs *--no-warmup*. With *-ub 1*, build 9222 keeps using that
graph by mistake, so stock needs LLAMA_GRAPH_REUSE_DISABLE=1 to give expertd's logits.
Older builds also save no checkpoints with a slot, so going back in a restored
conversation of a hybrid or sliding-window model computes it again.

The large batches that ZenDNN takes are not paged. Ollama before 0.30 is paged only for
older architectures, such as Mixtral, and with "PARAMETER use_mmap true". Without its
service, any Ollama can be started as *expertctl run -- ollama serve*.

# SEE ALSO

*expertctl*(1), *expertd*(8)
