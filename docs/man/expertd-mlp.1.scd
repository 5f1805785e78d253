expertd-mlp(1)

# NAME

expertd-mlp - run a MoE layer of an FP8 checkpoint, or one MXFP8 MLP

# SYNOPSIS

*expertd-mlp* [_OPTIONS_...] _CHECKPOINT_ [*--layer* _N_] [*--input* _IN_ *--output* _OUT_]

*expertd-mlp* [_OPTIONS_...] _CASE.safetensors_ _OUT.safetensors_

# DESCRIPTION

*expertd-mlp* computes part of an FP8 model on the CPU, so that you can time it or
check its results. *expertd-mx*(3) describes the checkpoints, the arithmetic
and the layouts.

The first form runs one layer's whole MoE block: its router, its routed experts and
its shared expert. _CHECKPOINT_ is a folder of safetensors with a config.json. Experts
come from the daemon's arena, so start the command with *expertctl run* unless a
daemon is running. Without *--input*, it times the layer on random hidden states.

The second form runs one MLP, and writes the tensor *output* to _OUT_. _CASE_ holds the
tensors *hidden*, *gate_weight*, *up_weight* and *down_weight* (F8_E4M3), and
*gate_scale*, *up_scale* and *down_scale*. It may also hold *routed_output*, which is
added to the result. *hidden* is the input, packed in FP8 with its scales, and its
shape is [tokens, ...] or [batch, sequence, ...]. The weights are in one of AWS
Neuron's layouts with U8 scales, or row-major with scales as in a checkpoint.

The metadata of _CASE_ may give *activation* (SiLU, GELU, GELU_Tanh_Approx, Swish or
ReLU), *compact_scales* (true or false) and *output_dtype* (bfloat16, float16 or
float32).

# OPTIONS

*--layer* _N_
	The layer to run. By default, the first that has routed experts.

*--input* _IN_
	The hidden states: a safetensors file that has only one tensor, or has a tensor
	called *hidden_states*. The tensor's type is F32, BF16 or F16, and its last
	dimension is the model's hidden size.

*--output* _OUT_
	The file for the tensor *output*, which is in F32 and has the input's shape. An
	existing file is overwritten only if it is an earlier output.

*--tokens* _N_, *--repeats* _N_
	The tokens in each random batch, and the number of batches. By default, 1 and 5.

*--json*
	Prints each timing as one line of JSON.

*--threads* _N_
	The number of threads. By default, one for each processor.

*--schedule* _auto_|_hoisted_|_streamed_
	For the second form: whether to decode all FP8 weights once at the start (hoisted),
	or each block of them when it is needed (streamed). auto hoists if each thread has
	576 tokens or more, and the decoded weights take at most twice the L3 cache.

*--path* _auto_|_portable_|_avx2_|_avx512_
	The instruction set to compute with. By default, the best that the processor has.

# EXIT STATUS

0 on success, 1 on failure, 2 on wrong usage.

# SEE ALSO

*expertctl*(1), *expertd-mx*(3)
