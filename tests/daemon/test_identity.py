"""Cached bytes serve a later client only if they are sure to be its file's."""

import contextlib
import errno
import json
import os
import re
import shutil

import pytest
from filesystems import make_image, mounted, mounted_image, overlay, require_root
from harness import Logits, eventually, finish, prompt, same
from page_cache import expert_ranges
from protocol import Connection, request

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


@pytest.mark.parametrize(("change", "code"), [("utime", errno.ESTALE), ("chmod", 0)])
def test_an_old_descriptor_fills_no_slot_once_the_file_has_been_written(daemon, model, scratch, change, code):
    """On FUSE, such a descriptor may still give the old bytes."""
    path = shutil.copy(model, scratch)
    with Connection(daemon.start("8M", "--preload", "no")) as old, Connection(daemon) as new:
        identity = old.open(path).model_opened.model
        old.ask(pin={"model": identity, "experts": [0]})
        old.settle()
        os.utime(path, (1, 1)) if change == "utime" else os.chmod(path, 0o600)
        assert new.open(path).model_opened.model == identity

        old.send(request([1]))
        assert old.ask(progress={"wait": True}).ready.code == code
        assert new.settle().pinned_bytes == 4096
        assert [generation for generation, _ in new.directory()[:2]] == [3, 0 if code else 1]


def test_a_client_goes_on_through_the_daemon_after_another_has_seen_its_file_change(daemon, model, scratch):
    path = shutil.copy(model, scratch)
    client = daemon.start("8M", "--preload", "no").start_verifier(path, "--script", "/dev/stdin", stdin=-1)
    eventually(lambda: daemon.stats()["models"])
    os.utime(path, (1, 1))
    daemon.ctl("load", path, "--experts", 0)
    client.stdin.write("1 0 5 6\n")
    counts = json.loads(finish(client).stdout)
    assert (counts["accepted"], counts["private_reads"]) == (6, 0)
