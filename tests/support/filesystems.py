"""File systems in images, on loop devices of the tests' own."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest
from harness import run

from tests.fixtures.devices import loop_device, mounted

FIXED_TIME = "1700000000"


def require_root():
    if os.getuid() or not Path("/dev/loop-control").exists():
        pytest.skip("only root can mount an image")


def make_image(kind, folder, image):
    """Images of folders with the same names and sizes get the same inode numbers and times."""
    if kind not in Path("/proc/filesystems").read_text().split():
        pytest.skip(f"this kernel has no {kind}")
    if kind == "squashfs":
        run("mksquashfs", folder, image, "-all-time", FIXED_TIME, "-noD", "-quiet")
    elif kind == "erofs":
        run("mkfs.erofs", "-T", FIXED_TIME, image, folder)
    else:
        mebibytes = 16 + 1.2 * sum(path.stat().st_size for path in folder.iterdir()) / 2**20
        run("mkfs.ext4", "-q", "-b", 4096, "-d", folder, image, f"{int(mebibytes)}M")
        fields = ("atime", "mtime", "ctime", "crtime")
        script = "".join(f"sif {path.name} {f} @{FIXED_TIME}\n" for path in folder.iterdir() for f in fields)
        subprocess.run(["debugfs", "-w", image], input=script, text=True, capture_output=True, check=True)
    return image


@contextlib.contextmanager
def mounted_image(image, folder):
    with loop_device(image, "--read-only") as device, mounted(device, folder, "-r"):
        yield folder


@contextlib.contextmanager
def overlay(lower, folder):
    empty = folder.with_name("empty")
    empty.mkdir(exist_ok=True)
    with mounted("overlay", folder, "-t", "overlay", "-o", f"lowerdir={lower}:{empty}"):
        yield folder
