"""expertctl's commands that look after the arena, end to end."""

import json
import os
import pty
import re
import shutil
import signal
from pathlib import Path

import harness
import numpy as np
import pytest
from filesystems import loop_device, mounted, require_root
from harness import (
    EXPERTCTL,
    EXPERTD,
    LLAMA,
    MIB,
    TOP,
    Logits,
    eventually,
    finish,
    one_line,
    prompt,
    run,
    start,
    summary,
)

VERBS = re.findall(r"^  ([a-z]+) ", run(EXPERTCTL, "--help").stdout, re.MULTILINE)
ABSENT, RESIDENT, PINNED = 0, 2, 3


def residence(daemon, name="generated.gguf"):
    return np.array(daemon.json("top", "--model", name)["map"]["residence"]).reshape(3, 64)


def use(daemon, model, scratch, *lines):
    """Each line is a layer and its experts."""
    (scratch / "script").write_text("".join(f"1 {line}\n" for line in lines))
    return daemon.verify(model, "--script", scratch / "script")


def test_pins_by_layers_and_experts_outlive_the_command(daemon, model):
    done = daemon.start("8M").json("pin", model, "--layers", "0,2", "--experts", "1,8-11")
    expected = np.zeros((3, 64))
    expected[np.ix_([0, 2], [1, 8, 9, 10, 11])] = PINNED
    assert (residence(daemon) == expected).all()
    assert (done["experts"], done["bytes"]) == (10, daemon.stats()["pinned_bytes"])

    assert "Unpinned 5 experts" in daemon.ctl("unpin", model, "--layers", 2).stdout
    expected[2][expected[2] == PINNED] = RESIDENT
    assert (residence(daemon) == expected).all()
    assert daemon.json("unpin", model.name)["experts"] == 5
    assert daemon.stats()["pinned_bytes"] == 0


def test_pinned_slices_survive_a_flood_from_another_model(daemon, model, models, scratch):
    daemon.start("12M").verify(model, "--steps", 60)
    daemon.ctl("pin", model, "--layers", 1)
    daemon.verify(models(seed=1), "--steps", 30, "--top-k", 64)
    assert daemon.stats()["evictions"] > 1000
    counts = use(daemon, model, scratch, "1 " + " ".join(map(str, range(64))))
    assert (counts["hits"], counts["misses"]) == (64 * 3, 0)


def test_the_hottest_are_pinned_by_default(daemon, model, scratch):
    one_line(daemon.start("2M").ctl("pin", model, status=1), "no profile", "--layers")
    use(daemon, model, scratch, *["0 5 6", "1 7 8", "2 9 10"] * 3, "0 5 20", "1 7 21", "2 9 22")
    assert 0.2 < daemon.json("pin", model)["bytes"] / (2 * MIB) <= 0.25
    assert np.argwhere(residence(daemon) == PINNED).tolist() == [[0, 5], [0, 6], [1, 7], [2, 9]]


def test_pins_leave_room_for_demand_reads(daemon, model):
    daemon.start("8M").ctl("pin", model, "--experts", "0-3")
    pinned = daemon.stats()["pinned_bytes"]
    one_line(daemon.ctl("pin", model, "--all", status=1), "may take 7.0 MiB of the 8.0 MiB arena")
    one_line(daemon.ctl("resize", "1M", status=1), "is pinned", "unpin")
    assert (daemon.stats()["pinned_bytes"], daemon.stats()["arena_bytes"]) == (pinned, 8 * MIB)


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["--layers", "3"], 1, "layer 3"),
        (["--experts", "60-64"], 1, "expert 64"),
        (["--layers", "2-1"], 2, "not a list"),
        (["--layers", "1,"], 2, "not a list"),
        (["--experts", "-1"], 2, "not a list"),
        (["--size", "big"], 2, "not a size"),
        (["--all", "--layers", "1"], 2, "--all"),
        (["--profile", "absent"], 1, "No such file"),
    ],
)
def test_a_bad_choice_pins_nothing(daemon, model, flags, status, cause):
    one_line(daemon.start("8M").ctl("pin", model, *flags, status=status), cause)
    assert daemon.stats()["pinned_bytes"] == 0


@pytest.mark.parametrize("how", ["client", "restore", "moved"])
def test_pins_come_back_after_a_crash(daemon, model, scratch, how):
    path = Path(shutil.copy(model, scratch))
    pinned = daemon.start("8M").json("pin", path, "--experts", "3-5")["bytes"]
    daemon.kill()
    daemon.start("8M")
    if how == "restore":
        assert daemon.json("restore") == [{"model": path.name, "bytes": pinned}]
    else:
        path = path.rename(scratch / "moved.gguf") if how == "moved" else path
        daemon.start_verifier(path, "--stay", stdin=-1)
    eventually(lambda: daemon.stats()["pinned_bytes"] == pinned)
    assert (residence(daemon, path.name)[:, 3:6] == PINNED).all()


def test_a_moved_file_is_not_pinned_twice(daemon, model, scratch):
    path = Path(shutil.copy(model, scratch))
    pinned = daemon.start("8M").json("pin", path, "--experts", "0-11")["bytes"]
    daemon.ctl("load", path.rename(scratch / "moved.gguf"), "--experts", "0-11")
    assert [(entry["name"], entry["pinned_bytes"]) for entry in daemon.json("models")] == [
        ("moved.gguf", pinned)
    ]


def pin_copy(daemon, model, path, experts):
    path.parent.mkdir(exist_ok=True)
    return daemon.json("pin", shutil.copy(model, path), "--experts", experts)


def absent_pins(daemon):
    return sorted((pins["path"], pins["experts"]) for pins in daemon.stats()["absent_pins"])


@pytest.mark.parametrize("name", ["{}/gone.gguf", "./gone.gguf", "gone.gguf"])
def test_the_pins_of_a_deleted_model_are_shown_and_removed(daemon, model, scratch, name):
    path, name = scratch / "gone.gguf", name.format(scratch)
    pin_copy(daemon.start("8M"), model, path, "3-5")
    daemon.stop()
    path.unlink()
    daemon.start("8M")
    for verb in "models", "stats":
        assert re.search(rf"^gone.gguf +9 +\S+ +{path}$", daemon.ctl(verb).stdout, re.MULTILINE)
    one_line(daemon.ctl("restore"), "gone.gguf", "expertctl unpin")
    one_line(daemon.ctl("unpin", name, "--layers", 0, cwd=scratch, status=1), "all at once")
    one_line(daemon.ctl("unpin", model.parent / "gone.gguf", status=1), "No such file")
    assert absent_pins(daemon) == [(str(path), 9)]

    assert "Unpinned 9 experts of gone.gguf" in daemon.ctl("unpin", name, cwd=scratch).stdout
    daemon.stop()
    assert absent_pins(daemon.start("8M")) == []
    assert daemon.ctl("restore").stderr == ""


def test_deleted_models_of_one_name_are_unpinned_by_path(daemon, model, models, scratch):
    first, second = scratch / "a/model.gguf", scratch / "b/model.gguf"
    pin_copy(daemon.start("8M"), model, first, "0")
    pin_copy(daemon, models(seed=1), second, "0-1")
    daemon.stop()
    for path in first, second:
        shutil.rmtree(path.parent)
    one_line(daemon.start("8M").ctl("unpin", "model.gguf", status=1), "several", "path")
    assert daemon.json("unpin", first) == {"experts": 3, "bytes": 0, "model": "model.gguf"}
    assert absent_pins(daemon) == [(str(second), 6)]


@pytest.mark.parametrize("successor", ["another model", "a fragment"])
def test_unpin_removes_the_pins_of_a_model_that_was_replaced(daemon, model, models, scratch, successor):
    path = scratch / "model.gguf"
    pin_copy(daemon.start("8M"), model, path, "0-1")
    daemon.stop()
    path.write_bytes(models(seed=1).read_bytes() if successor == "another model" else b"GGUF")
    assert daemon.start("8M").json("unpin", path)["experts"] == 6
    assert absent_pins(daemon) == []


def test_absent_pins_go_by_their_own_files_name(daemon, model, scratch):
    """The files have one fingerprint, under which the daemon stores only one name."""
    pin_copy(daemon.start("8M"), model, scratch / "base.gguf", "0")
    pin_copy(daemon, model, scratch / "tuned.gguf", "0-1")
    daemon.stop()
    (scratch / "base.gguf").unlink()
    rows = daemon.start("8M").ctl("models").stdout.splitlines()[-2:]
    assert sorted(row.split()[:2] for row in rows) == [["base.gguf", "3"], ["tuned.gguf", "6"]]
    assert "3 experts of base.gguf" in daemon.ctl("unpin", "base.gguf").stdout
    assert absent_pins(daemon) == [(str(scratch / "tuned.gguf"), 6)]


def test_restore_reopens_every_pinned_file_of_one_fingerprint(daemon, model, scratch):
    daemon.start("8M")
    sizes = {
        name: pin_copy(daemon, model, scratch / name, f"0-{name[0]}")["bytes"]
        for name in ("1.gguf", "2.gguf")
    }
    daemon.stop()
    assert {entry["model"]: entry["bytes"] for entry in daemon.start("8M").json("restore")} == sizes
    assert {entry["name"]: entry["pinned_bytes"] for entry in daemon.json("models")} == sizes


def test_restore_loads_and_pins_the_configured_models(daemon, model, models, scratch):
    other = Path(shutil.copy(models(seed=1), scratch / "other model.gguf"))
    config = scratch / "models.conf"
    config.write_text(
        f"Model=/absent.gguf\nmodel = {model}\nLayers=1\nPin=yes\nModel='{other}'\nExperts=0-1\nPin=10%\n"
    )
    result = daemon.start("16M").ctl("restore", "--config", config, status=1)
    assert "/absent.gguf" in result.stderr
    assert residence(daemon).tolist() == [[ABSENT] * 64, [PINNED] * 64, [ABSENT] * 64]
    assert residence(daemon, other.name).tolist() == [[RESIDENT] * 2 + [ABSENT] * 62] * 3

    config.write_text(f"Model={model}\nLayers=x\n")
    one_line(daemon.ctl("restore", "--config", config, status=1), f"{config}:2", "not a list")
    daemon.ctl("restore", "--config", TOP / "systemd/models.conf")


def test_load_and_evict(daemon, model):
    assert daemon.start("32M").json("load", model)["bytes"] == daemon.stats()["resident_bytes"]
    assert summary(Logits(model, prompt(20)).check(daemon)).hit_rate == 100
    daemon.ctl("pin", model, "--layers", 0, "--experts", 0)
    assert daemon.json("evict", model, "--layers", "0-1")["experts"] == 127
    assert residence(daemon).sum(axis=1).tolist() == [PINNED, 0, 64 * RESIDENT]
    daemon.ctl("evict", model.name)
    assert daemon.stats()["resident_bytes"] == daemon.stats()["pinned_bytes"]
    one_line(daemon.ctl("evict", "unknown.gguf", status=1), "unknown.gguf")


def test_load_takes_what_fits_and_shows_progress(daemon, model):
    primary, terminal = pty.openpty()
    result = daemon.start("8M").ctl("load", model, stderr=terminal)
    assert "do not fit" in result.stdout
    assert daemon.stats()["resident_bytes"] > 0.8 * 8 * MIB
    assert "\033[K" in os.read(primary, 65536).decode()
    os.close(primary)
    os.close(terminal)


def test_resize_frees_memory_while_clients_run(daemon, model):
    daemon.start("32M", "--arena-max", "48M").ctl("load", model)
    daemon.ctl("pin", model, "--layers", 2, "--experts", "56-63")
    pinned = daemon.stats()["pinned_bytes"]
    jobs = [Logits(model, prompt(1200), "-ub", batch, "-t", 1) for batch in (1, 9)]
    processes = [job.start(daemon) for job in jobs]
    eventually(lambda: daemon.stats()["clients"])
    assert daemon.stats()["committed_bytes"] > 22 * MIB

    assert daemon.json("resize", "4M")["arena_bytes"] == 4 * MIB
    eventually(lambda: daemon.stats()["committed_bytes"] <= 4 * MIB)
    assert daemon.stats()["pinned_bytes"] == pinned
    for size in "48M", "2M", "10M":
        daemon.ctl("resize", size)
    for job, process in zip(jobs, processes, strict=True):
        job.check_started(process)
    one_line(daemon.ctl("resize", "64M", status=1), "48.0 MiB", "ArenaMax")


def test_profiles_are_saved_shown_and_loaded(daemons, model, models, scratch):
    first, second, file = daemons().start("16M"), daemons().start("16M"), scratch / "saved"
    use(first, model, scratch, *["0 5", "1 " + " ".join(map(str, range(64))), "2 1 2"] * 2)
    first.ctl("profile", "save", model, file)
    shown = second.json("profile", "show", file, "--top", 1)
    assert shown == first.json("profile", "show", model.name, "--top", 1)
    assert [(g["tokens"], g["gini"], g["top_share"]) for g in shown["groups"]] == [
        (2, 63 / 64, 1),
        (2, 0, 1 / 64),
        (2, 62 / 64, 0.5),
    ]
    assert shown["groups"][0]["hits"][5] + shown["groups"][0]["misses"][5] == 2
    assert re.search(
        r"^ +0 +64 +2 +[\d.]+% +0\.984 +100\.0%$", first.ctl("profile", "show", file).stdout, re.MULTILINE
    )

    second.ctl("profile", "load", model, file)
    assert use(second, model, scratch, "0 5", "2 1 2")["misses"] == 0
    assert second.json("pin", model, "--profile", file, "--layers", 2)["experts"] == 2

    other = shutil.copy(models(seed=1), scratch / "other.gguf")
    for command in ["profile", "load", other, file], ["pin", other, "--profile", file]:
        one_line(second.ctl(*command, status=1), "a profile of generated.gguf", "not of other.gguf")
    one_line(first.ctl("profile", "save", model, other, status=1), "will not overwrite")
    one_line(first.ctl("profile", "load", model, other, status=1), "not an expertd profile")


def test_a_profile_warms_the_next_daemon_after_a_move(daemon, model, scratch):
    path = Path(shutil.copy(model, scratch))
    use(daemon.start("4M"), path, scratch, "0 5 6", "1 7", "2 9")
    resident = daemon.stats()["resident_bytes"]
    daemon.stop()
    daemon.start("4M").start_verifier(path.rename(scratch / "moved.gguf"), "--stay", stdin=-1)
    eventually(lambda: daemon.stats()["resident_bytes"] == resident)
    assert np.argwhere(residence(daemon, "moved.gguf")).tolist() == [[0, 5], [0, 6], [1, 7], [2, 9]]


@pytest.mark.parametrize(
    "text",
    [
        b"[expertd]\nArena=4M\n",
        b"\xef\xbb\xbf[Expertd]\r\n  arena = '4 MiB'  # small\r\n; done",
        b'ARENA\t=\t"4m"\rpreload=Off\r',
        "Arena: 4M\r\n".encode("utf-16"),
    ],
)
def test_configuration_is_read_as_people_mean_it(daemon, text):
    (daemon.folder / "conf").write_bytes(text)
    assert daemon.start(None, "--config", daemon.folder / "conf").stats()["arena_bytes"] == 4 * MIB


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Arnea=2M", "unknown key 'Arnea'"),
        ("Arena=2X", "not a size"),
        ("Arena 2M", "Key=value"),
        ("Preload=no", "twice"),
        ("ExitIdle=soon", "seconds"),
        ("AdminGroup=no-such-group", "no group"),
    ],
)
def test_a_wrong_setting_is_refused_and_the_old_ones_stay(daemon, line, cause):
    config = daemon.folder / "conf"
    config.write_text("Arena=8M\n")
    daemon.start(None, "--config", config)
    config.write_text(f"Preload=yes\n\n{line}\n")
    one_line(daemon.ctl("reload", status=1), f"{config}:3", cause)
    one_line(
        run(EXPERTD, "--config", config, "--socket", daemon.folder / "other", status=1), f"{config}:3", cause
    )
    assert daemon.stats()["arena_bytes"] == 8 * MIB


def test_reload(daemon):
    config = Path(shutil.copy(TOP / "systemd/expertd.conf", daemon.folder))
    config.write_text(config.read_text() + "Arena=8M\nArenaMax=16M\nSocket=/overridden\n")
    assert "--socket overrides Socket" in daemon.start(None, "--config", config).log()
    config.write_text("Arena=16M\nArenaMax=16M\n")
    assert daemon.json("reload")["arena_bytes"] == 16 * MIB
    config.write_text("Arena=2M\nArenaMax=32M\n")
    one_line(daemon.ctl("reload", status=1), "ArenaMax needs a restart")
    config.write_text("Arena=4M\nArenaMax=16M\n")
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: daemon.stats()["arena_bytes"] == 4 * MIB)


def test_models_clients_and_plan(daemon, model):
    client = daemon.start("2M").start_verifier(model, "--steps", 30, "--stay", stdin=-1)
    client.stdout.readline()
    [of_model], [of_client] = daemon.json("models"), daemon.json("clients")
    assert of_model["read_ns"] == of_client["read_ns"] >= of_client["disk_ns"] > 0
    for verb, word in ("models", model.name), ("clients", "verifier"):
        heading, row = daemon.ctl(verb).stdout.splitlines()
        assert word in row
        assert row[: heading.index("HITS") + 4].endswith("%")
    finish(client)

    plan = daemon.json("plan", model, "--memory", "1G")
    assert plan["expert_bytes"] == of_model["expert_bytes"] == 16 * plan["token_bytes"]
    assert 0 < model.stat().st_size - plan["expert_bytes"] - plan["dense_bytes"] < MIB
    daemon.stop()
    assert daemon.start(plan["arena_bytes"]).json("load", model)["bytes"] == plan["expert_bytes"]
    assert "100.0% of the experts" in daemon.ctl("plan", model).stdout


def test_stats_show_the_device_and_the_longest_turn(daemon, model):
    daemon.start("2M").start_verifier(model, "--steps", 30, "--stay", stdin=-1).stdout.readline()
    [device] = daemon.stats()["devices"]
    text, metrics = daemon.ctl("stats", "--verbose").stdout, daemon.ctl("stats", "--prometheus").stdout
    assert re.search(rf"^DEVICE +READ .*\n{device['name']} +[\d.]+ MiB", text, re.MULTILINE)
    assert re.search(r"[\d.]+ [mu]?s of CPU in its longest turn", text)
    for name in f'device_read_bytes_total{{device="{device["name"]}"}}', "longest_turn_seconds":
        assert float(metrics.split(f"\nexpertd_{name} ")[1].split()[0]) > 0


def test_doctor(daemon, model, scratch):
    def findings(*command, status=0):
        answer = json.loads(daemon.ctl("doctor", "--json", "--", *command, status=status).stdout)
        assert all(bool(finding["remedy"]) == (finding["status"] != "ok") for finding in answer)
        return {finding["check"]: finding["status"] for finding in answer}

    assert findings()["daemon"] == "ok"
    daemon.start("2M")
    healthy = findings("nice", LLAMA / "llama-server", "-m", model)
    assert healthy.pop("huge pages")
    assert healthy == dict.fromkeys(
        ["daemon", "permissions", "io_uring", "llama.cpp", "flags", "memory", "tuning", "model", "O_DIRECT"],
        "ok",
    )
    assert findings(LLAMA / "llama-server", "--no-mmap")["flags"] == "warning"
    assert findings(LLAMA / "llama-server", "-m", scratch / "absent.gguf", status=1)["model"] == "failed"
    assert findings(shutil.copy("/bin/true", scratch / "llama-cli"))["llama.cpp"] == "warning"
    assert findings(scratch / "llama-server", status=1)["llama.cpp"] == "failed"


def test_doctor_says_only_what_it_checked(daemon, models, scratch):
    (scratch / "llama-server").write_text(f'#!/bin/sh\nexec {LLAMA}/llama-server "$@"\n')
    (scratch / "llama-server").chmod(0o755)
    script = daemon.diagnose(scratch / "llama-server")
    assert "cannot be told" in script["llama.cpp"]["detail"]
    assert "flags" not in script

    assert "to llama.cpp alone" in daemon.diagnose(LLAMA / "llama-server", "--repack")["flags"]["detail"]

    presets = daemon.diagnose(LLAMA / "llama-server", "--models-preset", scratch / "presets.ini")
    assert "presets were not read" in presets["flags"]["detail"]

    dense = daemon.diagnose(LLAMA / "llama-server", "-m", models(architecture="qwen3"), "--no-mmap")
    assert "dense" in dense["model"]["detail"]
    assert "flags" not in dense


def diagnosis(daemon, model, check, status=0):
    result = daemon.ctl("doctor", "--json", "--", LLAMA / "llama-server", "-m", model, status=status)
    [finding] = [finding for finding in json.loads(result.stdout) if finding["check"] == check]
    return finding


def test_doctor_names_a_fuse_mount_that_keeps_the_daemon_out(daemon, model, scratch, monkeypatch):
    require_root()
    if not Path("/dev/fuse").exists():
        pytest.skip("this kernel has no FUSE")
    monkeypatch.setattr(harness, "EXPERTD", shutil.copy(EXPERTD, scratch))
    shutil.chown(daemon.folder, "nobody")
    daemon.start("2M", wrapper=["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"])

    with mounted(model.parent, scratch / "private", "-t", "fuse.bindfs", "-o", "no-allow-other") as folder:
        finding = diagnosis(daemon, folder / model.name, "model", status=1)
        assert "FUSE mount that the daemon's user may not read" in finding["detail"]
        assert "allow_other" in finding["remedy"]
    with mounted(model.parent, scratch / "shared", "-t", "fuse.bindfs", "-o", "allow_other") as folder:
        assert diagnosis(daemon, folder / model.name, "model")["status"] == "ok"


@pytest.mark.parametrize(
    ("kind", "option", "cause"),
    [("btrfs", "compress-force=zstd", "compressed"), ("ext4", "data=journal", "cannot read it directly")],
)
def test_doctor_names_direct_reads_that_fill_the_page_cache(daemon, model, scratch, kind, option, cause):
    if kind not in Path("/proc/filesystems").read_text().split():
        pytest.skip(f"this kernel has no {kind}")
    # Random weights would be stored as they are.
    contents = bytearray(model.read_bytes())
    contents[len(contents) // 2 :] = bytes(len(contents) - len(contents) // 2)
    run("truncate", "--size=256M", scratch / "image")
    run(f"mkfs.{kind}", "-q", scratch / "image")
    findings = []
    with loop_device(scratch / "image") as device:
        for i, options in enumerate(["defaults", option]):
            with mounted(device, scratch / "mount", "-o", options) as folder:
                (folder / f"{i}.gguf").write_bytes(contents)
                findings.append(diagnosis(daemon, folder / f"{i}.gguf", "O_DIRECT"))
    assert [finding["status"] for finding in findings] == ["ok", "warning"]
    assert "page cache" in findings[1]["detail"]
    assert cause in findings[1]["detail"]


def test_hostile_names_stay_plain_text_and_metrics_pass_promtool(daemon, model, scratch):
    path = shutil.copy(model, scratch / 'a"b\\c\nd\033[31m%s.gguf')
    client = daemon.start("2M").start_verifier(path, "--steps", 9, "--stay", stdin=-1)
    client.stdout.readline()
    commands = [["stats"], ["models"], ["clients"], ["top"], ["plan", path], ["profile", "show", path]]
    commands += [[verb, path, "--experts", 0] for verb in ("pin", "unpin", "load", "evict")]
    commands += [["profile", verb, path, scratch / "saved"] for verb in ("save", "load")]
    plain = 'a"b\\c?d?[31m%s.gguf'
    for command in commands:
        assert plain in daemon.ctl(*command).stdout, command
        assert json.dumps(plain) in daemon.ctl(*command, "--json").stdout, command
    assert plain in daemon.ctl("doctor", "--", LLAMA / "llama-cli", "-m", path).stdout
    assert plain in daemon.log()
    one_line(daemon.ctl("plan", f"{path}x", status=1), plain)

    (scratch / "metrics").write_text(daemon.ctl("stats", "--prometheus").stdout)
    assert f"\nexpertd_misses_total {daemon.stats()['misses']}\n" in (scratch / "metrics").read_text()
    with (scratch / "metrics").open() as metrics:
        run("promtool", "check", "metrics", stdin=metrics)


class Terminal:
    def __init__(self, daemon, *settings):
        self.tmux = ["tmux", "-u", "-f", "/dev/null", "-S", daemon.folder / "tmux"]
        variables = ["LC_ALL=C.UTF-8", f"EXPERTD_SOCKET={daemon.socket}", *settings]
        self.server = start(*self.tmux, "-D")
        eventually((daemon.folder / "tmux").exists)
        command = f"env -u NO_COLOR {' '.join(variables)} {EXPERTCTL} top; echo status $?; sleep 100"
        self("new-session", "-d", "-x", 80, "-y", 24, command)

    def __call__(self, *arguments):
        return run(*self.tmux, *arguments).stdout

    def shows(self, pattern, *flags):
        return eventually(
            lambda: re.search(pattern, text := self("capture-pane", "-p", *flags), re.MULTILINE) and text
        )


def test_top_in_a_terminal(daemon, models):
    model = models(layers=24)
    daemon.start("16M").verify(model, "--steps", 240)
    daemon.ctl("pin", model, "--layers", "0-1", "--experts", "0-7")
    terminal = Terminal(daemon)
    screen = terminal.shows("q quit")
    assert re.search(r"^ +0-1 PPPP[·░▒▓█]{28}  [·░▒▓█]{32}$", screen, re.MULTILINE)
    assert "  22-23 " in screen
    assert re.search(r"\033\[3\dm", terminal.shows("q quit", "-e"))

    terminal("resize-window", "-x", 150, "-y", 40)
    terminal.shows(r"^ +1 P{8}[·░▒▓█]{56}  [·░▒▓█]{64}$")
    terminal("resize-window", "-x", 30, "-y", 10)
    assert terminal.shows(r"^ +16-23 [·░▒▓█]{10}  [·░▒▓█]{10}\n +experts ").startswith("    Arena: ")
    daemon.stop()
    terminal.shows("Waiting for the daemon")
    terminal("send-keys", "q")
    assert "Waiting" not in terminal.shows("status 0")


def test_top_without_colour(daemon, model):
    daemon.start("2M").verify(model, "--steps", 30)
    terminal = Terminal(daemon, "NO_COLOR=1")
    assert "\033" not in terminal.shows("q quit", "-e")
    terminal("send-keys", "q")
    terminal.shows("status 0")


@pytest.mark.parametrize("verb", VERBS)
def test_every_command_has_help_a_manual_entry_and_completion(daemon, verb):
    assert daemon.ctl(verb, "--help").stdout.startswith(f"Usage: expertctl {verb}")
    assert f"*{verb}" in (TOP / "docs/man/expertctl.1.scd").read_text()
    script = f". {TOP}/client/ctl/completion/expertctl"
    for words in [verb[:-1]], [verb, "--"]:
        script += f"; COMP_WORDS=(x {' '.join(words)}) COMP_CWORD={len(words)}; _expertctl {EXPERTCTL}"
        script += '; echo "${COMPREPLY[@]}"'
    verbs, options = run("bash", "-c", script).stdout.splitlines()
    assert verb in verbs.split()
    assert ("--strict" if verb == "run" else "--json") in options.split()
