"""Copies a Transformers checkpoint, with its experts converted to FP8 in blocks of 128 x 128."""

import argparse
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

Array = NDArray[Any]

BLOCK = 128
LARGEST_ELEMENT = 448
SHARD_BYTES = 1 << 30
INDEX = "model.safetensors.index.json"
WEIGHT_SUFFIXES = {".bin", ".gguf", ".pt", ".pth", ".safetensors"}

EXPERT = re.compile(r".*\.(experts\.\d+|shared_experts?)\.((gate|up|down)_proj|w[123])\.weight")
# Some checkpoints stack a layer's experts in one tensor, with gate above up.
STACKED = {
    "input_linear.weight": ("gate", "up"),
    "output_linear.weight": ("down",),
    "experts.gate_up_proj": ("gate", "up"),
    "experts.down_proj": ("down",),
}


def quantise(name: str, matrix: Array) -> dict[str, Array]:
    """Each block is scaled so that its largest element is the largest of E4M3, as DeepSeek's are."""
    if matrix.ndim != 2 or any(side % BLOCK for side in matrix.shape) or not matrix.size:
        raise ValueError(f"{name} has the shape {list(matrix.shape)}, not two multiples of {BLOCK}")
    blocks = matrix.astype(np.float32).reshape(len(matrix) // BLOCK, BLOCK, -1, BLOCK)
    largest = np.abs(blocks).max(axis=(1, 3))
    if not np.isfinite(largest).all():
        raise ValueError(f"{name} is not finite")
    scales = np.maximum(largest / LARGEST_ELEMENT, np.finfo(np.float32).tiny)
    elements = (blocks / scales[:, None, :, None]).astype(ml_dtypes.float8_e4m3fn)
    return {name: elements.reshape(matrix.shape), f"{name}_scale_inv": scales}


def unstack(name: str, tensor: Array, hidden: int) -> Iterator[tuple[str, Array]]:
    for suffix, projections in STACKED.items():
        if not name.endswith(f".{suffix}") or tensor.ndim != 3:
            continue
        if tensor.shape[1 if projections == ("down",) else 2] != hidden:
            raise ValueError(f"{name} has the shape {list(tensor.shape)}, not [experts, outputs, inputs]")
        for expert, stacked in enumerate(tensor):
            for projection, matrix in zip(projections, np.split(stacked, len(projections)), strict=True):
                yield f"{name.removesuffix(suffix)}experts.{expert}.{projection}_proj.weight", matrix
        return
    yield name.replace(".router.layer.", ".gate."), tensor


def shards_of(source: Path) -> list[Path]:
    if not (source / INDEX).exists():
        return [source / "model.safetensors"]
    return [source / name for name in sorted(set(read_json(source / INDEX).get("weight_map", {}).values()))]


def converted_tensors(source: Path, hidden: int) -> Iterator[tuple[str, Array]]:
    for shard in shards_of(source):
        try:
            with safe_open(shard, "numpy") as file:
                for stored in file.offset_keys():
                    if file.get_slice(stored).get_dtype().startswith("F8"):
                        raise ValueError(f"{shard}: {stored} is in FP8 already")
                    for name, tensor in unstack(stored, file.get_tensor(stored), hidden):
                        yield from (
                            quantise(name, tensor) if EXPERT.fullmatch(name) else {name: tensor}
                        ).items()
        except SafetensorError as error:
            raise ValueError(f"{shard}: {error}") from None


def in_shards(tensors: Iterator[tuple[str, Array]]) -> Iterator[dict[str, Array]]:
    shard: dict[str, Array] = {}
    size = 0
    for name, tensor in tensors:
        if size >= SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError):
        raise ValueError(f"{path} is not a JSON object") from None


def convert(source: Path, target: Path) -> None:
    """The target appears only when it is complete."""
    config = read_json(source / "config.json")
    if "quantization_config" in config:
        raise ValueError(f"{source / 'config.json'} says that the model is quantised already")
    if target.exists():
        raise ValueError(f"{target} exists already")
    with tempfile.TemporaryDirectory(prefix=f"{target.name}.", dir=target.parent) as folder:
        draft = Path(folder) / "draft"
        draft.mkdir()
        places: dict[str, str] = {}
        hidden = config.get("text_config", config).get("hidden_size")
        for number, shard in enumerate(in_shards(converted_tensors(source, hidden)), 1):
            name = f"model-{number:05}.safetensors"
            save_file(shard, draft / name, {"format": "pt"})
            places |= dict.fromkeys(shard, name)
        if not any(EXPERT.fullmatch(name) for name in places):
            raise ValueError(f"{source} has no experts")
        for path in source.iterdir():
            if path.is_file() and path.suffix not in WEIGHT_SUFFIXES:
                shutil.copyfile(path, draft / path.name)
        (draft / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}, indent=2))
        draft.rename(target)


def main() -> None:
    parser = argparse.ArgumentParser("python -m expertd.convert", description=__doc__)
    parser.add_argument("source", type=Path, help="a folder with config.json and safetensors files")
    parser.add_argument("target", type=Path, help="the folder to make")
    arguments = parser.parse_args()
    try:
        convert(arguments.source, arguments.target)
    except (OSError, SafetensorError, ValueError) as error:
        sys.exit(f"expertd.convert: {error}")


if __name__ == "__main__":
    main()
