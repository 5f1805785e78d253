"""The rule that the manual's commands are run, and those of them that need no installation."""

import os
import re
import shutil

import pytest
from harness import EXPERTCTL, LLAMA, TOP, eventually, finish, run, start
from system import recipe

from tests.fixtures import hub
from tests.package.manual import BLOCK, PAGES, code_by_heading, example, prose

pytestmark = pytest.mark.plain_build

EACH_PAGE = pytest.mark.parametrize("page", PAGES)
# These tests find the code by other means than example().
RUN_ELSEWHERE = {
    ("library.md", "Computing a layer"): ("tests/lib/test_library.py", "docs/library.md"),
    ("recipes.md", "A systemd unit for llama-server"): (
        "scripts/test-service",
        "A systemd unit for llama-server",
    ),
}
PROGRAM = (
    r"expertd|expertd-mlp|llama-[\w-]+|scripts/[\w-]+|\w+ctl|systemd-\w+"
    r"|apt|git|hf|meson|ninja|ollama|pip|podman|pytest|python3?|sudo"
)


def test_it_stays_short():
    words = {page: len(path.read_text().split()) for page, path in PAGES.items()}
    assert words["performance.md"] <= 2000
    assert sum(words.values()) <= 13000


@EACH_PAGE
def test_every_block_is_run_or_marked(page):
    assert all(block["language"] for block in BLOCK.finditer(PAGES[page].read_text()))
    tests = "".join(path.read_text() for path in TOP.glob("tests/**/test_*.py"))
    taken = set(re.findall(r'example\(\s*"(.*?)",\s*"(.*?)"', tests))
    recipes = re.findall(r'recipe\("(.*?)"\)', tests)
    for heading, code in code_by_heading(page).items():
        if elsewhere := RUN_ELSEWHERE.get((page, heading)):
            assert elsewhere[1] in (TOP / elsewhere[0]).read_text()
        elif page == "recipes.md" and heading in recipes:
            assert recipe(heading) == code
        else:
            assert (page, heading) in taken


@EACH_PAGE
def test_prose_names_only_programs_and_options_that_exist(page):
    """A command with operands belongs in a block, where it is run or marked."""
    for span in re.findall(r"`([^`]+)`", prose(page)):
        program, *words = re.sub(r"^(\w+=\S*\s+)+", "", span).split()
        if not re.fullmatch(PROGRAM, program):
            continue
        if program.startswith("scripts/"):
            assert (TOP / program).exists()
        if program == "expertctl" and words:
            verb, *words = words
            assert set(words) <= set(re.findall(r"--[\w-]+", run(EXPERTCTL, verb, "--help").stdout)), span
        assert all(word.startswith("-") for word in words), span


@pytest.fixture
def shell(daemon, model, scratch):
    """Starts commands in a folder that has model.gguf, with this build's programs in the PATH."""
    shutil.copy(model, scratch / "model.gguf")
    path = f"{EXPERTCTL.parent}:{LLAMA}:{os.environ['PATH']}"
    env = daemon.env | {"PATH": path, "XDG_CACHE_HOME": str(scratch / "cache")}

    def begin(commands, **variables):
        return start("bash", "-ec", commands, cwd=scratch, env=env | variables)

    return begin


def test_the_command_for_the_tests():
    """It is told to run one file of tests, in place of them all."""
    only = {"PYTEST_ADDOPTS": "tests/test_includes.py"}
    result = run("bash", "-ec", example("README.md", "Running the tests"), cwd=TOP, env=only)
    assert re.search(r"\b[1-9]\d* passed", result.stdout)


def test_the_developers_commands():
    for commands in (
        example("development.md", "Testing"),
        example("development.md", "Adding a quantised type"),
    ):
        result = run("bash", "-ec", commands, cwd=TOP)
        assert re.search(r"^[1-9]\d* passed, 0 failed, 0 skipped$", result.stdout, re.MULTILINE)


def test_the_files_that_it_names_exist():
    """A path may start inside the preload library's folder."""
    for page in "architecture.md", "development.md":
        names = re.findall(r"`(\w[\w/]*/\w+\.\w+)`", prose(page))
        assert names
        for name in names:
            assert (TOP / name).exists() or (TOP / "client/llama" / name).exists(), name


def test_checking_a_model(shell, model, scratch):
    (scratch / "hub").mkdir()
    for name in "model-Q4_K_M.gguf", "model-Q8_0.gguf":
        (scratch / "hub" / name).symlink_to(model)
    commands = example("planning.md", "Checking a model").replace("OWNER/NAME", "owner/name")
    with hub.serving(scratch / "hub") as server:
        table, remote, local = finish(shell(commands, HF_ENDPOINT=server.url)).stdout.split("Model: ")
    assert "Q4_K_M" in table
    assert "Q8_0" in table
    assert remote.startswith("model-Q4_K_M.gguf")
    for words in "for 8192 tokens", "Memory: 16.0 GiB", "Fits: Yes", "Speed: ":
        assert words in local


def test_planning_for_another_machine(shell):
    output = finish(shell(example("planning.md", "Planning for another machine"))).stdout
    assert "16 cores, memory at 80.0 GiB/s, a disk at 7.0 GiB/s" in output


def test_checking_a_command(shell, daemon):
    daemon.start("8M")
    assert "llama-server can be paged" in finish(shell(example("llama.md", "Checking your command"))).stdout


def test_comparing_with_stock(shell):
    assert (
        "Logits: the same as stock's"
        in finish(shell(example("monitoring.md", "Comparing with stock"))).stdout
    )


def test_warming_the_arena(shell, daemon, scratch):
    daemon.start("64M").verify(scratch / "model.gguf", "--steps", 30)
    finish(shell(example("tuning.md", "Warming the arena")))
    assert (scratch / "model.profile").read_bytes().startswith(b"expertd-profile 1\n")
    [model] = daemon.stats()["models"]
    assert model["resident_bytes"] == model["expert_bytes"]


def test_what_more_memory_would_give(shell, daemon, scratch):
    daemon.start("8M")
    generate = "llama-completion -m model.gguf -p abc -n 1100 -c 2048 -t 1 -no-cnv --ignore-eos"
    recording = shell(example("tuning.md", "What more memory would give"))
    # The recording follows the first process that generates, so it must have begun by then.
    eventually(lambda: any(scratch.glob("*chat.trace*")))
    finish(shell(f"expertctl run -- {generate}"))
    assert "LRU" in finish(recording).stdout
