expertd-mlp(1)

# NAME

expertd-mlp - run a MoE layer of an FP8 checkpoint, or one MXFP8 MLP

# SYNOPSIS

*expertd-mlp* [_OPTIONS_...] _CHECKPOINT_ [*--layer* _N_] [*--input* _IN_ *--output* _OUT_]

*expertd-mlp* [_OPTIONS_...] _CASE.safetensors_ _OUT.safetensors_

# DESCRIPTION

The first form runs a layer's whole block: its router, its routed experts and its
shared expert. _CHECKPOINT_ is a folder of safetensors with a config.json. Experts
come from the daemon's arena, so start it with *expertctl run* unless a daemon is
running. Without *--input*, it times the layer on random hidden states.

The second form runs one MLP. _CASE_ holds *hidden*, *gate_weight*, *up_weight* and
*down_weight* (F8_E4M3), *gate_scale*, *up_scale* and *down_scale*, and optionally
*routed_output*. The input is packed, as [T, ...] or [B, S, ...]. The weights are in
one of Neuron's layouts with U8 scales, or row-major with a checkpoint's scales.
The metadata may give *activation* (SiLU, GELU, GELU_Tanh_Approx, Swish or ReLU),
*compact_scales* (true or false) and *output_dtype* (bfloat16, float16 or float32).
_OUT_ gets the tensor *output*.

# OPTIONS

*--layer* _N_
	By default, the first that has routed experts.

*--input* _IN_
	A safetensors file with one tensor, or with one called *hidden_states*. Its type
	is F32, BF16 or F16, and its last dimension is the model's hidden size.

*--output* _OUT_
	Gets the tensor *output*, in F32 and the input's shape. It replaces only an
	earlier output.

*--tokens* _N_, *--repeats* _N_
	The size and the number of the random batches; by default, 1 and 5.

*--json*
	Prints each timing as one line of JSON.

*--threads* _N_
	By default, one for each processor.

*--schedule* _auto_|_hoisted_|_streamed_
	For the second form.

*--path* _auto_|_portable_|_avx2_|_avx512_

# EXIT STATUS

0 on success, 1 on failure, 2 on wrong usage.

# SEE ALSO

*expertctl*(1)
