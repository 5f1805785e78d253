"""`run --keep-prompts`: a server that starts again has its prompts, and never anyone else's."""

import json
import os
import shutil
import signal
import socket
import stat
import time
from pathlib import Path

import pytest
from filesystems import make_image, mounted_image, require_root
from harness import (
    BUILD,
    LLAMA,
    MIB,
    Server,
    added_flags,
    assert_paged,
    eventually,
    notices,
    one_line,
    preloading,
    process_state,
    programs_of,
    prompt,
    run,
)

from tests.fixtures.devices import mounted
from tests.fixtures.generate import generate_adapter

KEEP = ["--keep-prompts"]
LONG, SHORT = prompt(2000), prompt(200)


@pytest.fixture
def daemon(daemon):
    daemon.env["XDG_CACHE_HOME"] = str(daemon.folder / "cache")
    return daemon


def serve(daemon, scratch, model, *arguments, flags=KEEP, **options):
    return Server(scratch, daemon, "-m", model, "-c", 4096, *arguments, flags=flags, **options)


def answer(server, text, key=None, **fields):
    """Returns the number of tokens that were computed, and the probabilities of the continuation."""
    body = {"prompt": text, "n_predict": 8, "temperature": 0, "n_probs": 5, "ignore_eos": True}
    status, reply = server.ask("/completion", body | fields, key)
    assert status == 200, reply
    return reply["timings"]["prompt_n"], reply["completion_probabilities"]


def store(daemon):
    return daemon.folder / "cache/expertd/prompts"


def kept(daemon):
    return daemon.json("prompts")


def keep_one(daemon, scratch, model, *arguments, text=SHORT, **options):
    server = serve(daemon, scratch, model, *arguments, **options)
    answer(server, text)
    return server.stop()


def computed_after_a_start(daemon, scratch, model, *arguments, **options):
    server = serve(daemon, scratch, model, *arguments, **options)
    return answer(server, SHORT)[0], notices(server.stop())


def server_pid(daemon):
    return daemon.stats()["clients"][0]["pid"]


@pytest.mark.parametrize("build", ["debian", "9222", "6999"])
def test_a_restart_continues_as_if_there_had_been_none(daemon, model, scratch, build):
    programs = programs_of(build)
    follow_up = LONG + prompt(20, 1)
    unbroken = serve(daemon, scratch, model, programs=programs)
    assert answer(unbroken, LONG)[0] == 2000
    expected = answer(unbroken, follow_up)
    unbroken.stop()
    daemon.ctl("prompts", "--clear")

    assert notices(keep_one(daemon, scratch, model, text=LONG, programs=programs)) == []
    again = serve(daemon, scratch, model, programs=programs)
    assert answer(again, follow_up) == expected
    assert expected[0] <= 20
    assert (notices(result := again.stop()), result.returncode) == ([], 0)
    eventually(lambda: [path.suffix for path in store(daemon).iterdir()] == [".prompt"])


def test_a_paged_model_continues_as_stock_would_without_a_restart(daemon, model, scratch):
    follow_up = LONG + prompt(20, 1)
    assert_paged(first := keep_one(daemon.start("2M"), scratch, model, "-nr", text=LONG))
    again = serve(daemon, scratch, model, "-nr")
    continued = answer(again, follow_up)
    assert_paged(again.stop())

    stock = Server(scratch, None, "-m", model, "-c", 4096, "-nr", *added_flags(first.stderr))
    answer(stock, LONG)
    assert continued == answer(stock, follow_up)
    assert continued[0] <= 20
    stock.stop()


def test_a_hybrid_model_continues_too(daemon, models, scratch):
    model = models(architecture="nemotron_h_moe")
    keep_one(daemon, scratch, model)
    assert computed_after_a_start(daemon, scratch, model)[0] <= 32


def test_a_dense_model_and_no_tuning_keep_prompts_too(daemon, models, scratch):
    model, flags = models(architecture="qwen3"), [*KEEP, "--no-tune"]
    keep_one(daemon, scratch, model, flags=flags)
    assert computed_after_a_start(daemon, scratch, model, flags=flags)[0] == 1


def test_every_slot_comes_back(daemon, model, scratch):
    texts = [letter * 20 + SHORT for letter in "abc"]
    server = serve(daemon, scratch, model)
    for text in texts:
        answer(server, text)
    server.stop()
    server = serve(daemon, scratch, model)
    assert [answer(server, text)[0] for text in texts] == [1, 1, 1]
    server.stop()
    assert len(kept(daemon)) == 3


@pytest.mark.plain_build  # The launcher drops the sanitizers' runtime.
def test_a_swap_and_back_under_a_launcher_that_signals_the_server_itself(daemon, model, models, scratch):
    counts = []
    for each in model, models(seed=1), model, models(seed=1):
        server = serve(daemon, scratch, each, wrapper=["sh", "-c", 'env -i "$@"; :', "sh"])
        counts.append(answer(server, SHORT)[0])
        os.kill(server_pid(daemon), signal.SIGINT)
        assert server.process.wait() == 0
    assert counts == [200, 200, 1, 1]


def test_a_signal_to_the_whole_group_saves_first(daemon, model, scratch):
    server = serve(daemon, scratch, model, start_new_session=True)
    answer(server, SHORT)
    os.killpg(server.process.pid, signal.SIGTERM)
    assert server.process.wait() == 0
    assert [entry["tokens"] for entry in kept(daemon)] == [207]


def test_a_stop_does_not_wait_for_a_request_to_end(daemon, model, scratch):
    server = serve(daemon, scratch, model)
    answer(server, SHORT)
    body = json.dumps({"prompt": "z" * 9, "n_predict": -1, "ignore_eos": True, "stream": True})
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(server.socket))
        client.sendall(f"POST /completion HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        assert client.recv(1)
        server.process.terminate()
        eventually(lambda: "cleaning up before exit" in server.log.read_text())
    assert server.process.wait() == 0
    assert [entry["tokens"] for entry in kept(daemon)] == [207]


def kill_saver(daemon):
    pid = server_pid(daemon)
    [saver] = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    os.kill(int(saver), signal.SIGKILL)
    eventually(lambda: process_state(saver) in ("gone", "Z"))


def test_a_server_stops_even_if_its_saver_has_died(daemon, model, scratch):
    server = serve(daemon, scratch, model)
    answer(server, SHORT)
    kill_saver(daemon)
    assert server.stop().returncode == 0


def test_a_server_stops_even_if_the_signal_finds_its_queue_locked(daemon, model, scratch):
    """Without a saver the first signal is the one that stops it, so the test chooses its moment."""
    env = preloading(BUILD / "tests/libsignal_in_lock.so") | {"SIGNAL_TRIGGER": str(scratch / "trigger")}
    server = serve(daemon, scratch, model, env=env)
    answer(server, SHORT)
    kill_saver(daemon)
    (scratch / "trigger").touch()
    eventually(lambda: server.process.poll() is not None)
    assert server.stop().returncode == 0


@pytest.mark.plain_build
def test_a_router_swaps_and_gets_its_prompts_back(daemon, model, models, scratch):
    (scratch / "presets.ini").write_text(f"[a]\nmodel = {model}\n[b]\nmodel = {models(seed=1)}\n")
    arguments = ["--models-preset", scratch / "presets.ini", "--models-max", 1, "-c", 4096, "--api-key", "k"]
    router = Server(scratch, daemon, *arguments, flags=KEEP, env={"LLAMA_CACHE": str(scratch)})
    assert [answer(router, SHORT, "k", model=name)[0] for name in "abab"] == [200, 200, 1, 1]
    assert router.stop().returncode == 0
    assert len(kept(daemon)) == 2


def test_a_server_sleeps_and_wakes_with_its_prompts(daemon, model, scratch):
    server = serve(daemon, scratch, model, "--sleep-idle-seconds", 1)
    answer(server, SHORT)
    eventually(lambda: server.ask("/props")[1]["is_sleeping"])
    assert answer(server, SHORT)[0] == 1
    eventually(lambda: server.ask("/props")[1]["is_sleeping"])
    assert notices(server.stop()) == []
    assert len(kept(daemon)) == 1


@pytest.mark.parametrize("way", ["flag", "variable", "file", "config"])
def test_with_an_api_key(daemon, model, scratch, way):
    key = "k" * 64
    (scratch / "keys").write_text(f"# A comment\n\n{key}\nother\n")
    config = daemon.folder / "config/llama.cpp/config.ini"
    config.parent.mkdir(parents=True)
    config.write_text(f"[*]\r\napi-key = {key} ; a comment\r\n" if way == "config" else "")
    arguments = {"flag": ["--api-key", f"{key},other"], "file": ["--api-key-file", scratch / "keys"]}.get(
        way, []
    )
    env, counts = {"LLAMA_API_KEY": key} if way == "variable" else {}, []
    for _ in range(2):
        server = serve(daemon, scratch, model, *arguments, env=env)
        assert server.ask("/slots")[0] == 401
        counts.append(answer(server, SHORT, key)[0])
        assert key not in server.stop().stderr
    assert counts == [200, 1]


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2"])
def test_on_a_port_that_changes_and_under_a_prefix(daemon, model, scratch, host):
    counts = []
    for _ in range(2):
        with socket.create_server((host, 0)) as free:
            port = free.getsockname()[1]
        url = f"http://{host}:{port}/llm"
        flags = ["--host", host, "--port", port, "--api-prefix", "/llm"]
        with (scratch / "log").open("w") as log:
            env = {"http_proxy": "nowhere://proxy"}
            process = daemon.launch(
                LLAMA / "llama-server", "-m", model, *flags, flags=KEEP, env=env, stderr=log
            )
        curl = ["curl", "-sf", "--noproxy", "*"]
        eventually(lambda: run(*curl, f"{url}/health", status=None).returncode == 0)  # noqa: B023
        reply = run(*curl, f"{url}/completion", "-d", f'{{"prompt": "{SHORT}", "n_predict": 1}}').stdout
        counts.append('"prompt_n":1,' in reply)
        process.terminate()
        assert process.wait() == 0
    assert counts == [False, True]


@pytest.mark.parametrize("change", ["weights", "cache", "rope", "variable", "config", "build", "adapter"])
def test_other_settings_never_get_the_state(daemon, model, models, scratch, change):
    own = Path(shutil.copy(model, scratch))
    keep_one(daemon, scratch, own)
    assert computed_after_a_start(daemon, scratch, own, "--alias", "harmless") == (1, [])
    if change == "weights":
        before = own.stat()
        with own.open("r+b") as file:
            file.write(models(seed=1).read_bytes())
        os.utime(own, ns=(before.st_atime_ns, before.st_mtime_ns))
    if change == "config":
        (daemon.folder / "config/llama.cpp").mkdir(parents=True)
        (daemon.folder / "config/llama.cpp/config.ini").write_text("[*]\nrope-freq-base = 500\n")
    arguments = {
        "cache": ["-ctk", "bf16"],
        "rope": ["--rope-freq-base", 500],
        "adapter": ["--lora", generate_adapter(scratch / "lora.gguf")],
    }.get(change, [])
    env = {"LLAMA_ARG_ROPE_FREQ_BASE": "500"} if change == "variable" else {}
    programs = programs_of("9222") if change == "build" else LLAMA
    n_computed, said = computed_after_a_start(daemon, scratch, own, *arguments, env=env, programs=programs)
    assert (n_computed, len(said)) == (200, change == "adapter")


def test_images_with_the_same_numbers_and_times_are_told_apart(daemon, model, models, scratch):
    require_root()
    counts = []
    for i, source in enumerate([model, models(seed=1)]):
        (scratch / f"{i}").mkdir()
        shutil.copy(source, scratch / f"{i}/m.gguf")
        image = make_image("squashfs", scratch / f"{i}", scratch / f"{i}.image")
        with mounted_image(image, scratch / "mount") as folder:
            counts += [computed_after_a_start(daemon, scratch, folder / "m.gguf")[0] for _ in range(2)]
            daemon.ctl("stop")
    assert counts == [200, 1, 200, 1]


@pytest.mark.parametrize("damage", ["byte", "short", "empty", "foreign"])
def test_a_damaged_or_foreign_file_costs_one_line(daemon, model, models, scratch, damage):
    keep_one(daemon, scratch, models(seed=1))
    keep_one(daemon, scratch, model)
    ours, theirs = (Path(entry["path"]) for entry in kept(daemon))
    data = bytearray(ours.read_bytes())
    data[len(data) // 2] ^= damage == "byte"
    ours.write_bytes({"short": data[:-1], "empty": b"", "foreign": theirs.read_bytes()}.get(damage, data))
    n_computed, [line] = computed_after_a_start(daemon, scratch, model)
    assert n_computed == 200
    assert "is not restored: its file is damaged" in line
    assert computed_after_a_start(daemon, scratch, model) == (1, [])


def test_a_full_disk_costs_one_line_and_spares_what_was_kept(daemon, model, scratch):
    require_root()
    with mounted("small", daemon.folder / "cache", "-t", "tmpfs", "-o", "size=1m"):
        keep_one(daemon, scratch, model)
        server = serve(daemon, scratch, model)
        answer(server, LONG)
        eventually(lambda: "is not kept" in server.log.read_text())
        answer(server, LONG + SHORT)
        [line] = notices(server.stop())
        assert "is full" in line
        assert computed_after_a_start(daemon, scratch, model) == (1, [])
        eventually(lambda: not list(store(daemon).glob("server-*")))


def test_the_size_is_kept_to_and_the_oldest_go_first(daemon, models, scratch):
    flags = ["--keep-prompts=800K"]
    for seed in range(3):
        keep_one(daemon, scratch, shutil.copy(models(), scratch / f"{seed}.gguf"), flags=flags)
    assert [entry["model"] for entry in kept(daemon)] == ["2.gguf", "1.gguf"]
    [line] = notices(keep_one(daemon, scratch, models(), text=LONG, flags=flags))
    assert "--keep-prompts allows 800.0 KiB" in line
    assert [entry["model"] for entry in kept(daemon)] == ["2.gguf", "1.gguf"]


@pytest.mark.plain_build
def test_kill_9_at_any_moment_leaves_nothing_wrong(daemon, models, scratch):
    """Each kill comes some milliseconds after a large save has begun, or after its end."""
    model = models(layers=6, experts=8, embedding=2048)
    texts = [prompt(n_tokens) for n_tokens in range(1000, 1400, 40)]
    arguments = ["-np", 1, "-ub", 512, "-ctk", "f32", "-ctv", "f32"]
    committed = []
    for text, delay in zip(texts, [0, 0.002, None, 0, 0.005, 0.01, 0.02, 0.04, 0.08, 0.001], strict=True):
        server = serve(daemon, scratch, model, *arguments, start_new_session=True)
        answer(server, text, n_predict=1)
        while not any(
            path.name == "partial" or f"-{len(text)}-" in path.name for path in store(daemon).rglob("*")
        ):
            time.sleep(0.0005)
        time.sleep(delay or 0)
        eventually(lambda: delay is not None or not list(store(daemon).glob("server-*/partial")))  # noqa: B023
        os.killpg(server.process.pid, signal.SIGKILL)
        assert notices(server.stop()) == []
        eventually(lambda: kept(daemon) is not None and not list(store(daemon).glob("server-*")))
        committed += [text for entry in kept(daemon) if entry["tokens"] == len(text)]
    assert committed

    unbroken = serve(daemon, scratch, model, *arguments, flags=[])
    expected = [answer(unbroken, text, n_predict=1) for text in (*committed, prompt(1400))][-1]
    server = serve(daemon, scratch, model, *arguments)
    assert answer(server, prompt(1400), n_predict=1) == expected
    assert notices(server.stop()) == []


def test_files_are_private_and_out_of_the_clients_reach(daemon, model, scratch):
    store(daemon).mkdir(parents=True, mode=0o755)
    server = serve(daemon, scratch, model, umask=0)
    answer(server, SHORT)
    [entry] = eventually(lambda: kept(daemon))
    path = Path(entry["path"])
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o700, 0o600]
    for name in path.name, f"../../{path.name}":
        assert server.ask("/slots/0?action=restore", {"filename": name})[0] == 400
    assert server.ask(f"/slots/{entry['slot']}?action=save", {"filename": "stray"})[0] == 200
    eventually(lambda: not list(store(daemon).glob("server-*/slots/*")))


def test_the_users_own_folder_for_slots_is_used_and_left_alone(daemon, model, scratch):
    (folder := scratch / "slots").mkdir()
    server = serve(daemon, scratch, model, "--slot-save-path", folder)
    answer(server, SHORT)
    assert server.ask("/slots/0?action=save", {"filename": "mine"})[0] == 200
    server.stop()
    server = serve(daemon, scratch, model, "--slot-save-path", folder)
    assert (answer(server, SHORT)[0], os.listdir(folder)) == (1, ["mine"])


@pytest.mark.parametrize("flag", ["--no-slots", "--reuse-port"])
def test_a_flag_that_prevents_it_is_named(daemon, model, scratch, flag):
    [line] = notices(keep_one(daemon, scratch, model, flag))
    assert line.startswith("expertd: prompts are not kept: ")
    assert flag in line


def test_long_rope_needs_a_context_of_the_users(daemon, models, scratch):
    model = models(architecture="llama", long_rope=True)
    server = Server(scratch, daemon, "-m", model, flags=KEEP)
    answer(server, SHORT)
    [line] = notices(server.stop())
    assert (line.endswith("give -c"), kept(daemon)) == (True, [])
    keep_one(daemon, scratch, model)
    assert computed_after_a_start(daemon, scratch, model) == (1, [])


def test_nothing_is_kept_unless_it_is_asked_for_and_only_a_server_can(daemon, model, scratch):
    keep_one(daemon, scratch, model, flags=[])
    command = [LLAMA / "llama-completion", "-m", model, "-p", "a", "-n", 1, "-no-cnv"]
    assert "no prompts were kept" in notices(daemon.run(*command, flags=KEEP))[0]
    assert not store(daemon).exists()
    assert daemon.ctl("prompts").stdout == "No prompts are kept.\n"


def test_they_are_listed_and_cleared(daemon, model, scratch):
    keep_one(daemon, scratch, model)
    (store(daemon) / "9-of-a-later-release.prompt").write_bytes(bytes(MIB))
    (store(daemon) / "notes.txt").touch()
    later, ours = daemon.ctl("prompts").stdout.splitlines()[1:3]
    assert later.startswith("(of another version)")
    assert ours.split()[:3:2] == ["generated.gguf", "207"]
    assert computed_after_a_start(daemon, scratch, model) == (1, [])
    assert daemon.ctl("prompts", "--clear").stdout.startswith("Deleted 2 prompts, 1.3 MiB")
    eventually(lambda: os.listdir(store(daemon)) == ["notes.txt"])


@pytest.mark.parametrize("words", [["--keep-prompts=much"], ["--keep-prompts=0"], ["--keep-prompts", "4G"]])
def test_a_bad_size_gets_one_line(daemon, words):
    one_line(daemon.ctl("run", *words, "--", "true", status=2), "--keep-prompts: ")
