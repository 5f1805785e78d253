"""A real Ollama, on a port of the loopback interface."""

import contextlib
import http.client
import json
import socket

import pytest
from harness import MIB, PAGING, eventually, form, run, start

pytestmark = pytest.mark.plain_build


class Ollama:
    def __init__(self, home, launch):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.program = form("ollama") / "root/bin/ollama"
        self.home, self.log = home, home / "log"
        self.env = {"HOME": str(home), "OLLAMA_HOST": self.address, "OLLAMA_NO_CLOUD": "1"}
        with self.log.open("w") as log:
            self.process = launch(self.program, "serve", env=self.env, stdout=log, stderr=log)
        eventually(lambda: "inference compute" in self.log.read_text())

    def create(self, model, *lines):
        (self.home / "Modelfile").write_text("\n".join([f"FROM {model}", *lines]))
        run(self.program, "create", "generated", "-f", self.home / "Modelfile", env=self.env)

    def generate(self):
        options = {"temperature": 0, "num_predict": 12, "num_ctx": 256}
        body = {"model": "generated", "prompt": "abcdefghij" * 4, "raw": True, "options": options}
        with contextlib.closing(http.client.HTTPConnection(self.address)) as connection:
            connection.request("POST", "/api/generate", json.dumps(body | {"stream": False}))
            answer = json.load(connection.getresponse())
        assert "error" not in answer, self.log.read_text()
        return answer["response"]

    def close(self):
        self.process.terminate()
        assert self.process.wait() == 0


def answer_of(home, launch, model, *lines):
    """Returns the text, and the lines that expertd added to the log."""
    with contextlib.closing(Ollama(home, launch)) as ollama:
        ollama.create(model, *lines)
        text = ollama.generate()
    return text, [line for line in ollama.log.read_text().splitlines() if line.startswith("expertd: ")]


def test_its_llama_engine_is_paged_with_mmap_on(daemon, oversized_model, limited, scratch):
    expected, _ = answer_of(scratch, start, oversized_model, "PARAMETER use_mmap true")
    limited(daemon, 400 * MIB)
    text, [line] = answer_of(scratch, daemon.launch, oversized_model, "PARAMETER use_mmap true")
    assert text == expected != ""
    assert PAGING.match(line)["name"] == "generated:latest"
    stats = daemon.stats()
    assert min(stats["decode_ops"], stats["prefill_ops"]) > 0
    assert stats["private_reads"] == 0


@pytest.mark.parametrize(
    ("architecture", "cause"), [("llama", "turn mmap on"), ("qwen3moe", "its own engine")]
)
def test_otherwise_it_is_told_why_not(daemon, models, scratch, architecture, cause):
    model = models(architecture=architecture)
    text, [line] = answer_of(scratch, daemon.start("8M").launch, model)
    assert text == answer_of(scratch, start, model)[0]
    assert "not paging generated:latest" in line
    assert cause in line
