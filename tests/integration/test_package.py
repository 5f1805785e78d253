"""The Debian package, installed in a sandbox: the README's first run and the recipes, as they are typed."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from harness import DEPS, LLAMA, TOP, eventually, finish, form, run, start

from tests.fixtures.pages import code_block
from tests.fixtures.sandbox import sandbox

pytestmark = [pytest.mark.plain_build, pytest.mark.timeout(600)]

REQUEST = {"prompt": "abcdefgh" * 5, "n_predict": 5, "ignore_eos": True}
# scripts/test-service runs the unit, since it has a systemd.
NOT_RUN_HERE = {"A systemd unit for llama-server"}


def recipe(heading):
    return code_block(TOP / "docs/recipes.md", r"\w+", heading)


@pytest.fixture(scope="session")
def package_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    run(TOP / "scripts/build-deb", folder, env={"DEB_BUILD_OPTIONS": "noopt nostrip"})
    return next(folder.glob("*.deb"))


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
            self.run(f"curl -sf --noproxy '*' localhost:{place} -d '{json.dumps(body)}'").stdout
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


@pytest.fixture
def systems(package_file, model, scratch, cleanup):
    def make(model=model, installed=True, binds=None, fits=False):
        """Unless the model `fits`, an automatic daemon has too little room for it."""
        for name in "home/build", "sandbox":
            (scratch / name).mkdir(parents=True)
        if not fits:
            (scratch / "home/.config/expertd").mkdir(parents=True)
            (scratch / "home/.config/expertd/expertd.conf").write_text("ArenaMax=20M\n")
        shutil.copy(model, scratch / "home/model.gguf")
        shutil.copy(package_file, scratch / "home/build")
        binds = {DEPS: DEPS, "/srv/models": scratch / "home"} | (binds or {})
        system = System(cleanup.enter_context(sandbox(scratch / "sandbox", binds)), scratch / "log")
        if installed:
            system.run("dpkg -i build/*.deb")
        return system

    return make


def test_the_links_in_its_pages_work(package_file, scratch):
    run("dpkg-deb", "--extract", package_file, scratch / "root")
    pages = list((scratch / "root/usr/share/doc/expertd").rglob("*.md"))
    assert len(pages) == len([*TOP.glob("*.md"), *TOP.glob("docs/*.md")])
    for page in pages:
        for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / link if link else page
            assert target.exists(), f"{page.name}: {link}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (
                    f"{page.name}: {anchor}"
                )


def test_the_first_run(systems):
    """The fixture has run the line that builds the package."""
    system = systems(installed=False)
    commands, n_builds = re.subn(
        r"^scripts/build-deb.*", "", code_block(TOP / "README.md", "sh", "First run"), flags=re.M
    )
    assert n_builds == 1
    system.serve(commands)
    system.paged()
    assert "GENERATED TOKENS/S" in system.run("expertctl bench model.gguf").stdout


def test_every_recipe_has_a_test():
    headings = set(re.findall(r"^## (.*)", (TOP / "docs/recipes.md").read_text(), re.MULTILINE))
    own = (TOP / "tests/integration/test_package.py").read_text()
    assert headings - set(re.findall(r'recipe\("(.*?)"\)', own)) == NOT_RUN_HERE


def test_a_laptop(systems):
    system = systems(fits=True)
    system.serve(recipe("A laptop"))
    assert not system.paged()["auto_size"]
    assert "Fits: Yes" in system.log.read_text()


def test_one_gpu(systems, gpu):
    system = systems()
    system.programs = [gpu]
    system.serve(recipe("One GPU"))
    assert system.paged()["bytes_uploaded"] > 0


def test_two_servers(systems):
    system = systems()
    system.serve(recipe("Two servers on one arena"), (8080, 8081))
    assert [model["clients"] for model in system.paged(2)["models"]] == [2]


def test_llama_swaps_command_leaves_the_arena_warm(systems):
    system, command = systems(), re.search(r"cmd: (.*)", recipe("llama-swap"))[1]
    shell = system.serve(f"PORT=8080; echo $$ >pid; exec {command}")
    [first] = system.paged()["clients"]
    system.run("kill $(cat pid)")
    assert shell.wait() == 0
    system.serve(f"PORT=8081; {command}", [8081])
    [second] = system.paged()["clients"]
    assert second["misses"] < first["misses"] / 2


def test_ollama(systems, models):
    system = systems(models(architecture="llama"))
    system.programs = [form("ollama") / "root/bin"]
    assert system.serve(recipe("Ollama"), ()).wait() == 0, system.log.read_text()
    # Ollama cannot ignore the end of the text, and a token that is drawn at random may be that end.
    options = {"temperature": 0, "num_predict": 5, "num_ctx": 256}
    answer = system.post(
        "11434/api/generate",
        {"model": "paged", "prompt": "abc", "raw": True, "options": options, "stream": False},
    )
    assert answer["eval_count"] == 5
    system.paged()
    assert "expertd: paging paged:latest" in system.log.read_text()


def test_a_containers_command(systems):
    """Docker's part is played by namespaces, in which the model has another path."""
    system, command = systems(), recipe("A container").partition("--entrypoint")[2].replace(" IMAGE", "")
    system.start("mkdir /models /run/expertd; expertd --socket /run/expertd/expertd.sock --arena 20M")
    eventually(lambda: not system.run("expertctl stats", None).returncode)
    hide = "mount --bind -o ro /srv/models /models; cd /; mount -t tmpfs tmpfs /srv"
    system.serve(f"unshare --mount --pid --fork --mount-proc bash -ec '{hide}; {command}'")
    system.paged()


def test_several_drives(systems, loop):
    system = systems(binds={"/mnt/second": loop.folder})
    system.serve(recipe("Several drives"))
    assert [(mirror["path"], mirror["problem"]) for mirror in system.paged()["mirrors"]] == [
        ("/mnt/second/model.gguf", "")
    ]


def test_a_schedulers_job(systems):
    system = systems()
    system.serve(recipe("Many hosts under a scheduler"))
    system.paged()
