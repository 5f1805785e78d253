"""Generates GGUF models with random weights that stock llama.cpp runs.

A model may replay a trace. Its token [t] embeds as a long vector along axis t, which the random layers hardly
turn. Each router maps that axis to the trace's experts for step t, and the head maps it to [t+1]. So greedy
decoding routes as the trace did, with real kernels and real reads.
"""

import argparse
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from tools.blocks import block_shape, random_weights
from tools.traces import Trace

CHARACTERS = ["<unk>", "<s>", "</s>", "\N{LOWER ONE EIGHTH BLOCK}", "\n", "\t", *map(chr, range(33, 127))]
HEAD_SIZE = 128
SSM_KERNEL, SSM_STATE, SSM_HEADS = 4, 128, 4
REPLAY_LENGTH = 1000.0

# Gate, up and down, for one layer after another: 4.9 bits a weight, like a usual mixed quantisation.
MIXED = (
    ("IQ4_XS", "IQ4_XS", "Q5_K"),
    ("Q4_K", "Q4_K", "Q5_K"),
    ("IQ4_XS", "IQ4_XS", "Q6_K"),
    ("Q4_K", "Q4_K", "Q5_K"),
    ("IQ4_XS", "IQ4_XS", "Q5_K"),
    ("Q4_K", "Q4_K", "Q6_K"),
)


@dataclass(frozen=True)
class Spec:
    architecture: str = "qwen3moe"  # or nemotron_h_moe (ReLU squared, no gate), or qwen3 (dense)
    layers: int = 3
    experts: int = 64
    top_k: int = 4
    embedding: int = 256
    width: int = 256
    types: tuple[tuple[str, str, str], ...] = MIXED
    context: int = 4096
    alignment: int = 32
    version: int = 3
    seed: int = 0


@dataclass(frozen=True)
class Weights:
    name: str
    shape: tuple[int, ...]
    kind: str = "F32"
    values: NDArray[np.float32] | None = None  # random if there are none


def replay_prompt(first: int, length: int) -> str:
    return "".join(f"[{t}]" for t in range(first, first + length))


def _norm(name: str, size: int) -> Weights:
    return Weights(f"{name}.weight", (size,), values=np.ones(size, np.float32))


def _kv_heads(spec: Spec) -> int:
    return max(spec.embedding // HEAD_SIZE // 4, 1)


def _attention(spec: Spec, block: str) -> Iterator[Weights]:
    size, kv_size = spec.embedding, _kv_heads(spec) * HEAD_SIZE
    yield _norm(f"{block}.attn_norm", size)
    for name, rows in ("q", size), ("k", kv_size), ("v", kv_size), ("output", size):
        yield Weights(f"{block}.attn_{name}.weight", (rows, size), "Q4_K")


def _mamba(spec: Spec, block: str) -> Iterator[Weights]:
    size = spec.embedding
    yield _norm(f"{block}.attn_norm", size)
    yield Weights(f"{block}.ssm_in.weight", (2 * size + 2 * SSM_STATE + SSM_HEADS, size))
    yield Weights(f"{block}.ssm_conv1d.weight", (size + 2 * SSM_STATE, SSM_KERNEL))
    yield Weights(f"{block}.ssm_conv1d.bias", (size + 2 * SSM_STATE,))
    yield Weights(f"{block}.ssm_dt.bias", (SSM_HEADS,))
    yield Weights(f"{block}.ssm_a", (SSM_HEADS, 1), values=-np.ones(SSM_HEADS, np.float32))
    yield Weights(f"{block}.ssm_d", (SSM_HEADS, 1))
    yield Weights(f"{block}.ssm_norm.weight", (1, size))
    yield Weights(f"{block}.ssm_out.weight", (size, size))


def _feed_forward(
    spec: Spec, block: str, layer: int, suffix: str, count: tuple[int, ...]
) -> Iterator[Weights]:
    gate, up, down = spec.types[layer % len(spec.types)]
    if spec.architecture != "nemotron_h_moe":
        yield Weights(f"{block}.ffn_gate{suffix}.weight", (*count, spec.width, spec.embedding), gate)
    yield Weights(f"{block}.ffn_up{suffix}.weight", (*count, spec.width, spec.embedding), up)
    yield Weights(f"{block}.ffn_down{suffix}.weight", (*count, spec.embedding, spec.width), down)


def _mixture(spec: Spec, block: str, layer: int, trace: Trace | None) -> Iterator[Weights]:
    router = None
    if trace:
        router = np.zeros((spec.experts, spec.embedding), np.float32)
        steps = np.arange(len(trace.choices))[:, None]
        router[trace.choices[:, layer], steps] = np.linspace(0.3, 0.28, spec.top_k)
    yield Weights(f"{block}.ffn_gate_inp.weight", (spec.experts, spec.embedding), values=router)
    yield from _feed_forward(spec, block, layer, "_exps", (spec.experts,))


def _layer(spec: Spec, layer: int, trace: Trace | None) -> Iterator[Weights]:
    if spec.architecture == "nemotron_h_moe":
        block = f"blk.{2 * layer + 1}"
        yield from (_attention if layer else _mamba)(spec, f"blk.{2 * layer}")
        yield _norm(f"{block}.attn_norm", spec.embedding)
        yield Weights(f"{block}.exp_probs_b.bias", (spec.experts,))
        yield from _feed_forward(spec, block, layer, "_shexp", ())
    else:
        block = f"blk.{layer}"
        yield from _attention(spec, block)
        yield _norm(f"{block}.attn_q_norm", HEAD_SIZE)
        yield _norm(f"{block}.attn_k_norm", HEAD_SIZE)
        yield _norm(f"{block}.ffn_norm", spec.embedding)
    if spec.architecture == "qwen3":
        yield from _feed_forward(spec, block, layer, "", ())
    else:
        yield from _mixture(spec, block, layer, trace)


def _tensors(spec: Spec, n_tokens: int, trace: Trace | None) -> Iterator[Weights]:
    shape = (n_tokens, spec.embedding)
    embeddings = head = None
    if trace:
        steps = np.arange(len(trace.choices))
        embeddings, head = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        embeddings[: len(CHARACTERS), 0] = embeddings[len(CHARACTERS) + steps, steps] = REPLAY_LENGTH
        head[len(CHARACTERS) + np.roll(steps, -1), steps] = 1
    yield Weights("token_embd.weight", shape, values=embeddings)
    yield _norm("output_norm", spec.embedding)
    yield Weights("output.weight", shape, values=head)
    for layer in range(spec.layers):
        yield from _layer(spec, layer, trace)


def _describe_hybrid(writer: gguf.GGUFWriter, spec: Spec) -> None:
    writer.add_block_count(2 * spec.layers)
    writer.add_head_count_kv([0, 0] + [_kv_heads(spec), 0] * (spec.layers - 1))
    writer.add_feed_forward_length([0, spec.width] * spec.layers)
    writer.add_layer_norm_eps(1e-6)
    writer.add_expert_shared_count(1)
    writer.add_expert_shared_feed_forward_length(spec.width)
    writer.add_ssm_conv_kernel(SSM_KERNEL)
    writer.add_ssm_inner_size(spec.embedding)
    writer.add_ssm_state_size(SSM_STATE)
    writer.add_ssm_time_step_rank(SSM_HEADS)
    writer.add_ssm_group_count(1)


def _describe(writer: gguf.GGUFWriter, spec: Spec, tokens: list[str]) -> None:
    writer.add_name("generated by expertd's tools, with random weights")
    writer.add_custom_alignment(spec.alignment)
    writer.add_context_length(spec.context)
    writer.add_embedding_length(spec.embedding)
    writer.add_head_count(spec.embedding // HEAD_SIZE)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-6)
    if spec.architecture == "nemotron_h_moe":
        _describe_hybrid(writer, spec)
    else:
        writer.add_block_count(spec.layers)
        writer.add_head_count_kv(_kv_heads(spec))
        writer.add_feed_forward_length(spec.width)
    if spec.architecture != "qwen3":
        writer.add_expert_count(spec.experts)
        writer.add_expert_used_count(spec.top_k)
        writer.add_expert_feed_forward_length(spec.width)

    kind = gguf.TokenType
    kinds = [kind.UNKNOWN, kind.CONTROL, kind.CONTROL] + [kind.NORMAL] * (len(CHARACTERS) - 3)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types(kinds + [kind.USER_DEFINED] * (len(tokens) - len(kinds)))
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)


def generate(path: Path, spec: Spec, trace: Trace | None = None) -> Path:
    """In a prompt, each ASCII character is a token, and so is each [t] of the trace."""
    if trace and len(trace.choices) > spec.embedding:
        raise ValueError(f"an embedding of {spec.embedding} cannot replay {len(trace.choices)} tokens")
    tokens = CHARACTERS + [f"[{t}]" for t in range(len(trace.choices) if trace else 0)]
    tensors = list(_tensors(spec, len(tokens), trace))
    writer = gguf.GGUFWriter(path, spec.architecture)
    _describe(writer, spec, tokens)
    for tensor in tensors:
        weights, size = block_shape(tensor.kind)
        n_bytes = int(np.prod(tensor.shape)) // weights * size
        writer.add_tensor_info(
            tensor.name, tensor.shape, np.dtype(np.float32), n_bytes, gguf.GGMLQuantizationType[tensor.kind]
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(spec.seed)
    for tensor in tensors:
        writer.write_tensor_data(
            random_weights(rng, tensor.kind, tensor.shape) if tensor.values is None else tensor.values
        )
    writer.close()

    # Versions 2 and 3 have one layout on a little-endian machine.
    with path.open("r+b") as file:
        file.seek(4)
        file.write(struct.pack("<I", spec.version))
        # Or the first direct reads would wait for the writing, however long that takes.
        file.flush()
        os.fsync(file.fileno())
    return path


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Generate a small Mixture-of-Experts model with random weights."
    )
    parser.add_argument("path", type=Path)
    generate(parser.parse_args().path, Spec(layers=12, experts=64, embedding=512))


if __name__ == "__main__":
    main()
