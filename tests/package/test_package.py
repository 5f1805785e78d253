"""The Debian package, installed in a sandbox: a new user's way through the manual, and the recipes."""

import json
import re
import shlex
import shutil

import builds
import pytest
from harness import DEPS, MIB, TOP, copy_llama, form, run
from system import REQUEST, System, recipe

from tests.fixtures.sandbox import sandbox
from tests.package.manual import example, without

pytestmark = [pytest.mark.plain_build, pytest.mark.timeout(600)]

# It has the flags that LM Studio is seen to pass.
LM_STUDIO = """env -i .lmstudio/extensions/backends/llama.cpp-linux-x86_64-avx2-2.79.0/llama-server \
    --model model.gguf --port 8080 --ctx-size 8192 --parallel 4 --kv-unified --flash-attn on \
    --batch-size 2048 --ubatch-size 512 --ctx-checkpoints 32 --load-mode mmap+mlock"""
# This starts what a unit and its drop-ins say. scripts/test-service has a real systemd.
SYSTEMCTL = """systemctl() {
    [ "$1" != restart ] ||
        eval "$(sed -n 's/^ExecStart=//p' /etc/systemd/system/"$2".service{,.d/*} | tail -n 1)"
}
printf '[Service]\\nExecStart=ollama serve\\n' >/etc/systemd/system/ollama.service
"""


@pytest.fixture(scope="session")
def package_file():
    return builds.package()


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
    system = systems(installed=False)
    system.serve(without(example("README.md", "First run"), "scripts/build-deb"))
    system.paged()
    assert "GENERATED TOKENS/S" in system.run("expertctl bench model.gguf").stdout


def test_a_new_user_goes_from_installing_to_uninstalling(systems, scratch):
    """The user is an ordinary one. Root stands in for sudo, and for systemd when it starts the service."""
    system = systems(installed=False)
    copy_llama(scratch / "home/llama.cpp/build/bin")
    system.programs = ["/srv/models/llama.cpp/build/bin"]
    system.run("useradd newcomer; chown -Rh newcomer: .")

    def typed(commands):
        words = "setpriv --reuid newcomer --regid newcomer --init-groups bash -ec"
        return f"unset XDG_CACHE_HOME XDG_RUNTIME_DIR; {words} {shlex.quote(commands)}"

    def ask(commands):
        return system.run(typed(commands)).stdout

    def stop(server):
        system.run("kill $(cat pid)")
        assert server.wait() == 0

    def serve(command):
        return system.serve(typed(f"echo $$ >pid; exec {command}"))

    _, install, plan, command = example("README.md", "First run").splitlines()
    system.run(install)
    system.start("""install -d -o expertd -g expertd /run/expertd /var/lib/expertd
        exec setpriv --reuid expertd --regid expertd --init-groups expertd --state-dir /var/lib/expertd \
            --config /etc/expertd/expertd.conf --socket /run/expertd/expertd.sock""")
    system.run("""until [ -S /run/expertd/expertd.sock ]; do sleep 0.1; done
        chmod 660 /run/expertd/expertd.sock""")
    assert "Fits: Yes" in ask(plan)

    # Until they join the group, the user has an automatic daemon.
    server = serve(command)
    assert "limited by" in ask(example("README.md", "In another terminal"))
    system.post("8080/completion", REQUEST | {"n_predict": 32})
    assert "generation is limited by" in ask(example("monitoring.md", "The verdict"))
    stop(server)
    ask("expertctl stop")

    system.run("USER=newcomer\n" + example("install.md", "The Debian package"))
    server = serve(command)
    system.run("echo Arena=16M >>/etc/expertd/expertd.conf\n" + example("tuning.md", "Limiting the arena"))
    assert "of a limit of 16.0 MiB" in ask("expertctl stats")

    pinned, said = [], []
    for line in example("tuning.md", "Pins").splitlines():
        said.append(ask(line))
        pinned.append(json.loads(ask("expertctl stats --json"))["pinned_bytes"])
    assert 0 == pinned[3] < pinned[0] <= 4 * MIB < pinned[1]
    assert f"{pinned[2] / MIB:.1f} MiB" in said[2]
    stop(server)

    server = serve(example("prompts.md", "Turning it on"))
    stop(server)
    listing = ask(example("prompts.md", "Listing and deleting them"))
    assert "model.gguf" in listing
    assert "model.gguf" not in ask("expertctl prompts")

    wrap, undo = example("llama.md", "Wrapping a program").splitlines()
    programs = "sha256sum llama.cpp/build/bin/llama-server*"
    before = ask(programs)
    ask(wrap)
    server = serve("llama-server -m model.gguf -c 4096 --port 8080")
    system.paged()
    stop(server)
    ask(undo)
    assert ask(programs) == before

    system.run(example("install.md", "Removing the package"))
    assert not system.run("find /etc /usr/bin /usr/include /usr/lib /usr/share -name '*expert[cd]*'").stdout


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


def advice(system, name):
    findings = json.loads(system.run("expertctl doctor --json").stdout)
    return [(each["status"], each["remedy"]) for each in findings if each["check"] == name]


def test_an_ollama_that_has_llama_server(systems, scratch):
    copy_llama(scratch / "ollama/lib/ollama")
    (scratch / "ollama/bin").mkdir()
    shutil.copy(TOP / "tests/package/service/ollama", scratch / "ollama/bin")
    system = systems(binds={"/opt/ollama": scratch / "ollama"})
    system.programs = ["/opt/ollama/bin"]
    assert advice(system, "Ollama") == [("warning", "expertctl wrap /opt/ollama/lib/ollama/llama-server")]
    system.run(SYSTEMCTL)
    assert advice(system, "Ollama") == [("warning", " && ".join(recipe("Ollama").splitlines()))]
    system.serve(SYSTEMCTL + recipe("Ollama"), [11434])
    system.paged()
    assert advice(system, "Ollama") == [("ok", "")]


def test_an_older_ollama(systems, models):
    system = systems(models(architecture="llama"))
    system.programs = [form("ollama") / "root/bin"]
    assert advice(system, "Ollama") == [("warning", "update it to 0.30 or later")]
    system.serve(SYSTEMCTL + recipe("Ollama"), ())
    system.run("""until ollama list; do sleep 0.1; done
        printf 'FROM ./model.gguf\\nPARAMETER use_mmap true\\n' >Modelfile
        ollama create paged -f Modelfile""")
    # Ollama cannot ignore the end of the text, and a token that is drawn at random may be that end.
    options = {"temperature": 0, "num_predict": 5, "num_ctx": 256}
    answer = system.post(
        "11434/api/generate",
        {"model": "paged", "prompt": "abc", "raw": True, "options": options, "stream": False},
    )
    assert answer["eval_count"] == 5
    system.paged()
    assert "expertd: paging paged:latest" in system.log.read_text()


def test_lm_studio(systems, scratch):
    """With no environment at all, the server still gets the user's usual daemon and configuration."""
    system = systems()
    system.run("mkdir -p /run/user; ln -s /run /run/user/0; cp -r .config ~root")
    for runtime in "avx2-2.79.0", "vulkan-avx2-2.79.0":
        copy_llama(scratch / f"home/.lmstudio/extensions/backends/llama.cpp-linux-x86_64-{runtime}")
    [(_, first), (_, second)] = advice(system, "LM Studio")
    system.run(second)
    assert advice(system, "LM Studio") == [("warning", first), ("ok", "")]
    system.run(recipe("LM Studio"))
    system.serve(LM_STUDIO)
    assert system.paged()["arena_bytes"] == 20 << 20
    assert advice(system, "LM Studio") == [("ok", "")] * 2


def test_doctor_finds_only_what_is_there(systems):
    system = systems()
    system.programs = []
    assert [advice(system, name) for name in ("llama.cpp", "Ollama", "LM Studio", "KoboldCpp")] == [[]] * 4
    system.run(
        "mkdir -p .cache/lm-studio/extensions/backends Downloads; touch 'Downloads/koboldcpp-linux-x64 (1)'"
    )
    system.run(f"cp {form('hosts')}/host-stripped /usr/bin/llama-server")
    assert advice(system, "LM Studio") == [("warning", "update LM Studio and its runtimes")]
    assert advice(system, "KoboldCpp") == [
        ("warning", "expertctl run -- '/srv/models/Downloads/koboldcpp-linux-x64 (1)' --usemmap")
    ]
    assert "BUILD_SHARED_LIBS=ON" in advice(system, "llama.cpp")[0][1]


def test_llama_cpp_python(systems):
    system = systems()
    system.programs = [form("conda-python") / "root/bin"]
    system.serve(recipe("llama-cpp-python"), ())
    system.run("until curl -sf --noproxy '*' localhost:8080/v1/models; do sleep 0.1; done")
    answer = system.post("8080/v1/completions", {"prompt": "abcdefgh" * 5, "max_tokens": 5, "temperature": 0})
    assert answer["usage"]["completion_tokens"] == 5
    system.paged()


def test_several_drives(systems, loop):
    system = systems(binds={"/mnt/second": loop.folder})
    system.serve(example("tuning.md", "Several drives"))
    assert [(mirror["path"], mirror["problem"]) for mirror in system.paged()["mirrors"]] == [
        ("/mnt/second/model.gguf", "")
    ]


def test_a_schedulers_job(systems):
    system = systems()
    system.serve(recipe("Many hosts under a scheduler"))
    system.paged()
