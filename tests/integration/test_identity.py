"""Cached bytes serve a later client only if they are sure to be its file's."""

import contextlib
import os
import re
import shutil

import pytest
from filesystems import make_image, mounted, mounted_image, overlay, require_root
from harness import Logits, prompt, same
from page_cache import expert_ranges

KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
EVERY_SLICE = ("--steps", 3, "--top-k", 64)


def fine_tune(path):
    """Swaps two experts of each tensor, away from every byte that a fingerprint samples."""
    with path.open("r+b") as file:
        for start, end in expert_ranges(path):
            size = (end - start) // 64
            for first in (1, 18, 35, 52):
                file.seek(start + first * size)
                pair = file.read(2 * size)
                file.seek(start + first * size)
                file.write(pair[size:] + pair[:size])


@pytest.mark.parametrize("layered", [False, True], ids=["plain", "overlay"])
@pytest.mark.parametrize("kind", ["squashfs", "erofs", "ext4"])
def test_images_mounted_in_turn_do_not_share_bytes(daemon, model, scratch, kind, layered):
    require_root()
    (scratch / "files").mkdir()
    path = scratch / "files" / "model.gguf"
    shutil.copy(model, path)
    images = [make_image(kind, path.parent, scratch / "first.img")]
    fine_tune(path)
    images.append(make_image(kind, path.parent, scratch / "second.img"))

    daemon.start("64M")
    logits = []
    for image in images:
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(mounted_image(image, scratch / "image"))
            folder = stack.enter_context(overlay(folder, scratch / "overlay")) if layered else folder
            logits.append(Logits(folder / path.name, prompt(20)).check(daemon).logits)
    assert not same(*logits)


def test_a_model_on_a_disk_is_warm_for_the_next_client(daemon, model):
    assert daemon.start("64M").verify(model, *EVERY_SLICE)["misses"] > 0
    assert daemon.verify(model, *EVERY_SLICE)["misses"] == 0


def test_a_model_is_warm_through_a_new_mount_of_the_same_disk(daemon, model, scratch):
    require_root()
    daemon.start("64M").verify(model, *EVERY_SLICE)
    with mounted(model.parent, scratch / "volume", "--bind") as volume:
        assert daemon.verify(volume / model.name, *EVERY_SLICE)["misses"] == 0


@pytest.mark.skipif(KERNEL < (6, 8), reason="mounts have unique ids since Linux 6.8")
def test_a_daemon_that_may_not_watch_the_file_trusts_only_old_mounts(daemon, model, scratch):
    require_root()
    path = shutil.copy(model, scratch)
    shutil.chown(path, "nobody")
    (scratch / model.name).chmod(0o600)
    daemon.start("64M", "--preload", "no", wrapper=["setpriv", "--bounding-set=-all"])
    daemon.verify(path, *EVERY_SLICE)
    assert daemon.verify(path, *EVERY_SLICE)["misses"] == 0

    reads = daemon.stats()["reads"]
    with mounted(scratch, scratch / "volume", "--bind") as volume:
        daemon.verify(volume / model.name, *EVERY_SLICE)
    assert daemon.stats()["reads"] == 2 * reads
