"""What the kernel holds of a model file."""

import ctypes
import mmap
import os
import re

import gguf
import numpy as np

from bench.support.machine import drop_from_page_cache

STDIO_BUFFER = 64 << 10


def cached_share(path, ranges):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
        pages = np.zeros(-(-len(mapping) // mmap.PAGESIZE), np.uint8)
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        arguments = (
            ctypes.c_void_p(address),
            ctypes.c_size_t(len(mapping)),
            ctypes.c_void_p(pages.ctypes.data),
        )
        assert ctypes.CDLL(None).mincore(*arguments) == 0
    return np.concatenate(
        [pages[start // mmap.PAGESIZE : end // mmap.PAGESIZE] & 1 for start, end in ranges]
    ).mean()


def ranges_of(path, pattern):
    tensors = [tensor for tensor in gguf.GGUFReader(path).tensors if re.search(pattern, tensor.name)]
    return [(tensor.data_offset, tensor.data_offset + tensor.n_bytes) for tensor in tensors]


def expert_ranges(path):
    return ranges_of(path, "_exps")


def cache_only_header(path):
    """A program that read the header from the disk would set off read-ahead, which on some disks covers a
    third of a small model."""
    length = gguf.GGUFReader(path).data_offset + STDIO_BUFFER
    drop_from_page_cache(path)
    with path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        file.read(length)
