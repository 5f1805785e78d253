"""Models go by their own names, even in files named by hashes, and any name that is shown is taken back."""

import json
import os
import shutil

import pytest
from harness import LLAMA, PAGING, Logits, one_line, prompt, run


def add_to_hub(home, repository, files):
    folder = home / ".cache/huggingface/hub" / f"models--{repository}"
    (folder / "blobs").mkdir(parents=True)
    (folder / "snapshots/1234").mkdir(parents=True)
    for i, (name, path) in enumerate(files.items()):
        shutil.copy(path, folder / "blobs" / f"{i:064x}")
        (folder / "snapshots/1234" / name).symlink_to(f"../../blobs/{i:064x}")
    return folder / "snapshots/1234" / min(files)


def in_hub(home, model):
    return add_to_hub(home, "maker--tiny", {"tiny-Q4.gguf": model}), "tiny-Q4.gguf"


def in_hub_as_shards(home, model):
    run(LLAMA / "llama-gguf-split", "--split-max-tensors", 20, model, home / "tiny")
    return add_to_hub(home, "maker--tiny", {path.name: path for path in home.glob("tiny-*")}), "tiny"


def in_ollama(home, model):
    blob = home / f".ollama/models/blobs/sha256-{7:064x}"
    manifest = home / ".ollama/models/manifests/registry.ollama.ai/library/tiny/30b"
    for path in blob, manifest:
        path.parent.mkdir(parents=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{7:064x}"}
    manifest.write_text(json.dumps({"config": {"digest": f"sha256:{1:064x}"}, "layers": [layer]}))
    return shutil.copy(model, blob), "tiny:30b"


@pytest.fixture
def home(daemon, scratch, monkeypatch):
    for name in "LLAMA_CACHE", "HF_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME", "OLLAMA_MODELS":
        monkeypatch.delenv(name, raising=False)
    daemon.env["HOME"] = str(scratch)
    return scratch


@pytest.mark.parametrize("store", [in_hub, in_hub_as_shards, in_ollama])
def test_every_verb_takes_the_name_that_models_shows(daemon, model, home, store):
    path, name = store(home, model)
    assert daemon.start("8M").json("plan", name)["name"] == name

    result = Logits(path, prompt(10)).check(daemon)
    assert PAGING.search(result.stderr)["name"] == name
    assert [entry["name"] for entry in daemon.json("models")] == [name]

    # From here on, only the daemon knows where the model is.
    daemon.env["HOME"] = "/nonexistent"
    assert daemon.json("pin", name, "--experts", 0)["bytes"] == daemon.stats()["pinned_bytes"] > 0
    commands = [
        ["load", name, "--experts", 1],
        ["plan", name],
        ["top", "--model", name],
        ["profile", "show", name],
    ]
    commands += [["profile", verb, name, home / "saved"] for verb in ("save", "load")]
    for command in *commands, ["unpin", name], ["evict", name]:
        assert name in daemon.ctl(*command).stdout, command
    assert daemon.stats()["resident_bytes"] == 0


def test_a_name_that_two_downloads_have_or_none(daemon, model, home):
    for repository in "one--tiny", "two--tiny":
        add_to_hub(home, repository, {"tiny.gguf": model})
    one_line(daemon.ctl("plan", "tiny.gguf", status=1), "several", "give a path")
    one_line(daemon.ctl("plan", "other.gguf", status=1), "other.gguf", "neither a file nor a model")


def test_a_deleted_model_is_unpinned_by_the_name_that_is_shown(daemon, model, scratch):
    path = shutil.copy(model, scratch / os.fsdecode(b"caf\xe9 \x1b.gguf"))
    daemon.start("8M").ctl("pin", path, "--experts", 0)
    daemon.stop()
    path.unlink()
    [absent] = daemon.start("8M").stats()["absent_pins"]
    shown = absent["path"].rpartition("/")[2]
    assert shown in daemon.ctl("stats").stdout
    assert daemon.json("unpin", shown)["experts"] == 3
    assert daemon.stats()["absent_pins"] == []


def test_a_copy_goes_by_its_own_name(daemon, model, scratch):
    base, tuned = (shutil.copy(model, scratch / name) for name in ("base.gguf", "tuned.gguf"))
    daemon.start("8M").verify(base, "--steps", 10)
    for command in ["pin", tuned, "--experts", 0], ["profile", "show", tuned], ["unpin", tuned]:
        text = daemon.ctl(*command).stdout
        assert ("tuned.gguf" in text, "base.gguf" in text) == (True, False)
