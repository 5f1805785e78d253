expertd-mx(3)

# NAME

expertd-mx - run the MoE blocks of an FP8 checkpoint on the CPU

# SYNOPSIS

*#include <expertd-mx.h>*

Build with the flags of *pkg-config --cflags --libs expertd-mx*.

# DESCRIPTION

The header documents each function. *expertd_mx_block*() runs a whole block.
*expertd_mx_layer*() runs one for experts that the caller has chosen.
*expertd_mx_mlp*() runs one MLP whose weights are in memory, as AWS Neuron's
mlp_deepseek_mx does. An arena with room for one matrix is enough, and the
workspace takes about 0.5 MiB a token at DeepSeek's size.

# CHECKPOINTS

Tensors' names may have any prefix. If several prefixes have experts, the one with
the most layers is used, but never one with "mtp" in it.

A block is called mlp, ffn or block_sparse_moe, and holds experts._N_ and
shared_experts or shared_expert. Its matrices are gate_proj, up_proj and down_proj,
or w1, w3 and w2. Their scales are weight_scale_inv, weight_scale or scale, in F32,
BF16, F16 or F8_E8M0. The router is gate.weight, in F32, BF16 or F16. Some types
add e_score_correction_bias, expert_bias or shared_expert_gate.weight.

The keys num_experts_per_tok, n_group, topk_group, norm_topk_prob, routed_scaling_factor
and hidden_act of config.json, or of its text_config, have the meanings and defaults
that Transformers gives them for that model_type. hidden_act may be silu, gelu,
gelu_pytorch_tanh, quick_gelu or relu.

The type decides scoring_func (sigmoid or softmax) and topk_method (noaux_tc or greedy).
A key is refused by name if it contradicts the type, or if expertd cannot follow it, as
with swiglu_limit or the method group_limited_greedy.

# ACCURACY

*expertd_mx_block*() keeps its activations in float32. Against the same weights
dequantised, each token's relative error is within 10^-5 in the L2 norm.

Over a batch, a converted model's relative error against its source is within 2^-4. The
reason is that one rounding to E4M3 errs by at most 2^-4, or by 2^-4 / sqrt(3) in the
root mean square, and the squares of three matrices' errors add up.

*expertd_mx_mlp*() and *expertd_mx_layer*() also round activations to FP8, as
accelerators do. For an input x and the gate, up and down weights Wg, Wu and Wd:

. They compute m = activation(x Wg) \* (x Wu), in float32.
. They round each run of 32 values of a token's m to E4M3, with ties to even. Its
  scale is 2^(floor(log2(max |m|)) - 7), and at least 2^-127.
  *expertd_mx_quantize*() makes inputs in the same way.
. They round m Wd to the output's type. An output of routed experts is added in
  float32, and the sum is rounded again.

A NaN element or a scale byte of 255 gives NaN. The instruction set and the batch
size may change the last bits of a result. The schedule, the number of threads and
the state of the arena never do.

# LAYOUTS

These are AWS Neuron's layouts, which *expertd_mx_mlp*() takes. T is the number of
tokens, h indexes the hidden size H, and i the intermediate size I. Both sizes are
multiples of 512, and division rounds down. Native scales have a byte for each 32
elements.

```
Tensor          Shape                           Place of an element
Input           [T, H + 128*ceil(H/2048)]       h
  its scales    H + 128*(h/2048) + 32*(h%512/128) + 4*(h/512%4) + h%128/32
Gate, up        [128, H/512, I/512, 4, 128, 4]  [h%512/4, h/512, i/512,
                                                 i%4, i%512/4, h%4]
  native scales [16, H/512, I/512, 4, 128]      [h%512/32, h/512, i/512,
                                                 i%4, i%512/4]
Down            [128, I/512, H, 4]              [i%512/4, i/512, h, i%4]
  native scales [16, I/512, H]                  [i%512/32, i/512, h]
```

Compact scales have a byte for each block of 128 x 128, in the shape [H/128, I/128],
or [I/128, H/128] for down. Row-major weights are as in a checkpoint: [out, in], with
float32 scales [out/128, in/128].

# SEE ALSO

*expertd-mlp*(1), *expertctl*(1)
