"""Recording the routing of a real llama-server."""

import json
import signal
import subprocess

import numpy as np
import pytest
from harness import EXPERTCTL, HOST, LLAMA, Server, eventually, finish, prompt, start

from tests.fixtures import traces
from tests.fixtures.generate import Spec, generate, replay_prompt


class Recording:
    def __init__(self, daemon, path, *flags):
        self.daemon, self.path = daemon, path
        self.process = start(EXPERTCTL, "trace", "-o", path, "--json", *flags, env=daemon.env)
        assert "recording" in self.process.stderr.readline()

    def stop(self):
        """Returns the number of tokens."""
        self.daemon.stats()
        self.process.send_signal(signal.SIGINT)
        return json.loads(finish(self.process).stdout)["tokens"]

    def steps(self):
        lines = (line.split() for line in self.path.read_text().splitlines() if line[0] != "#")
        return [(int(token), int(layer), set(map(int, experts))) for token, layer, *experts in lines]


def test_four_concurrent_requests(daemon, scratch):
    """The batch of the four prompts gives each request its first token."""
    replayed = traces.synthetic(200, 3, 64, 4)
    model = generate(scratch / "replay.gguf", Spec(), replayed)
    server = Server(scratch, daemon.start("2M"), "-m", model, "-c", 1024, "-np", 4)
    recording, starts = Recording(daemon, scratch / "trace"), np.arange(4) * 50
    server.complete([replay_prompt(first, 10) for first in starts], 16)
    assert recording.stop() == 4 * 16
    assert "layers=3 experts=64 top_k=4" in recording.path.read_text()
    assert recording.steps()[3:] == [
        (4 * step, layer, set(replayed.choices[starts + 9 + step, layer].flat))
        for step in range(1, 16)
        for layer in range(3)
    ]
    assert daemon.json("simulate", recording.path, "--slots", 100)["hits"] > 0
    server.stop()


def test_speculative_decoding(daemon, model, models, scratch):
    flags = ["-m", model, "-md", models(layers=2), "--spec-type", "draft-simple", "-c", 512, "-np", 1]
    server = Server(scratch, daemon.start("2M"), *flags)
    [draft] = [entry["id"] for entry in daemon.json("models") if entry["groups"] == 2]
    of_target, of_draft = (
        Recording(daemon, scratch / "target"),
        Recording(daemon, scratch / "draft", "--model", draft),
    )
    body = {"prompt": prompt(20), "n_predict": 32, "temperature": 0, "ignore_eos": True}
    timings = server.ask("/completion", body)[1]["timings"]
    rejected = timings["draft_n"] - timings["draft_n_accepted"]
    assert timings["draft_n"] > 0
    assert of_target.stop() == 31 + rejected
    assert of_draft.stop() >= timings["draft_n"]
    assert [{layer for _, layer, _ in each.steps()} for each in (of_target, of_draft)] == [{0, 1, 2}, {0, 1}]
    server.stop()


@pytest.mark.parametrize("forgets", [False, True])
def test_a_server_is_followed_through_its_sleep(daemon, model, scratch, forgets):
    server = Server(scratch, daemon.start("1M"), "-m", model, "-c", 512, "--sleep-idle-seconds", 1)
    recording = Recording(daemon, scratch / "trace")
    for _ in range(2):
        server.complete(prompt(20), 9)
        eventually(lambda: not daemon.stats()["clients"])
        if forgets:
            daemon.ctl("evict", "generated.gguf")
            assert daemon.json("models") == []
    assert recording.stop() == 2 * 8
    assert [step[:2] for step in recording.steps()] == list(np.ndindex(16, 3))
    server.stop()


def test_a_pipe_that_closes_does_not_end_the_command(daemon, model, scratch):
    script = f'"$@" >{scratch}/text 2>&1; echo $? >{scratch}/status'
    command = [
        "sh",
        "-c",
        script,
        "sh",
        LLAMA / "llama-completion",
        "-m",
        model,
        "-p",
        "ab",
        "-n",
        200,
        "-c",
        512,
        "--ignore-eos",
        "-no-cnv",
    ]
    for errors in subprocess.PIPE, subprocess.STDOUT:
        process = start(
            EXPERTCTL, "trace", "-o", "/dev/stdout", "--", *command, env=daemon.env | HOST, stderr=errors
        )
        process.stdout.close()
        assert process.wait() == 1
        assert (scratch / "status").read_text() == "0\n"
        (scratch / "status").unlink()
        assert errors == subprocess.STDOUT or "Broken pipe" in process.stderr.read()
