"""The Debian package, installed in a sandbox: the README's first run and the recipes, as they are typed."""

import json
import re
import shutil

import pytest
from harness import DEPS, TOP, copy_llama, form, run
from system import System, recipe

from tests.fixtures.pages import code_block
from tests.fixtures.sandbox import sandbox

pytestmark = [pytest.mark.plain_build, pytest.mark.timeout(600)]

# scripts/test-service runs the unit, since it has a systemd. test_forms has a stand-in for KoboldCpp.
NOT_RUN_HERE = {"A systemd unit for llama-server", "KoboldCpp"}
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
def package_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    run(TOP / "scripts/build-deb", folder, env={"DEB_BUILD_OPTIONS": "noopt nostrip"})
    return next(folder.glob("*.deb"))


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
    own = "".join((TOP / f"tests/package/test_{name}.py").read_text() for name in ("package", "portable"))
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
    system.serve(recipe("Several drives"))
    assert [(mirror["path"], mirror["problem"]) for mirror in system.paged()["mirrors"]] == [
        ("/mnt/second/model.gguf", "")
    ]


def test_a_schedulers_job(systems):
    system = systems()
    system.serve(recipe("Many hosts under a scheduler"))
    system.paged()
