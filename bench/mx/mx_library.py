"""libexpertd-mx's single MLP, from Python."""

import ctypes
import os
from ctypes import c_int, c_size_t, c_void_p
from pathlib import Path

import numpy as np

from tests.fixtures.mx import Array, Matrix

PATHS = ["auto", "portable", "avx2", "avx512"]
SCHEDULES = ["auto", "hoisted", "streamed"]
LAYOUTS = ["native", "compact", "row-major"]
F32 = 2


class Weights(ctypes.Structure):
    _fields_ = [("layout", c_int), ("hidden", c_size_t), ("intermediate", c_size_t), ("arrays", c_void_p * 6)]


class Call(ctypes.Structure):
    _fields_ = [
        ("n_tokens", c_size_t),
        ("input", c_void_p),
        ("row_bytes", c_size_t),
        ("activation", c_int),
        ("output", c_void_p),
        ("output_type", c_int),
        ("routed", c_void_p),
        ("routed_type", c_int),
        ("workspace", c_void_p),
        ("workspace_bytes", c_size_t),
    ]


class Kernel:
    """One call with float32 output, ready to be made again and again."""

    def __init__(
        self, mlp: list[Matrix], layout: str, packed: Array, threads: int, path: str, schedule: str = "auto"
    ) -> None:
        self.library = ctypes.CDLL(
            str(Path(os.environ.get("EXPERTD_BUILD", "build")) / "client/mx/libexpertd-mx.so")
        )
        self.library.expertd_mx_mlp_workspace.restype = c_size_t
        self.library.expertd_mx_error.restype = ctypes.c_char_p
        self.engine = c_void_p()
        self.check(
            self.library.expertd_mx_engine_new(
                threads, PATHS.index(path), SCHEDULES.index(schedule), ctypes.byref(self.engine)
            )
        )

        pairs = [(m.elements, m.scales) if layout == "row-major" else m.for_neuron(m is mlp[2]) for m in mlp]
        self.arrays = [array for pair in pairs for array in pair]
        intermediate, hidden = mlp[0].elements.shape
        self.weights = Weights(
            LAYOUTS.index(layout), hidden, intermediate, tuple(a.ctypes.data for a in self.arrays)
        )
        size = self.library.expertd_mx_mlp_workspace(
            self.engine, *map(c_size_t, (len(packed), hidden, intermediate))
        )
        self.packed, self.workspace = packed, np.empty(size, np.uint8)
        self.output = np.empty((len(packed), hidden), np.float32)
        self.call = Call(
            len(packed),
            packed.ctypes.data,
            0,
            0,
            self.output.ctypes.data,
            F32,
            None,
            0,
            self.workspace.ctypes.data,
            size,
        )

    def check(self, result: int) -> None:
        if result < 0:
            raise OSError(-result, self.library.expertd_mx_error().decode())

    def __call__(self) -> Array:
        self.check(
            self.library.expertd_mx_mlp(self.engine, ctypes.byref(self.weights), ctypes.byref(self.call))
        )
        return self.output

    def __del__(self) -> None:
        self.library.expertd_mx_engine_free(self.engine)
