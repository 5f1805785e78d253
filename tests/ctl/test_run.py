"""expertctl run and stats, the daemon's flags, and the example."""

import os
import signal
import socket

import gguf
import pytest
from harness import (
    BUILD,
    EXPERTCTL,
    EXPERTD,
    HOST,
    LLAMA,
    MAPPING,
    MIB,
    PAGING,
    PRELOAD,
    Logits,
    Server,
    eventually,
    finish,
    notices,
    one_line,
    process_state,
    prompt,
    run,
    same,
    start,
    summary,
)


def test_run_starts_a_daemon_that_later_runs_share(daemon, model):
    logits = Logits(model, prompt(10))
    assert notices(logits.check(daemon, flags=["--arena", "20M"])) == []
    first = daemon.stats()
    assert first["arena_bytes"] == 20 * MIB

    second = logits.check(daemon)
    assert (notices(second), summary(second).hit_rate) == ([], 100)
    assert (daemon.stats()["pid"], daemon.stats()["arena_bytes"]) == (first["pid"], 20 * MIB)


def test_a_later_run_resizes_an_automatic_daemon(daemon, model):
    logits, seen = Logits(model, prompt(10)), []
    for size in "4M", "16M", "auto", "2M":
        said = notices(logits.check(daemon, flags=["--arena", size]))
        assert ["resized the running daemon's arena" in line for line in said] == [True] * bool(seen)
        seen.append(daemon.stats())
    small, larger, automatic, smallest = (stats["target_bytes"] for stats in seen)
    assert (small, larger, smallest) == (4 * MIB, 16 * MIB, 2 * MIB)
    assert automatic > 200 * MIB
    assert seen[1]["resident_bytes"] > 4 * MIB
    assert len({stats["pid"] for stats in seen}) == 1


def test_runs_that_start_together_end_up_with_one_daemon(daemon, model):
    logits = Logits(model, prompt(10))
    processes = [logits.start(daemon) for _ in range(4)]
    counts = [summary(logits.finish(process)) for process in processes]
    assert daemon.stats()["decode_ops"] == sum(count.decode for count in counts)
    assert not any(count.private for count in counts)


def test_run_leaves_a_state_directory_to_the_daemon_that_has_it(daemons, model):
    first, second = daemons(), daemons()
    second.env["XDG_STATE_HOME"] = first.env["XDG_STATE_HOME"]
    first.run("true", flags=["--arena", "32M"])
    result = Logits(model, prompt(10)).check(second, flags=["--arena", "32M"])
    pinned = first.json("pin", model, "--layers", 0)["bytes"]
    warning = second.ctl("pin", model, "--layers", 1, "--experts", 0)

    pid = first.stats()["pid"]
    os.kill(pid, signal.SIGTERM)
    eventually(lambda: process_state(pid) in ("gone", "Z"))
    first.run("true", flags=["--arena", "32M"])
    assert [restored["bytes"] for restored in first.json("restore")] == [pinned]
    [notice] = notices(result)
    assert f"another daemon is using {first.folder}/expertd" in notice
    one_line(warning, "will not survive a restart")


def test_the_default_arena_leaves_room_for_the_rest(daemon, model):
    daemon.run("true", "-m", model)
    plan = daemon.json("plan", model)
    assert (
        plan["memory_bytes"] / 2 < daemon.stats()["arena_bytes"] < plan["memory_bytes"] - plan["dense_bytes"]
    )


def test_a_daemon_exits_when_idle_and_not_before(daemon):
    daemon.start("1M", "--exit-idle", 2)
    assert daemon.run("sh", "-c", f"sleep 2.5; {EXPERTCTL} stats").stdout
    process, daemon.process = daemon.process, None
    assert process.wait() == 0
    assert not daemon.socket.exists()


def test_socket_activation_and_readiness(daemon, model):
    with (
        socket.socket(socket.AF_UNIX) as listener,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify,
    ):
        listener.bind(str(daemon.socket))
        listener.listen()
        notify.bind(str(daemon.folder / "notify"))
        shell = ["bash", "-c", f'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&{listener.fileno()}', "bash"]
        daemon.start(
            "1M", wrapper=shell, pass_fds=[listener.fileno()], env={"NOTIFY_SOCKET": notify.getsockname()}
        )
        assert "READY=1" in notify.recv(4096).decode().splitlines()
    assert daemon.verify(model, "--steps", 10)["private_reads"] == 0


def test_status_and_streams_pass_through(daemon):
    result = daemon.start("1M").run("sh", "-c", "echo out; exit 7", status=7)
    assert result.stdout == "out\n"
    one_line(result, "nothing was paged")


@pytest.mark.parametrize("flag", ["--help", "--version", "--no-such-flag"])
def test_nothing_is_added_to_llamas_own_answer(daemon, flag):
    stock = run(LLAMA / "llama-server", flag, status=None)
    result = daemon.start("1M").run(LLAMA / "llama-server", flag, status=stock.returncode)
    assert (result.stdout, notices(result)) == (stock.stdout, [])


def test_a_server_says_that_it_is_paged(daemon, model, scratch):
    server = Server(scratch, daemon.start("2M"), "-m", model, "-c", 512)
    server.complete(prompt(10), 2)
    [line] = PAGING.finditer(server.log.read_text())
    assert (line["name"], line["arena"]) == (model.name, "2.0 MiB")
    assert line["experts"] == f"{daemon.json('plan', model)['expert_bytes'] / MIB:.1f} MiB"


def test_the_automatic_daemon_reads_the_users_configuration(daemon):
    (daemon.folder / "config/expertd").mkdir(parents=True)
    (daemon.folder / "config/expertd/expertd.conf").write_text("Arena=24M\n")
    daemon.run("true")
    assert daemon.stats()["arena_bytes"] == 24 * MIB


def test_the_arena_keeps_within_a_limit_on_file_sizes(daemon, model):
    daemon.wrapper = ["prlimit", f"--fsize={1000 * MIB}"]
    assert notices(Logits(model, prompt(10)).check(daemon)) == []
    assert daemon.stats()["ceiling_bytes"] == 1000 * MIB


@pytest.mark.plain_build  # ASan needs terabytes of addresses
def test_a_command_keeps_its_limited_address_space(daemon, model):
    daemon.wrapper = ["prlimit", f"--as={2000 * MIB}"]
    logits = Logits(model, prompt(10), "-c", 512, "-t", 2)
    result = logits.paged(daemon)
    assert same(result.logits, logits.stock())
    [notice] = notices(result)
    assert "runs untouched" in notice
    one_line(daemon.run(*logits.command, flags=["--strict"], status=1), "cannot start a daemon")


def test_a_command_runs_when_its_daemons_socket_was_deleted(daemon, model):
    daemon.start("1M").socket.unlink()
    logits = Logits(model, prompt(10))
    result = logits.paged(daemon)
    assert same(result.logits, logits.stock())
    assert MAPPING.search(result.stderr) or "runs untouched" in result.stderr
    daemon.stop()


def closing(*numbers):
    return ["sh", "-c", 'exec "$@" ' + " ".join(f"{number}>&-" for number in numbers), "sh"]


@pytest.mark.parametrize("closed", [[0], [1], [2], [0, 1, 2]], ids=str)
def test_closed_streams_stay_closed_and_hold_nothing_of_ours(daemon, scratch, closed):
    """The command reports its own open streams, and what expertctl has under those numbers."""
    script = """own=; for n in 0 1 2; do [ -e /proc/$$/fd/$n ] && own=$own$n; done
        parents=$(readlink /proc/$PPID/fd/[012]); echo "=$own" $parents >"$0" """
    command = [EXPERTCTL, "run", "--arena", "1M", "--", "sh", "-c", script, scratch / "report"]
    run(*closing(*closed), *command, env=daemon.env | HOST)
    own, *parents = (scratch / "report").read_text().split()
    assert own == "=" + "".join(str(n) for n in range(3) if n not in closed)
    assert [parents[n] for n in closed] == ["/"] * len(closed)
    assert daemon.stats()["arena_bytes"] == MIB


def test_messages_do_not_go_into_a_trace_when_standard_error_is_closed(daemon, model, scratch):
    decode = [LLAMA / "llama-completion", "-m", model, "-p", "ab", "-n", 3, "--ignore-eos", "-no-cnv"]
    # The daemon is running already, so expertctl says that --arena has no effect.
    command = [EXPERTCTL, "trace", "--arena", "1M", "--output", scratch / "trace", "--"]
    quiet = ["sh", "-c", 'exec "$@" 2>/dev/null', "sh"]
    run(*closing(2), *command, *quiet, *decode, env=daemon.start("4M").env | HOST)
    assert "expertctl" not in (scratch / "trace").read_text()
    assert daemon.json("simulate", scratch / "trace", "--slots", 9)["misses"] > 0
    one_line(run(*closing(1), EXPERTCTL, "stats", env=daemon.env, status=1), "cannot write the output")


def test_the_command_dies_with_expertctl(daemon):
    process = daemon.start("1M").launch("sh", "-c", "echo $$; exec sleep 100")
    pid = int(process.stdout.readline())
    process.send_signal(signal.SIGKILL)
    eventually(lambda: process_state(pid) in ("gone", "Z"))


def test_the_preload_library_works_without_expertctl(daemon, model):
    logits = Logits(model, prompt(10))
    preload = {"LD_PRELOAD": f"{HOST.get('LD_PRELOAD', '')} {PRELOAD}", "LD_BIND_NOW": "1"}
    result = logits.finish(logits.start(env=daemon.start("1M").env | HOST | preload))
    assert same(result.logits, logits.stock())
    assert summary(result).decode == daemon.stats()["decode_ops"] > 0


def test_a_dense_model_runs_untouched_with_a_notice(daemon, models):
    logits = Logits(models(architecture="qwen3"), prompt(10), repack=True)
    result = logits.paged(daemon)
    assert same(result.logits, logits.stock())
    [notice] = notices(result)
    assert "is a dense model" in notice
    assert not daemon.socket.exists()

    hidden = daemon.run("sh", "-c", " ".join(map(str, logits.command)) + " -o /dev/null")
    [notice] = notices(hidden)
    assert "is a dense model" in notice


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path, data: None, "No such file"),
        (lambda path, data: path.mkdir(), "is a directory"),
        (lambda path, data: os.mkfifo(path), "not a regular file"),
        (lambda path, data: path.write_bytes(b""), "is empty"),
        (lambda path, data: path.write_text("<html>404</html>"), "not a GGUF file"),
        (lambda path, data: path.write_bytes(data[:1000]), "truncated"),
        (lambda path, data: path.write_bytes(data[:-1]), "truncated"),
        (lambda path, data: path.write_bytes(b"GGUF\x09" + data[5:]), "version 9"),
    ],
)
def test_a_bad_model_gets_one_line(daemon, model, scratch, damage, cause):
    path = scratch / "bad.gguf"
    damage(path, model.read_bytes())
    one_line(daemon.run(LLAMA / "llama-completion", "-m", path, status=1), path, cause)
    # An unfinished download can be planned from its header.
    has_header = cause == "truncated" and path.stat().st_size > MIB
    # A measurement would add a line whenever the machine is busy.
    speeds = ["--disk-speed", "1G", "--memory-speed", "10G"]
    one_line(daemon.ctl("plan", path, *speeds, status=0 if has_header else 1), path, cause)


@pytest.mark.parametrize("size", ["", "lots", "-1G", "0", "4X", "101%", "9999T"])
def test_a_bad_size_gets_one_line(daemon, size):
    one_line(daemon.ctl("run", "--arena", size, "--", "true", status=2), "--arena", f"'{size}'")
    one_line(run(EXPERTD, "--socket", daemon.socket, "--arena", size, status=2), "--arena", f"'{size}'")


@pytest.mark.parametrize(
    ("name", "cause"), [("absent/socket", "No such file"), ("file", "not a socket"), ("x" * 120, "too long")]
)
def test_an_unusable_socket_gets_one_line(daemon, name, cause):
    (daemon.folder / "file").write_text("precious")
    env = {"EXPERTD_SOCKET": str(daemon.folder / name)}
    one_line(run(EXPERTD, "--socket", daemon.folder / name, status=1), name, cause)
    one_line(daemon.run("sh", "-c", "exit 7", env=env, status=7), name, cause, "runs untouched")
    one_line(daemon.run("sh", "-c", "exit 7", env=env, flags=["--strict"], status=1), name, cause)
    one_line(daemon.ctl("stats", env=env, status=1), name, cause)
    assert (daemon.folder / "file").read_text() == "precious"


def test_a_socket_in_use_is_left_alone_and_a_stale_one_replaced(daemon):
    one_line(run(EXPERTD, "--socket", daemon.start("1M").socket, status=1), "another daemon")
    assert daemon.answers()
    daemon.kill()
    assert daemon.start("2M").stats()["arena_bytes"] == 2 * MIB


@pytest.mark.parametrize(
    "arguments", [["frobnicate"], ["stats", "--bogus"], ["stats", "extra"], ["run"], ["plan"]]
)
def test_wrong_usage_gives_status_2(daemon, arguments):
    one_line(daemon.ctl(*arguments, status=2))


def test_a_missing_command_gets_one_line(daemon):
    one_line(daemon.start("1M").run("no-such-program", status=127), "no-such-program")


def test_stats_for_people_and_programs(daemon, model):
    client = daemon.start("2M").start_verifier(model, "--steps", 30, "--stay", stdin=-1)
    client.stdout.readline()
    stats = eventually(lambda: (s := daemon.stats())["hits"] + s["misses"] == 30 * 4 * 3 and s)
    assert 0 < stats["resident_bytes"] <= stats["arena_bytes"] == 2 * MIB
    assert stats["pinned_bytes"] == 0
    assert stats["bytes_read"] > stats["resident_bytes"]
    assert [(c["pid"], c["models"], c["misses"]) for c in stats["clients"]] == [
        (client.pid, [model.name], stats["misses"])
    ]
    assert [(m["name"], m["slices"], m["hits"]) for m in stats["models"]] == [
        (model.name, 576, stats["hits"])
    ]

    text = daemon.ctl("stats").stdout
    for word in "2.0 MiB", model.name, "verifier", f"{100 * stats['hits'] / 360:.1f}%":
        assert word in text
    assert "\033" not in text
    finish(client)


@pytest.mark.parametrize("alignment", [8, 32, 1024])
def test_the_example_sums_the_files_bytes(daemon, models, alignment):
    model = models(alignment=alignment)
    result = finish(start(BUILD / "examples/checksum", model, 5, 63, env=daemon.start("128K").env))
    tensors = [t for t in gguf.GGUFReader(model).tensors if t.name.startswith("blk.0.") and "_exps" in t.name]
    expected = [f"{t.name} {expert} {t.data[expert].sum()}" for t in tensors for expert in (5, 63)]
    assert sorted(result.stdout.splitlines()) == sorted(expected)
