"""A plain reference for the MXFP8 MLP, its layouts, and generated weights."""

import json
import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

ACTIVATIONS = ["SiLU", "GELU", "GELU_Tanh_Approx", "Swish", "ReLU"]
TYPES: dict[str, Any] = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}
STORED_TYPES = TYPES | {"U8": np.uint8, "F8_E4M3": ml_dtypes.float8_e4m3fn}
ELEMENTS = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
SCALES = np.append(np.exp2(np.arange(-127.0, 128)), np.nan).astype(np.float32)
PROJECTIONS = ("gate", "up", "down")


def quantise(values: Array) -> tuple[Array, Array]:
    """Elements and scale bytes, in blocks of 32 along the last axis."""
    blocks = values.astype(np.float32).reshape(*values.shape[:-1], -1, 32)
    scales = np.maximum((blocks.view(np.uint32) >> 23 & 0xFF).max(axis=-1), 7) - 7
    elements = (blocks.astype(np.float64) / SCALES[scales][..., None]).astype(np.float32)
    return elements.astype(ml_dtypes.float8_e4m3fn).view(np.uint8).reshape(values.shape), scales.astype(
        np.uint8
    )


def dequantise(elements: Array, scales: Array) -> Array:
    return np.asarray(ELEMENTS[elements] * np.repeat(SCALES[scales], 32, axis=-1))


def pack_input(elements: Array, scales: Array, padding: int = 0xFF) -> Array:
    tokens, hidden = elements.shape
    rows = np.full((tokens, hidden + 128 * math.ceil(hidden / 2048)), padding, np.uint8)
    h = np.arange(0, hidden, 32)
    rows[:, :hidden] = elements
    rows[:, hidden + 128 * (h // 2048) + 32 * (h % 512 // 128) + 4 * (h // 512 % 4) + h % 128 // 32] = scales
    return rows


@dataclass
class Matrix:
    """[out][in], with scales that are floats for blocks of 128 x 128, or bytes for 1 x 32."""

    elements: Array
    scales: Array

    def values(self) -> Array:
        if self.scales.dtype == np.uint8:
            return dequantise(self.elements, self.scales)
        return np.asarray(ELEMENTS[self.elements] * self.scales.repeat(128, axis=0).repeat(128, axis=1))

    def for_neuron(self, down: bool) -> tuple[Array, Array]:
        def tiles(array: Array, per_tile: int) -> Array:
            """From [n][k] to [k within a tile][tile][n]."""
            if not down:
                array = array.reshape(-1, 128, 4, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
            tiled = np.moveaxis(
                array.reshape(len(array), -1, per_tile, 4 if per_tile == 128 else 1), (2, 1), (0, 1)
            )
            columns = [len(array)] if down else [len(array) // 512, 4, 128]
            return np.ascontiguousarray(tiled).reshape(
                *tiled.shape[:2], *columns, *([4] if per_tile == 128 else [])
            )

        if self.scales.dtype == np.uint8:
            return tiles(self.elements, 128), tiles(self.scales, 16)
        return tiles(self.elements, 128), np.ascontiguousarray(self.scales.T.view(np.uint32) >> 23, np.uint8)


def random_matrix(rng: np.random.Generator, n_out: int, n_in: int, scales: str) -> Matrix:
    """`scales` is native, compact or free (not powers of two). Unit inputs give outputs near one."""
    elements = rng.integers(0, 256, (n_out, n_in), np.uint8)
    elements[elements & 0x7F == 0x7F] = 0
    exponent = round(-math.log2(100 * math.sqrt(n_in)))
    if scales == "native":
        return Matrix(elements, rng.integers(126 + exponent, 129 + exponent, (n_out, n_in // 32), np.uint8))
    exponents = rng.uniform(exponent - 1, exponent + 1, (n_out // 128, n_in // 128))
    return Matrix(elements, np.exp2(exponents if scales == "free" else exponents.round()).astype(np.float32))


def random_mlp(rng: np.random.Generator, hidden: int, intermediate: int, scales: str) -> list[Matrix]:
    shapes = (intermediate, hidden), (intermediate, hidden), (hidden, intermediate)
    return [random_matrix(rng, n_out, n_in, scales) for n_out, n_in in shapes]


def activate(g: Array, name: str) -> Array:
    gates = {
        "SiLU": lambda: 1 / (1 + np.exp(-g)),
        "GELU": lambda: (1 + np.vectorize(math.erf)(g / math.sqrt(2))) / 2,
        "GELU_Tanh_Approx": lambda: (1 + np.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) / 2,
        "Swish": lambda: 1 / (1 + np.exp(-1.702 * g)),
        "ReLU": lambda: g > 0,
    }
    with np.errstate(over="ignore"):
        return np.asarray(g * gates[name]())  # type: ignore[no-untyped-call]


def reference(x: Array, mlp: list[Matrix], activation: str = "SiLU") -> Array:
    gate, up, down = (matrix.values().astype(np.float64) for matrix in mlp)
    middle = dequantise(*quantise(activate(x @ gate.T, activation) * (x @ up.T)))
    return np.asarray(middle @ down.T, np.float32)


def write_safetensors(path: Path, tensors: dict[str, Array], metadata: dict[str, str] | None = None) -> Path:
    """The header is not padded, so that tensors are unaligned, as older writers left them."""
    names = {np.dtype(kind): name for name, kind in STORED_TYPES.items()}
    header: dict[str, Any] = {"__metadata__": metadata or {}}
    end = 0
    for name, array in tensors.items():
        header[name] = {
            "dtype": names[array.dtype],
            "shape": array.shape,
            "data_offsets": [end, end := end + array.nbytes],
        }
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for array in tensors.values():
            file.write(array.tobytes())
    return path


def checkpoint_tensors(prefix: str, mlp: list[Matrix]) -> dict[str, Array]:
    tensors = {}
    for name, matrix in zip(PROJECTIONS, mlp, strict=True):
        tensors[f"{prefix}.{name}_proj.weight"] = matrix.elements.view(ml_dtypes.float8_e4m3fn)
        tensors[f"{prefix}.{name}_proj.weight_scale_inv"] = matrix.scales
    return tensors


def write_checkpoint(folder: Path, shards: list[dict[str, Array]], top_k: int) -> Path:
    folder.mkdir()
    places: dict[str, str] = {}
    for number, tensors in enumerate(shards, 1):
        path = write_safetensors(folder / f"model-{number:05}-of-{len(shards):06}.safetensors", tensors)
        places |= dict.fromkeys(tensors, path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps({"num_experts_per_tok": top_k}))
    return folder
