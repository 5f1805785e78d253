"""A shell in a sandbox, in which the manual's commands are run as they are typed."""

import json
import os
from pathlib import Path

from harness import LLAMA, TOP, eventually, finish, start

from tests.fixtures.pages import code_block

REQUEST = {"prompt": "abcdefgh" * 5, "n_predict": 5, "ignore_eos": True}


def recipe(heading):
    return code_block(TOP / "docs/recipes.md", r"\w+", heading)


class System:
    """Root's shell in /srv/models, which has model.gguf. The checkout's programs are not in its PATH."""

    def __init__(self, enter, log):
        self.enter, self.log, self.programs = enter, log, [LLAMA]

    def start(self, commands, **options):
        path = ":".join(map(str, [*self.programs, "/usr/sbin:/usr/bin:/sbin:/bin"]))
        env = {"PATH": path, "HOME": "/srv/models", "XDG_RUNTIME_DIR": "/run", "OLLAMA_NO_CLOUD": "1"}
        # Mesa finds the shaders that other tests have compiled.
        env["XDG_CACHE_HOME"] = os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")
        script = f'sudo() {{ "$@"; }}\ncd\n{commands}'
        return start(*self.enter, "bash", "-ec", script, env=env, **options)

    def run(self, commands, status=0):
        return finish(self.start(commands), status)

    def serve(self, commands, ports=(8080,)):
        with self.log.open("a") as log:
            shell = self.start(commands, stdout=log, stderr=log)
        for port in ports:
            probe = self.start(f"until curl -sf --noproxy '*' localhost:{port}/health; do sleep 0.1; done")
            eventually(lambda p=probe: shell.poll() is not None or p.poll() is not None, 240)
            assert shell.poll() is None, self.log.read_text()
            assert self.post(f"{port}/completion", REQUEST)["tokens_predicted"] == 5
        return shell

    def post(self, place, body):
        return json.loads(
            self.run(f"curl -sf --noproxy '*' localhost:{place} --json '{json.dumps(body)}'").stdout
        )

    def paged(self, n_clients=1):
        """Asserts that the installed daemon has served so many clients, and returns its statistics."""
        stats = json.loads(self.run("expertctl stats --json").stdout)
        assert self.run(f"readlink /proc/{stats['pid']}/exe").stdout == "/usr/bin/expertd\n"
        served = [client for client in stats["clients"] if client["generated_tokens"] > 0]
        assert len(served) == n_clients
        # The daemon also reads ahead by itself, so its bytes alone would not show that a client was paged.
        assert all(client["hits"] + client["misses"] > 0 for client in served)
        assert stats["private_reads"] == 0 < stats["bytes_read"]
        return stats
