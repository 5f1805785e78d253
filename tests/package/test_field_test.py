"""scripts/field-test, and the comparison of `expertctl bench` that it rests on."""

import os
import re
import shutil

import pytest
from harness import LLAMA, MIB, TOP, copy_llama, one_line, run

from tests.fixtures.cgroups import memory_limit
from tests.package.manual import example

pytestmark = [pytest.mark.plain_build, pytest.mark.timeout(600)]


def read_report(folder):
    """Returns the report, and each row's case and what it says of the logits."""
    report = (folder / "expertd-field-test.txt").read_text()
    rows = report.split("\n\n")[2].splitlines()[1:]
    return report, [(row[:30].strip(), row[52:65].strip()) for row in rows]


@pytest.fixture
def field_test(scratch):
    def test(*arguments, status=0, **options):
        run(TOP / "scripts/field-test", *arguments, cwd=scratch, status=status, **options)
        return read_report(scratch)

    return test


def test_it_compares_each_number_of_threads_and_keeps_paths_private(model, scratch):
    folder = copy_llama(scratch / "home of alice")
    shutil.copy(model, folder / "model.gguf")
    (folder / "scripts").symlink_to(TOP / "scripts")
    command = example("monitoring.md", "The field test")
    run("bash", "-ec", command, cwd=folder, env={"PATH": f"{folder}:{os.environ['PATH']}"})
    report, rows = read_report(folder)
    assert "Result: passed" in report
    assert {logits for _, logits in rows} == {"same"}
    counts = {int(name.removeprefix("CPU, -t ")) for name, _ in rows}
    assert min(counts) == 1
    assert max(counts) >= int(re.search(r"(\d+) cores", report)[1])
    assert re.search(r"auto +520 \+ 64 +same +[\d.]+ \([\d.]+x\) +[\d.]+ \([\d.]+x\)", report)
    assert "alice" not in report
    assert scratch.name not in report


def test_it_compares_on_a_gpu(field_test, models, gpu):
    report, rows = field_test("--quick", gpu / "llama-server", models(layers=2))
    assert {logits for _, logits in rows} == {"same"}
    assert {name for name, _ in rows} >= {"Vulkan0, prompts uploaded", "Vulkan0, experts on the CPU"}
    assert "Uploaded:" in report


def test_it_compares_a_model_that_is_larger_than_memory(oversized_model, scratch):
    with memory_limit(400 * MIB) as cgroup:
        words = [TOP / "scripts/field-test", "--quick", LLAMA / "llama-server", oversized_model]
        assert "Result: passed" in run(*cgroup.wrap(words), cwd=scratch).stdout


def test_a_corrupted_slice_fails_it(field_test, model, faults):
    report, rows = field_test("--quick", LLAMA / "llama-server", model, env=faults("corrupt"), status=1)
    assert "Result: FAILED" in report
    assert {logits for _, logits in rows} == {"DIFFERENT"}


def test_a_server_that_fails_is_reported_without_its_paths(field_test, model, scratch):
    flags = ["--", "--lora", scratch / "of alice/absent.gguf"]
    report, rows = field_test("--quick", LLAMA / "llama-server", model, *flags, status=1)
    assert {logits for _, logits in rows} == {"FAILED"}
    assert "lora" in report.lower()
    assert "alice" not in report


def test_bad_input_is_named_and_no_file_is_lost(model, scratch):
    (scratch / "notes").write_text("mine\n")
    server = LLAMA / "llama-server"
    for arguments, words in (
        ([server], "give a llama-server and a model"),
        ([scratch / "absent", model], "there is no program"),
        ([server, scratch / "notes"], "notes"),
        (["--minutes", "ten", server, model], "whole number"),
        (["--report", scratch / "notes", server, model], "is no report"),
    ):
        one_line(run(TOP / "scripts/field-test", *arguments, cwd=scratch, status=2), words)
    assert (scratch / "notes").read_text() == "mine\n"
