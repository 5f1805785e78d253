expertd-mlp(1)

# NAME

expertd-mlp - run one case of DeepSeek's MXFP8 MLP

# SYNOPSIS

*expertd-mlp* [_OPTIONS_...] _IN.safetensors_ _OUT.safetensors_

# DESCRIPTION

_IN_ holds *hidden*, *gate_weight*, *up_weight* and *down_weight* (F8_E4M3),
*gate_scale*, *up_scale* and *down_scale* (U8), and optionally *routed_output*, in
the layouts of expertd-mx.h. Its metadata may give *activation* (SiLU, GELU,
GELU_Tanh_Approx, Swish or ReLU), *compact_scales* (true or false) and
*output_dtype* (bfloat16, float16 or float32). _OUT_ gets the tensor *output*.

# OPTIONS

*--threads* _N_
	By default, one for each processor.

*--schedule* _auto_|_hoisted_|_streamed_

*--path* _auto_|_portable_|_avx2_|_avx512_

# EXIT STATUS

0 on success, 1 on failure, 2 on wrong usage.

# SEE ALSO

*expertctl*(1)
