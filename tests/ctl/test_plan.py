"""`expertctl plan`: the context beside llama.cpp's own figures, and models that are not here yet."""

import collections
import os
import re
import shutil
import socket

import gguf
import numpy as np
import pytest
from harness import GIB, LLAMA, MIB, eventually, one_line, run

from tests.fixtures.hub import serving

MEMORY = ["--memory", "4G", "--no-speed"]
# A measurement would add a line whenever the machine is busy.
SPEEDS = ["--disk-speed", "1G", "--memory-speed", "10G"]
FILES = "/owner/name/resolve/main/"
SETTINGS = {
    "-c 1048576": "--context 1048576",
    "-c 1048576 -ctk q8_0 -ctv q8_0": "--context 1048576 --cache-type-k q8_0 --cache-type-v q8_0",
    # Many short sequences bring out the windows and the recurrent state.
    "-c 262144 -np 256": "--context 262144 --parallel 256",
}


def llamas_context_bytes(path, flags):
    """In whole MiB. Returns None if llama.cpp cannot make such a context."""
    result = run(LLAMA / "llama-fit-params", "-m", path, "--fit-print", "on", *flags.split(), status=None)
    return int(result.stdout.split()[2]) * MIB if result.returncode == 0 else None


@pytest.mark.plain_build
def test_the_context_of_every_architecture_is_llamas(daemon, scratch):
    run(LLAMA / "test-llama-archs", "-s", 1, "-o", scratch, status=None)
    right, rough = collections.Counter(), set()
    for path in sorted(scratch.glob("*-moe.gguf")):
        name, data = path.name.removesuffix("-moe.gguf"), path.read_bytes()
        if daemon.ctl("plan", path, *MEMORY, status=None).returncode:
            continue
        # Published files often leave it to llama.cpp to know which layers have a window.
        for variant in {data, data.replace(b"sliding_window_pattern", b"sliding_window_PATTERN")}:
            path.write_bytes(variant)
            for theirs, ours in SETTINGS.items():
                plan, expected = (
                    daemon.json("plan", path, *MEMORY, *ours.split()),
                    llamas_context_bytes(path, theirs),
                )
                if not plan["kv_cache_known"]:
                    rough.add(name)
                elif expected is not None:
                    got = plan["kv_cache_bytes"] + plan["state_bytes"]
                    assert got == pytest.approx(expected, rel=0.02, abs=MIB), (name, theirs)
                    right[name] += 1
    print(len(right), "are right, and these are rough:", rough)
    assert (right["gpt-oss"], right["qwen3next"], right["deepseek2"]) == (6, 3, 3)
    assert len(right) >= 50
    assert len(rough) <= 4


def test_a_context_that_does_not_fit(daemon, model):
    def plan(context, memory="512M"):
        return daemon.json("plan", model, "--memory", memory, "--context", context)

    too_long = plan(1 << 20)
    assert too_long["kv_cache_bytes"] == llamas_context_bytes(model, "-c 1048576") > GIB
    largest = too_long["largest_context"]
    assert [each["fits"] for each in (too_long, plan(largest), plan(largest + 1))] == [False, True, False]
    text = daemon.ctl("plan", model, "--memory", "512M", "--context", 1 << 20).stdout
    assert re.search(rf"Fits: No.*\n.*largest context that fits is -c {largest}\n", text)
    assert (plan(256, "300M")["fits"], plan(256, "300M")["largest_context"]) == (False, 0)
    one_line(daemon.ctl("plan", model, "--cache-type-k", "q3", status=2), "q3", "q8_0")


def speed_of(daemon, model, *flags):
    """The memory is so slow that the measured kernels hardly count."""
    machine = ["--memory", "4G", "--cores", 1024, "--memory-speed", "10M", "--disk-speed", "1M"]
    return daemon.json("plan", model, *machine, *flags)["speed"]


def test_a_described_machine_gets_the_speed_that_its_bytes_allow(daemon, model):
    plan = daemon.json("plan", model, *MEMORY)
    resident, paged = speed_of(daemon, model), speed_of(daemon, model, "--arena", "2M")
    assert (resident["hit_rate"], resident["limited_by"], paged["limited_by"]) == (
        1,
        "memory bandwidth",
        "disk",
    )
    assert (
        resident["generation"]["low"]
        < 10 * MIB / (plan["token_bytes"] + plan["dense_bytes"])
        < resident["generation"]["high"]
    )
    seconds = plan["token_bytes"] * (1 - paged["hit_rate"]) / MIB + (
        plan["token_bytes"] + plan["dense_bytes"]
    ) / (10 * MIB)
    assert paged["generation"]["low"] < 1 / seconds < paged["generation"]["high"]
    assert paged["prompt"]["low"] < 1000 * MIB / plan["expert_bytes"] < paged["prompt"]["high"]
    assert paged["generation"]["high"] <= 1.6 * paged["generation"]["low"]
    for gain, flags in (
        ("second_drive", ["--arena", "2M", "--disk-speed", "2M"]),
        ("twice_the_memory", ["--arena", "4M"]),
    ):
        better = speed_of(daemon, model, *flags)["generation"]["low"] / paged["generation"]["low"]
        assert 1 == resident[f"gain_{gain}"] < paged[f"gain_{gain}"] == pytest.approx(better, rel=0.01)
    assert speed_of(daemon, model, "--cores", 1, "--memory-speed", "1T")["limited_by"] == "cores"
    for flag, value in (
        ("--cores", 0),
        ("--disk-speed", "fast"),
        ("--memory-speed", "0"),
        ("--disk-speed", "50%"),
    ):
        one_line(daemon.ctl("plan", model, flag, value, status=2), flag)


def test_the_models_profile_is_found_and_used(daemon, model, models, scratch):
    """Eight experts of each layer take all tokens, and the arena has room for them."""
    (scratch / "script").write_text("".join(f"1 {i % 3} {i % 4} {4 + i % 4}\n" for i in range(6000)))
    usual = speed_of(daemon, model, "--arena", "4M")
    daemon.start("4M").verify(model, "--script", scratch / "script")
    daemon.ctl("profile", "save", model, scratch / "saved")
    eventually(lambda: list(daemon.state.glob("*.profile")))
    daemon.stop()
    daemon.state.rename(daemon.folder / "expertd")
    assert speed_of(daemon, model)["from_profile"]
    # The state of the system's daemon is closed to its users, so there it is asked.
    daemon.start("4M").ctl("profile", "load", model, scratch / "saved")
    eventually(lambda: not daemon.json("models")[0]["saving"])
    for stored in daemon.state.glob("*.profile"):
        stored.unlink()
    assert speed_of(daemon, model)["from_profile"]
    for flags in [], ["--profile", scratch / "saved"]:
        assert speed_of(daemon, model, "--arena", "4M", *flags)["hit_rate"] > 0.99
    assert (usual["from_profile"], 0.6 < usual["hit_rate"] < 0.7) == (False, True)
    assert not speed_of(daemon, models(layers=2))["from_profile"]
    one_line(daemon.ctl("plan", models(layers=2), "--profile", scratch / "saved", status=1), "other experts")


def test_a_running_daemons_arena_counts_as_memory_to_plan_with(daemon, oversized_model, limited):
    limited(daemon, 1000 * MIB)
    daemon.start(None).ctl("load", oversized_model)
    assert daemon.stats()["committed_bytes"] > 500 * MIB
    assert 800 * MIB < daemon.json("plan", oversized_model, "--no-speed")["memory_bytes"] <= 1000 * MIB


def test_the_verdict_promises_nothing_for_a_model_that_fits(daemon, model):
    machine = "--memory", "8G", "--disk-speed", "1G"
    assert "more memory or a second drive would not help" in daemon.ctl("plan", model, *machine).stdout
    assert "twice the memory would generate" in daemon.ctl("plan", model, *machine, "--arena", "4M").stdout


def test_this_machine_is_measured_and_nothing_is_left_behind(daemon, model, scratch):
    (scratch / "partial.gguf").write_bytes(model.read_bytes()[:MIB])
    daemon.env["XDG_CACHE_HOME"] = str(scratch)
    for path in model, scratch / "partial.gguf":
        text = daemon.ctl("plan", path).stdout
        assert re.search(r"Machine: \d+ cores, memory at [1-9].*/s, a disk at [1-9].*/s\n", text)
        assert re.search(r"Speed: [\d.]+-[\d.]+ tokens/s.*\n +Verdict: .*second drive", text)
    assert os.listdir(scratch) == ["partial.gguf"]


def split(model, folder, name):
    folder.mkdir(exist_ok=True)
    run(LLAMA / "llama-gguf-split", "--split-max-tensors", 15, model, folder / name)
    return sorted(folder.glob(f"{name}-*"))


def test_an_unfinished_download(daemon, model, scratch):
    shards = split(model, scratch, "part")
    whole = daemon.json("plan", shards[0], *MEMORY)
    assert whole["file_bytes"] == pytest.approx(sum(shard.stat().st_size for shard in shards), abs=100)
    os.truncate(shards[0], MIB)
    os.truncate(shards[1], MIB)
    unfinished = shards[1].rename(f"{shards[1]}.downloadInProgress")
    assert daemon.json("plan", shards[0], *MEMORY) == daemon.json("plan", unfinished, *MEMORY) == whole
    one_line(daemon.ctl("plan", shards[0], *SPEEDS), "still being downloaded")
    shards[2].unlink()
    one_line(daemon.ctl("plan", shards[0], status=1), shards[2], "URL or repository")
    os.truncate(shards[0], 100)
    one_line(daemon.ctl("plan", shards[0], status=1), shards[0], "header runs past the end")


@pytest.fixture
def hub(daemon, scratch, cleanup):
    (scratch / "hub").mkdir()
    served = cleanup.enter_context(serving(scratch / "hub"))
    daemon.env |= {"HF_ENDPOINT": served.url, "HF_TOKEN": "", "no_proxy": "127.0.0.1"}
    return served


def with_long_header(path):
    """Its vocabulary takes 3 MiB, and its tensors are a hole of 4 GiB."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list([f"{i:24}" for i in range(100000)])
    writer.add_tensor_info("blk.0.ffn_up_exps.weight", (64, 4096, 4096), np.dtype("f4"), 4 * GIB)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    size = path.stat().st_size
    os.truncate(path, size + 32 + 4 * GIB)
    return size


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_url_gives_the_files_answer_from_its_header_alone(daemon, hub, takes_ranges):
    """Without ranges, the server fills the socket's buffers before it finds that the client has gone."""
    header = with_long_header(hub.folder / "large.gguf")
    hub.takes_ranges = takes_ranges
    local = daemon.json("plan", hub.folder / "large.gguf", *MEMORY)
    assert daemon.json("plan", f"{hub.url}/owner/name/blob/main/large.gguf?download=true", *MEMORY) == local
    assert local["expert_bytes"] == 4 * GIB
    assert header <= hub.bytes_sent < (header + 2 * MIB if takes_ranges else 100 * MIB)


def test_a_repository(daemon, hub, model, models, cleanup):
    hub.storage = cleanup.enter_context(serving(hub.folder))
    hub.refusal, hub.token, daemon.env["HF_TOKEN"] = (401, {}), "secret", "secret"
    small = shutil.copy(models(layers=1), hub.folder / "tiny-BF16.gguf")
    shutil.copy(models(layers=2), hub.folder / "tiny-F16.gguf")
    shards = split(model, hub.folder / "a folder", "tiny-UD-Q4_K_XL")
    for name in "README.md", "mmproj-F16.gguf", "imatrix.gguf", "damaged-Q2_K.gguf":
        (hub.folder / name).write_text("text")

    assert daemon.json("plan", "owner/name:q4_k_xl", *MEMORY) == daemon.json("plan", shards[0], *MEMORY)
    assert daemon.json("plan", "owner/name:F16")["groups"] == 2
    plans = daemon.json("plan", "owner/name", *MEMORY)
    assert [plan["groups"] for plan in plans] == [1, 2, 3]
    assert plans[0] == daemon.json("plan", small, *MEMORY)
    table = daemon.ctl("plan", "owner/name", *SPEEDS)
    assert re.findall(r"^(\S+) .* yes$", table.stdout, re.MULTILINE) == [plan["name"] for plan in plans]
    one_line(table, "damaged-Q2_K.gguf is not a GGUF file")
    one_line(daemon.ctl("plan", "owner/name:Q4_K", status=1), "no quantisation Q4_K")
    assert {authorisation for _, authorisation in hub.storage.requests} == {None}


@pytest.mark.parametrize("signs_ranges", [False, True])
def test_a_redirect_is_used_for_as_long_as_it_serves(daemon, hub, cleanup, signs_ranges):
    with_long_header(hub.folder / "large.gguf")
    hub.storage, hub.signs_ranges = cleanup.enter_context(serving(hub.folder)), signs_ranges
    local = daemon.json("plan", hub.folder / "large.gguf", *MEMORY)
    assert daemon.json("plan", hub.url + FILES + "large.gguf", *MEMORY) == local
    assert len(hub.storage.requests) > 3
    assert len(hub.requests) == (len(hub.storage.requests) - 1 if signs_ranges else 1)


@pytest.mark.parametrize("trouble", [(503, {"Retry-After": "1"}), (429, {}), (502, {}), (0, {})], ids=str)
def test_a_passing_trouble_is_waited_out(daemon, hub, model, cleanup, trouble):
    hub.storage = cleanup.enter_context(serving(hub.folder))
    local = daemon.json("plan", shutil.copy(model, hub.folder / "tiny-Q4_K.gguf"), *MEMORY)
    hub.troubles, hub.storage.troubles = [trouble], [trouble]
    assert daemon.json("plan", "owner/name:Q4_K", *MEMORY) == local
    assert hub.troubles == hub.storage.troubles == []


def test_retries_come_to_an_end(daemon, hub):
    hub.refusal = 503, {}
    one_line(daemon.ctl("plan", "owner/name", status=1), "(HTTP 503); try again later")
    assert len(hub.requests) == 6


@pytest.mark.parametrize(
    ("variable", "value", "file"),
    [
        ("HOME", "", ".cache/huggingface/token"),
        ("XDG_CACHE_HOME", "cache", "cache/huggingface/token"),
        ("HF_HOME", "hf", "hf/token"),
        ("HF_TOKEN_PATH", "mine", "mine"),
    ],
)
def test_the_token_that_a_login_saved_is_used(daemon, hub, model, scratch, variable, value, file):
    hub.refusal, hub.token = (401, {}), "secret"
    url = hub.url + FILES + shutil.copy(model, hub.folder / "a.gguf").name
    (scratch / file).parent.mkdir(parents=True, exist_ok=True)
    (scratch / file).write_text("secret\r\n")
    daemon.env |= dict.fromkeys(["XDG_CACHE_HOME", "HF_HOME", "HF_TOKEN_PATH"], "") | {
        variable: str(scratch / value)
    }
    daemon.ctl("plan", url, *MEMORY)
    for env in {"HF_TOKEN": "another"}, {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}:
        one_line(daemon.ctl("plan", url, env=env, status=1), "HTTP 401")


def test_the_token_goes_only_to_the_hub_and_a_proxy_is_used(daemon, hub, model, cleanup):
    shutil.copy(model, hub.folder)
    other = cleanup.enter_context(serving(hub.folder))
    daemon.ctl("plan", other.url + FILES + model.name, env={"HF_TOKEN": "secret"})
    assert other.requests == [(FILES + model.name, None)]
    daemon.ctl(
        "plan", other.url + FILES + model.name, env={"http_proxy": hub.url, "no_proxy": "", "NO_PROXY": ""}
    )
    assert (len(other.requests), hub.requests) == (1, [(other.url + FILES + model.name, None)])


@pytest.mark.parametrize(
    ("status", "headers", "cause"),
    [
        (401, {}, "(HTTP 401): the repository is private or does not exist; check its name, set HF_TOKEN"),
        (401, {"X-Error-Code": "GatedRepo"}, "gated"),
        (403, {"X-Error-Code": "GatedRepo"}, "accept its terms"),
        (404, {}, "not found (HTTP 404)"),
        (429, {"RateLimit": '"api";r=0;t=55'}, "too many requests (HTTP 429); try again in 55 s"),
        (429, {"Retry-After": "70"}, "in 70 s"),
        (503, {"Retry-After": "600"}, "(HTTP 503); try again in 600 s"),
        (302, {"Location": FILES + "again"}, "redirects"),
        (302, {"Location": "file:///dev/null"}, "file"),
    ],
)
def test_a_refusal_is_named(daemon, hub, status, headers, cause):
    hub.refusal = status, headers
    for name in "owner/name", hub.url + FILES + "model.gguf":
        one_line(daemon.ctl("plan", name, status=1), name, cause)


def test_no_network_and_replies_of_the_wrong_kind(daemon, hub, model):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        one_line(
            daemon.ctl("plan", f"http://127.0.0.1:{closed.getsockname()[1]}/a.gguf", status=1),
            "cannot be reached",
        )
    one_line(daemon.ctl("plan", "owner/name", status=1), "has no GGUF model")
    replies = {
        b"<html>Log in</html>": "not a GGUF file",
        b"": "is empty",
        model.read_bytes()[:500]: "truncated",
    }
    for data, cause in replies.items():
        (hub.folder / "a.gguf").write_bytes(data)
        one_line(daemon.ctl("plan", hub.url + FILES + "a.gguf", status=1), "a.gguf", cause)
    hub.refusal = 200, {}
    one_line(daemon.ctl("plan", "owner/name", status=1), "not a list of files")
