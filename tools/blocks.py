"""Random weights in ggml's storage types, made without quantising, so that gigabytes take seconds."""

from functools import cache

import gguf
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

DEVIATION = 0.03
POOL_WEIGHTS = 1 << 23

# Where a block keeps its 16-bit scale.
SCALE_AT = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208, "TQ1_0": 52, "TQ2_0": 64}
# The second 16-bit field of these types is an offset. This multiple of the scale centres the values.
CENTRE = {"Q4_1": -7.5, "Q5_1": -15.5, "Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}


def block_shape(kind: str) -> tuple[int, int]:
    """Weights and bytes in a block."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


def _set_scales(blocks: Bytes, kind: str, scales: NDArray[np.float64]) -> None:
    fields = np.stack([scales, scales * CENTRE[kind]] if kind in CENTRE else [scales], axis=1)
    at = SCALE_AT.get(kind, 0)
    blocks[:, at : at + 2 * fields.shape[1]] = fields.astype(np.float16).view(np.uint8)


@cache
def _pool(kind: str) -> Bytes:
    rng = np.random.default_rng(0)
    ggml_type = gguf.GGMLQuantizationType[kind]
    weights, size = block_shape(kind)
    if weights == 1:
        values = rng.standard_normal(POOL_WEIGHTS, dtype=np.float32) * np.float32(DEVIATION)
        return gguf.quants.quantize(values, ggml_type).view(np.uint8).reshape(-1, size)

    blocks = rng.integers(0, 256, (POOL_WEIGHTS // weights, size), dtype=np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = 120
        return blocks
    _set_scales(blocks, kind, np.ones(len(blocks)))
    scale = DEVIATION / float(gguf.quants.dequantize(blocks[:256], ggml_type).std())
    _set_scales(blocks, kind, rng.choice([-scale, scale], len(blocks)))
    return blocks


def random_weights(rng: np.random.Generator, kind: str, shape: tuple[int, ...]) -> Bytes:
    """Zero-mean weights. Each matrix is a different window of one pool of blocks."""
    pool = _pool(kind)
    weights, size = block_shape(kind)
    n_blocks = int(np.prod(shape)) // weights
    window = min(int(np.prod(shape[-2:])) // weights, len(pool) // 2)
    starts = rng.choice(len(pool) - window, -(-n_blocks // window), replace=False)
    blocks = np.concatenate([pool[start : start + window] for start in starts])[:n_blocks]
    return blocks.reshape(*shape[:-1], shape[-1] // weights * size)
