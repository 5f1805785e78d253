"""An FP8 checkpoint whose layers can be called on arrays."""

import math
import operator
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CDLL, byref, c_void_p
from typing import Any, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from expertd import _library

States = TypeVar("States")


class _Handles:
    """The C objects. They are kept apart, so that they can be freed when a Checkpoint is collected."""

    def __init__(self, library: CDLL) -> None:
        self.library = library
        self.checkpoint, self.client, self.model, self.engine = (c_void_p() for _ in range(4))
        self.engine_pid = 0

    def close(self) -> None:
        self.library.expertd_disconnect(self.client)
        self.library.expertd_mx_checkpoint_close(self.checkpoint)
        if self.engine_pid == os.getpid():
            self.library.expertd_mx_engine_free(self.engine)


class Checkpoint:
    """The MoE blocks and dense MLPs of a checkpoint's folder.

    Experts come from the daemon's arena. Without a daemon they are read from the files, which is slower, and
    a line on standard error says so. `threads` is by default one for each processor. Calls from several
    threads take turns.
    """

    hidden_size: int
    top_k: int
    layers: dict[int, int]
    """The number of routed experts in each layer that is in FP8. A dense layer has 0."""

    def __init__(self, path: str | os.PathLike[str], threads: int | None = None) -> None:
        if threads is not None and not 1 <= threads <= 1024:
            raise ValueError(f"threads is {threads}, not from 1 to 1024")
        self._c = c = _library.load()
        self._threads, self._lock = threads or 0, threading.Lock()
        self._handles = handles = _Handles(c)
        self._close = weakref.finalize(self, handles.close)
        c.expertd_mx_checkpoint_open(os.fsencode(path), byref(handles.checkpoint))
        catalog = c.expertd_mx_checkpoint_catalog(handles.checkpoint)
        c.expertd_connect(None, _library.OPTIONAL, byref(handles.client))
        c.expertd_open(handles.client, catalog, byref(handles.model))

        self.hidden_size = c.expertd_mx_checkpoint_hidden(handles.checkpoint)
        self.top_k = c.expertd_mx_checkpoint_top_k(handles.checkpoint)
        numbers = (c.expertd_catalog_layer(catalog, g) for g in range(c.expertd_catalog_n_groups(catalog)))
        self.layers = {n: c.expertd_mx_checkpoint_experts(handles.checkpoint, n) for n in numbers}

    def run(self, layer: int, hidden_states: States) -> States:
        """Runs a layer's whole block on an array or a PyTorch tensor of the shape [..., hidden_size].

        The result has the input's kind, shape and type. No gradient passes through it.
        """
        given: Any = hidden_states
        states = self._check(layer, given)
        output = np.empty_like(states)
        with self._use() as handles:
            n_tokens = math.prod(states.shape[:-1])
            self._c.expertd_mx_block(
                handles.engine,
                handles.checkpoint,
                handles.model,
                layer,
                n_tokens,
                states.ctypes,
                output.ctypes,
            )
            self._c.expertd_flush(handles.client)
        if _is_tensor(given):
            return cast(States, given.new_tensor(output))
        return cast(States, output.astype(np.asarray(given).dtype, copy=False))

    def route(self, layer: int, hidden_states: object) -> tuple[NDArray[np.uint32], NDArray[np.float32]]:
        """Returns the experts that each token chooses, the best first, and their weights: [..., top_k]."""
        states = self._check(layer, hidden_states)
        shape = (*states.shape[:-1], self.top_k)
        experts, weights = np.empty(shape, np.uint32), np.empty(shape, np.float32)
        with self._use() as handles:
            n_tokens = math.prod(shape[:-1])
            self._c.expertd_mx_route(
                handles.engine,
                handles.checkpoint,
                layer,
                n_tokens,
                states.ctypes,
                experts.ctypes,
                weights.ctypes,
            )
        return experts, weights

    def counters(self) -> dict[str, int]:
        """Hits and misses of slices, bytes read, time stalled, and slices read without the daemon."""
        with self._use() as handles:
            return {
                name: self._c.expertd_get_counter(handles.client, i)
                for i, name in enumerate(_library.COUNTERS)
            }

    def close(self) -> None:
        with self._lock:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _use(self) -> Iterator[_Handles]:
        with self._lock:
            if not self._close.alive:
                raise ValueError("the checkpoint is closed")
            # An engine's threads do not survive a fork.
            if self._handles.engine_pid != os.getpid():
                self._c.expertd_mx_engine_new(self._threads, 0, 0, byref(self._handles.engine))
                self._handles.engine_pid = os.getpid()
            yield self._handles

    def _check(self, layer: int, hidden_states: Any) -> NDArray[np.float32]:
        if operator.index(layer) not in self.layers:
            raise IndexError(f"layer {layer} is not among the checkpoint's in FP8: {list(self.layers)}")
        if _is_tensor(hidden_states) and hidden_states.is_floating_point():
            hidden_states = hidden_states.detach().float().cpu()
        states = np.asarray(hidden_states)
        # NumPy does not count bfloat16 among its floats.
        if "float" not in states.dtype.name:
            raise TypeError(f"hidden_states has the type {states.dtype}, not a type of floats")
        if states.shape[-1:] != (self.hidden_size,):
            raise ValueError(
                f"hidden_states has the shape {list(states.shape)}, not [..., {self.hidden_size}]"
            )
        return np.require(states, np.float32, ["C", "A"])


def _is_tensor(value: object) -> bool:
    """This spares NumPy's users an import of PyTorch."""
    return hasattr(value, "new_tensor")
