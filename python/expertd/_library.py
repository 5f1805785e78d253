"""The C functions that this package calls. expertd.h and expertd-mx.h describe them."""

import ctypes
import functools
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from typing import Any

OPTIONAL = 1
COUNTERS = ("hits", "misses", "bytes_read", "stall_ns", "private_reads")

# Each has its result's type, and then its arguments'. A result of c_int is 0 or a negative errno.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "expertd_error": (c_char_p,),
    "expertd_connect": (c_int, c_char_p, c_uint, c_void_p),
    "expertd_disconnect": (None, c_void_p),
    "expertd_open": (c_int, c_void_p, c_void_p, c_void_p),
    "expertd_flush": (None, c_void_p),
    "expertd_get_counter": (c_uint64, c_void_p, c_int),
    "expertd_catalog_n_groups": (c_uint32, c_void_p),
    "expertd_catalog_layer": (c_uint32, c_void_p, c_uint32),
    "expertd_mx_error": (c_char_p,),
    "expertd_mx_engine_new": (c_int, c_uint, c_int, c_int, c_void_p),
    "expertd_mx_engine_free": (None, c_void_p),
    "expertd_mx_checkpoint_open": (c_int, c_char_p, c_void_p),
    "expertd_mx_checkpoint_close": (None, c_void_p),
    "expertd_mx_checkpoint_catalog": (c_void_p, c_void_p),
    "expertd_mx_checkpoint_hidden": (c_size_t, c_void_p),
    "expertd_mx_checkpoint_experts": (c_uint32, c_void_p, c_uint32),
    "expertd_mx_checkpoint_top_k": (c_uint32, c_void_p),
    "expertd_mx_block": (c_int, c_void_p, c_void_p, c_void_p, c_uint32, c_size_t, c_void_p, c_void_p),
    "expertd_mx_route": (c_int, c_void_p, c_void_p, c_uint32, c_size_t, c_void_p, c_void_p, c_void_p),
}


class Error(OSError):
    """A failure in expertd's libraries. Its `strerror` names the file, tensor or key at fault."""


def _check(result: int, function: Any, _arguments: object) -> int:
    if result < 0:
        cause = (
            load().expertd_mx_error if function.__name__.startswith("expertd_mx") else load().expertd_error
        )
        raise Error(-result, cause().decode(errors="replace"))
    return result


@functools.cache
def load() -> ctypes.CDLL:
    """libexpertd-mx links libexpertd, so one handle reaches both."""
    try:
        library = ctypes.CDLL("libexpertd-mx.so.0")
    except OSError as error:
        raise Error(f"{error}; install expertd, or add its libraries' folder to LD_LIBRARY_PATH") from None
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
        if result is c_int:
            function.errcheck = _check
    return library
