"""The ways in which llama.cpp is built. CI has small hosts; scripts/test-forms adds whole programs."""

import re
import shutil
import struct
import sys

import pytest
from harness import (
    LLAMA,
    Logits,
    form,
    notices,
    one_line,
    output_of,
    prompt,
    run,
    same,
    start,
    summary,
)

# The hosts have their backends linked in, and must not load Debian's.
NO_BACKENDS = {"LLAMA_BIN": "/none"}
SECTIONS_AT, N_SECTIONS_AT, SECTION_BYTES, SYMBOL_TABLE = 0x28, 0x3C, 64, 2


def assert_served(daemon, result):
    counts, stats = summary(result), daemon.stats()
    assert notices(result) == []
    assert (stats["decode_ops"], stats["prefill_ops"]) == (counts.decode, counts.prefill)
    assert min(counts.decode, counts.prefill, stats["evictions"]) > 0
    assert counts.private == 0


def run_host(daemon, scratch, host, model, scenario="reload"):
    command = [host, scenario, model]
    logits, result = output_of(daemon.launch, scratch, *command, env=NO_BACKENDS)
    assert len(logits) == 40 * 100 * 4
    assert same(logits, output_of(start, scratch, *command, env=NO_BACKENDS)[0])
    return result


def assert_declined(daemon, result, command, *words, **options):
    """The run and `doctor` give one reason and one remedy."""
    [notice] = notices(result)
    finding = daemon.diagnose(*command, **options)["llama.cpp"]
    assert finding["status"] == "failed"
    for word in *words, finding["detail"].partition("cannot be paged: ")[2], finding["remedy"]:
        assert word in notice
    assert daemon.stats()["models"] == []


@pytest.mark.parametrize("name", ["static", "clang", "symbolic"])
def test_a_host_is_paged(daemon, model, scratch, name):
    host = form("hosts") / f"host-{name}"
    assert_served(daemon, run_host(daemon.start("1M"), scratch, host, model))
    assert daemon.diagnose(host)["llama.cpp"]["status"] == "ok"


@pytest.mark.plain_build
def test_a_library_like_koboldcpps_is_paged(daemon, model, scratch):
    """Python loads it privately. Only its dynamic symbols are left, and its tensors are longer."""
    library = form("hosts") / "host-kobold.so"
    assert "no symbols" in run("nm", library).stderr
    (scratch / "host").write_text(f"""#!{sys.executable}
import ctypes, sys
library = ctypes.CDLL({str(library)!r})
assert library.ggml_tensor_overhead() == 432
library.main(len(sys.argv), (ctypes.c_char_p * 5)(*map(str.encode, sys.argv)))
""")
    (scratch / "host").chmod(0o755)
    assert_served(daemon, run_host(daemon.start("1M"), scratch, scratch / "host", model))
    [notice] = notices(run_host(daemon, scratch, scratch / "host", model, "copy"))
    assert "--usemmap" in notice


def test_a_choice_of_no_expert_gives_zeros(daemon, model, scratch):
    """Debian's build is too old for this."""
    host = form("hosts") / "host-static"
    assert_served(daemon, run_host(daemon.start("1M"), scratch, host, model, "skip"))
    usual, skipping = (
        output_of(start, scratch, host, each, model, env=NO_BACKENDS)[0] for each in ("reload", "skip")
    )
    assert not same(usual, skipping)


@pytest.mark.plain_build
@pytest.mark.parametrize("name", ["static", "clang", "symbolic"])
def test_llamas_own_programs_are_paged(daemon, model, name):
    job = Logits(model, prompt(131), "-ub", 128, programs=form(name) / "bin")
    assert_served(daemon, job.check(daemon.start("1M")))
    assert daemon.diagnose(*job.command)["llama.cpp"]["status"] == "ok"


@pytest.mark.plain_build
@pytest.mark.parametrize("name", ["lto", "stripped"])
def test_llamas_own_programs_run_as_usual_without_their_symbols(daemon, model, scratch, name):
    if name == "stripped":
        run("strip", "-o", scratch / "llama-results", form("static") / "bin/llama-results")
    job = Logits(model, prompt(35), programs=form(name) / "bin" if name == "lto" else scratch, repack=True)
    result = job.paged(daemon.start("1M"))
    assert same(result.logits, job.stock())
    assert_declined(daemon, result, job.command, "linked statically")


@pytest.mark.plain_build
def test_llama_cpp_python(daemon, model):
    """It has no option to turn repacking off, so for stock the script changes its defaults."""
    script = f"""
import hashlib, sys, llama_cpp, llama_cpp.llama_cpp as api
defaults = api.llama_model_default_params
def without_repacking():
    params = defaults()
    params.use_extra_bufts = "stock" not in sys.argv
    return params
api.llama_model_default_params = without_repacking
for _ in range(2):
    llm = llama_cpp.Llama({str(model)!r}, logits_all=True, verbose=False)
    llm.eval(list(range(10, 90)))
    llm.eval([7])
    print(hashlib.sha1(llm.scores[:81].tobytes()).hexdigest())
    llm.close()
""".strip()
    command = [form("python") / "bin/python", "-c", script]
    result = daemon.start("1M").run(*command)
    assert result.stdout == run(*command, "stock").stdout != ""
    assert_served(daemon, result)


@pytest.mark.plain_build
def test_a_quiet_llama_cpp_python_is_told_why_it_is_not_paged(daemon, model):
    script = f"import llama_cpp; llama_cpp.Llama({str(model)!r}, use_mmap=False, verbose=False)"
    result = daemon.start("1M").run(form("python") / "bin/python", "-c", script)
    [notice] = notices(result)
    assert f"not paging {model.name}" in notice


@pytest.mark.parametrize("name", ["stripped", "pruned"])
def test_a_static_host_without_symbols_runs_as_usual(daemon, model, scratch, name):
    host = form("hosts") / f"host-{name}"
    result = run_host(daemon.start("1M"), scratch, host, model)
    assert_declined(daemon, result, [host], f"not paging {model.name}", "linked statically")
    strict = daemon.run(host, "reload", model, flags=["--strict"], env=NO_BACKENDS, status=1)
    assert f"refusing to load {model.name}" in strict.stderr


def cut_off_sections(data, symbols):
    del data[symbols + 8 :]


def move_symbols_past_the_end(data, symbols):
    struct.pack_into("<Q", data, symbols + 24, len(data) - 8)


def claim_endless_symbols(data, symbols):
    struct.pack_into("<Q", data, symbols + 32, 2**64 - 24)


def name_no_strings(data, symbols):
    struct.pack_into("<I", data, symbols + 40, 2**31)


def point_symbols_away_from_code(data, symbols):
    offset, size = struct.unpack_from("<QQ", data, symbols + 24)
    for symbol in range(offset, offset + size, 24):
        struct.pack_into("<Q", data, symbol + 8, 8)


@pytest.mark.parametrize(
    "damage",
    [
        cut_off_sections,
        move_symbols_past_the_end,
        claim_endless_symbols,
        name_no_strings,
        point_symbols_away_from_code,
    ],
)
def test_an_odd_symbol_table_is_declined(daemon, model, scratch, damage):
    """The kernel runs a program whatever its sections say."""
    host = shutil.copy(form("hosts") / "host-static", scratch / "host")
    data = bytearray(host.read_bytes())
    [first], [n] = struct.unpack_from("<Q", data, SECTIONS_AT), struct.unpack_from("<H", data, N_SECTIONS_AT)
    sections = range(first, first + n * SECTION_BYTES, SECTION_BYTES)
    [symbols] = [at for at in sections if struct.unpack_from("<I", data, at + 4) == (SYMBOL_TABLE,)]
    damage(data, symbols)
    host.write_bytes(data)
    assert_declined(daemon, run_host(daemon.start("1M"), scratch, host, model), [host], "linked statically")


def test_an_unknown_abi_runs_as_usual(daemon, model, scratch):
    """A copy of the library says that its tensors are larger, which only wastes a little memory."""
    [library] = (LLAMA.parent / "root/usr/lib").glob("*/libggml-base.so.0")
    at = int(
        re.search(r"^(\w+) T ggml_tensor_overhead$", run("nm", "-D", library).stdout, re.MULTILINE)[1], 16
    )
    data, usual, larger = library.read_bytes(), struct.pack("<I", 368), struct.pack("<I", 400)
    assert usual in data[at : at + 16]
    (scratch / "base.so").write_bytes(data[:at] + data[at:].replace(usual, larger, 1))

    job = Logits(model, prompt(35), repack=True)
    job.command = ["sh", "-c", f'LD_PRELOAD="$LD_PRELOAD {scratch}/base.so" exec "$@"', "sh", *job.command]
    result = job.paged(daemon.start("1M"))
    assert same(result.logits, job.stock())
    [notice] = notices(result)
    assert "struct ggml_tensor is not what expertd knows" in notice
    assert daemon.stats()["models"] == []


@pytest.mark.parametrize("linking", ["shared", "static"])
def test_a_ggml_without_devices_is_not_blamed_on_its_linking(daemon, model, scratch, linking):
    """This stands in for ik_llama.cpp, whose programs have the text of ggml's assertions too."""
    (scratch / "ggml.c").write_text("void ggml_init(void) {} void ggml_tensor_overhead(void) {}")
    (scratch / "main.c").write_text(
        "#include <stdio.h>\nvoid ggml_init(void);\nint main(int n, char **words) { ggml_init(); "
        'return fopen(words[2], "rb") ? 7 : printf("GGML_ASSERT(%s) failed", words[2]); }'
    )
    run("cc", "-shared", "-fPIC", scratch / "ggml.c", "-o", scratch / "libggml.so")
    ggml = scratch / ("libggml.so" if linking == "shared" else "ggml.c")
    run("cc", scratch / "main.c", ggml, "-o", scratch / "llama-cli")
    command = [scratch / "llama-cli", "-m", model]
    assert_declined(daemon, daemon.start("1M").run(*command, status=7), command, "no device interface")


def test_a_program_with_a_static_libc_runs_as_usual(daemon, model, scratch):
    (scratch / "main.c").write_text("int main(void) { return 7; }")
    run("cc", "-static", scratch / "main.c", "-o", scratch / "llama-cli")
    command = [scratch / "llama-cli", "-m", model]
    assert_declined(daemon, daemon.start("1M").run(*command, status=7), command, "libc included")
    one_line(daemon.run(*command, flags=["--strict"], status=1), "libc included")
