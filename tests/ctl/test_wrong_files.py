"""A large file of the wrong kind is refused by its first bytes, wherever it is given."""

import os
import shutil

import pytest
from harness import BUILD, EXPERTCTL, EXPERTD, MIB, one_line, run

from tests.fixtures import moe

# The sanitizers need more addresses than the limit allows.
pytestmark = pytest.mark.plain_build

WRONG, MODEL = object(), object()
COMMANDS = {
    "a trace": [EXPERTCTL, "simulate", WRONG],
    "a profile to load": [EXPERTCTL, "profile", "load", MODEL, WRONG],
    "a profile to plan with": [EXPERTCTL, "plan", MODEL, "--profile", WRONG],
    "a profile to pin by": [EXPERTCTL, "pin", MODEL, "--profile", WRONG],
    "a list of models": [EXPERTCTL, "restore", "--config", WRONG],
    "a configuration": [EXPERTD, "--config", WRONG],
    "hidden states": [BUILD / "client/mx/expertd-mlp", WRONG, "/dev/null"],
}


def enlarged(source, path, size):
    shutil.copy(source, path)
    os.truncate(path, size)
    return path


def bytes_read_by(daemon, scratch, command, wrong):
    """The command must refuse the file in one line."""
    tracer = ["strace", "-f", "-qq", "-P", wrong, "-e", "trace=read,pread64", "-o", scratch / "calls"]
    result = run(*tracer, *command, env=daemon.env, status=None)
    assert result.returncode in (1, 2)
    one_line(result, wrong.name)
    return sum(int(line.rpartition("= ")[2]) for line in (scratch / "calls").read_text().splitlines())


@pytest.mark.parametrize("role", COMMANDS)
@pytest.mark.parametrize("size", [60 * MIB, 900 * MIB], ids=["60M", "900M"])
def test_a_model_in_place_of_another_file(daemon, model, scratch, role, size):
    wrong = enlarged(model, scratch / "wrong.gguf", size)
    command = [{WRONG: wrong, MODEL: model}.get(word, word) for word in COMMANDS[role]]
    assert bytes_read_by(daemon.start("2M"), scratch, command, wrong) <= 2 * MIB


def test_a_model_in_place_of_a_checkpoints_json(daemon, model, scratch):
    folder = moe.Model().write(scratch / "generated")
    for name in "config.json", "model.safetensors.index.json":
        wrong = enlarged(model, folder / name, 90 * MIB)
        assert bytes_read_by(daemon, scratch, [BUILD / "client/mx/expertd-mlp", folder], wrong) < MIB


@pytest.mark.parametrize("source", ["/dev/zero", "xz"])
def test_a_trace_that_never_ends(daemon, scratch, source):
    if source == "xz":
        source = scratch / "zeros.xz"
        run("sh", "-c", f"head -c 20M /dev/zero | xz -0 >{source}")
        source.write_bytes(source.read_bytes() * 100)
    one_line(run("prlimit", f"--as={200 * MIB}", EXPERTCTL, "simulate", source, status=1), source, "not a")
