"""Today's build beside the releases, which are built from git history."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import builds
import gguf
import harness
import pytest
from harness import (
    BUILD,
    LLAMA,
    MIB,
    Logits,
    eventually,
    finish,
    notices,
    one_line,
    prompt,
    run,
    same,
    start,
    summary,
)

pytestmark = pytest.mark.plain_build


@dataclass
class Build:
    folder: Path

    @property
    def expertd(self):
        return self.folder / "daemon/expertd"

    @property
    def expertctl(self):
        return self.folder / "client/expertctl"

    def find(self, name):
        [path] = self.folder.glob(f"client/**/{name}")
        return path

    def libraries(self):
        """An environment in which a program of any build runs on this one's libraries."""
        return {
            "LD_LIBRARY_PATH": ":".join(
                str(self.find(f"lib{n}.so").parent) for n in ("expertd", "expertd-mx")
            )
        }


TODAY = Build(BUILD)
RELEASES = {commit: Build(builds.folder_of(commit)) for commit in builds.RELEASES}
*_, OLD = RELEASES.values()
FOLDER = OLD.folder.parent

each_release = pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)


@pytest.fixture(scope="module", autouse=True)
def _releases():
    for commit in RELEASES:
        builds.release(commit)


@pytest.fixture
def use(monkeypatch):
    """Chooses the programs that the harness runs from now on. Each expertctl preloads its own library."""

    def choose(client, server):
        monkeypatch.setattr(harness, "EXPERTCTL", client.expertctl)
        monkeypatch.setattr(harness, "EXPERTD", server.expertd)

    return choose


def assert_runs_on(program, build):
    loaded = re.findall(r"libexpertd\S* => (\S+)", run("ldd", program, env=build.libraries()).stdout)
    assert loaded
    assert all(Path(path).is_relative_to(build.folder) for path in loaded)


def decode(model):
    return [
        LLAMA / "llama-completion",
        "-m",
        model,
        "-p",
        "ab",
        "-n",
        9,
        "--temp",
        0,
        "--ignore-eos",
        "-no-cnv",
    ]


def verbs(build):
    return re.findall(r"^  ([a-z]+) ", run(build.expertctl, "--help").stdout, re.MULTILINE)


@each_release
def test_an_older_daemon_is_named_once_and_inference_goes_on(use, daemon, model, release):
    use(release, release)
    daemon.start("4M")
    use(TODAY, TODAY)
    logits = Logits(model, prompt(200), "-ub", 1)
    result = logits.paged(daemon)
    [notice] = notices(result)
    assert "the daemon is of an older release, so restart it" in notice
    assert (same(result.logits, logits.stock()), summary(result).private > 0) == (True, True)
    one_line(daemon.ctl("stats", status=1), "restart it")
    assert "restart it" in str(daemon.diagnose(*decode(model))["daemon"])


def test_stop_ends_an_older_automatic_daemon(use, daemon, model):
    use(OLD, OLD)
    daemon.run("true", flags=["--arena", "4M"])
    use(TODAY, TODAY)
    one_line(daemon.ctl("stats", status=1), "`expertctl stop`")
    daemon.ctl("stop")
    assert notices(Logits(model, prompt(10)).check(daemon)) == []


@pytest.mark.parametrize("batch", [1, 64])
def test_a_client_of_the_released_protocol_gives_stocks_logits(use, daemon, model, batch):
    use(OLD, TODAY)
    result = Logits(model, prompt(70), "-ub", batch).check(daemon.start("4M"))
    assert notices(result) == [
        f"expertd: paging {model.name}: 21.8 MiB of experts, through an arena of 4.0 MiB"
    ]
    stats = daemon.stats()
    assert Path(f"/proc/{stats['pid']}/exe").samefile(TODAY.expertd)
    assert stats["evictions"] > 0
    assert stats["private_reads"] == 0


def test_the_releases_verifier_gets_the_files_bytes_from_todays_library(daemon, model):
    verifier = OLD.folder / "tests/verifier"
    assert_runs_on(verifier, TODAY)
    result = run(verifier, model, "--steps", 200, env=daemon.start("2M").env | TODAY.libraries())
    counters = json.loads(result.stdout)
    assert counters["hits"] + counters["misses"] == 200 * 4 * 3
    assert counters["private_reads"] == 0
    assert daemon.stats()["bytes_read"] > 2 * MIB


def test_the_releases_expertctl_looks_after_the_daemon(use, daemon, model):
    use(OLD, TODAY)
    pinned = daemon.start("12M").json("pin", model, "--layers", 0, "--experts", "0-9")
    loaded = daemon.json("load", model, "--layers", 1, "--experts", "0-9")
    stats = daemon.stats()
    assert (pinned["experts"], loaded["experts"]) == (10, 10)
    assert stats["pinned_bytes"] == pinned["bytes"]
    assert stats["resident_bytes"] == pinned["bytes"] + loaded["bytes"]
    assert model.name in daemon.ctl("models").stdout
    assert daemon.json("evict", model)["experts"] == 10
    assert daemon.json("resize", "8M")["arena_bytes"] == 8 * MIB
    daemon.ctl("doctor", "--", *decode(model))

    daemon.stop()
    assert [result["bytes"] for result in daemon.start("12M").json("restore")] == [pinned["bytes"]]
    assert daemon.json("unpin", model.name)["experts"] == 10
    assert daemon.stats()["pinned_bytes"] == 0


def test_the_releases_example_runs_on_todays_library(daemon, model, scratch):
    program, headers = scratch / "checksum", FOLDER / "client/lib/include"
    run("cc", FOLDER / "examples/checksum.c", "-I", headers, OLD.find("libexpertd.so"), "-o", program)
    assert_runs_on(program, TODAY)
    result = run(program, model, 5, 63, env=daemon.start("128K").env | TODAY.libraries())
    tensors = [t for t in gguf.GGUFReader(model).tensors if t.name.startswith("blk.0.") and "_exps" in t.name]
    expected = [f"{t.name} {expert} {t.data[expert].sum()}" for t in tensors for expert in (5, 63)]
    assert sorted(result.stdout.splitlines()) == sorted(expected)
    assert daemon.stats()["misses"] == len(expected)


def test_the_releases_mx_tests_pass_on_todays_library():
    program = OLD.folder / "tests/test_mx"
    assert_runs_on(program, TODAY)
    run(program, env=TODAY.libraries())


@each_release
def test_a_releases_profiles_and_pins_open_whole(use, daemons, model, scratch, release):
    def pinned_experts():
        residence = daemon.json("top", "--model", model.name)["map"]["residence"]
        return [expert for expert, code in enumerate(residence) if code == 3]

    use(release, release)
    daemon = daemons().start("12M")
    run(release.folder / "tests/verifier", model, "--steps", 90, env=daemon.env)
    eventually(lambda: not daemon.stats()["clients"])
    daemon.ctl("pin", model, "--layers", "0,2", "--experts", "1,8-11")
    daemon.ctl("profile", "save", model, scratch / "saved")
    profile, pins = daemon.json("profile", "show", model), pinned_experts()
    assert sum(group["tokens"] for group in profile["groups"]) == 90
    assert len(pins) == 10
    daemon.stop()

    use(TODAY, TODAY)
    daemon.start("12M").ctl("restore")
    assert pinned_experts() == pins
    assert_holds(daemon.json("profile", "show", model), profile)
    assert_holds(daemon.json("profile", "show", scratch / "saved"), profile)
    fresh = daemons().start("12M")
    fresh.ctl("profile", "load", model, scratch / "saved")
    assert_holds(fresh.json("profile", "show", model), profile)


def assert_holds(new, old):
    """`new` may have more keys than `old`, at any depth."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == old


def test_the_releases_list_of_mirrors_opens_whole(use, daemon, model, models, loop):
    use(OLD, OLD)
    for name, path in ("one", model), ("a second", models(seed=1)):
        daemon.ctl("mirror", path, loop.folder / name)
    listed = daemon.json("mirror", "--list")
    use(TODAY, TODAY)
    assert [entry["state"] for entry in listed] == ["present"] * 2
    assert_holds(daemon.json("mirror", "--list"), listed)
    client = daemon.start("2M").start_verifier(model, "--steps", 30, "--stay", stdin=-1)
    client.stdout.readline()
    assert len(daemon.stats()["mirrors"]) == 1
    assert finish(client).stderr == ""


@each_release
def test_traces_are_the_same_whoever_records_and_reads_them(use, daemons, model, scratch, release):
    texts = []
    for i, build in enumerate([release, TODAY]):
        use(build, build)
        daemon = daemons().start("4M")
        daemon.ctl("trace", "-o", scratch / f"{i}.trace", "--", *decode(model))
        texts.append((scratch / f"{i}.trace").read_text().splitlines())
    assert len(texts[0]) == 2 + 8 * 3
    assert texts[0] == texts[1]

    old, new = (
        json.loads(run(build.expertctl, "simulate", scratch / "0.trace", "--slots", 20, "--json").stdout)
        for build in (release, TODAY)
    )
    # The daemon's policy may improve, but it sees every step, and the other policies have one right result.
    for results in old, new:
        assert results.pop("hits") + results.pop("misses") == 8 * 3 * 4
    assert_holds(new, old)


def keys(value, path=""):
    """Each key's path and type, such as ".models[].name: str"."""
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in keys(item, f"{path}.{name}")}
    if isinstance(value, list):
        return {key for item in value for key in keys(item, f"{path}[]")} or {f"{path}: empty"}
    return {f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"}


def collect_outputs(daemon, model, folder, drive):
    """Runs every verb that has --json. Returns their keys, and the metrics' names and labels."""
    folder.mkdir()
    (folder / "expertd.conf").write_text("[expertd]\nArena=12M\n")
    (folder / "models.conf").write_text(f"Model={model}\nLayers=0\nExperts=1-3\nPin=yes\nLoad=yes\n")
    daemon.ctl("mirror", model, drive)
    gone = Path(shutil.copy(model, folder / "gone.gguf"))
    daemon.start("12M").ctl("pin", gone, "--experts", 0)
    daemon.stop()
    daemon.start(None, "--config", folder / "expertd.conf")
    client = start(OLD.folder / "tests/verifier", model, "--steps", 30, "--stay", env=daemon.env, stdin=-1)
    client.stdout.readline()
    quiet = ["sh", "-c", '"$@" >/dev/null', "sh", *decode(model)]
    commands = {
        **{verb: [] for verb in ("stats", "models", "clients", "top", "reload")},
        **{verb: [model, "--experts", 0] for verb in ("pin", "unpin", "load", "evict")},
        "plan": [model],
        "doctor": ["--", *decode(model)],
        "profile save": [model, folder / "profile"],
        "profile load": [model, folder / "profile"],
        "profile show": [model],
        "resize": ["10M"],
        "trace": ["-o", folder / "trace", "--", *quiet],
        "simulate": [folder / "trace"],
        "simulate --slots 9": [folder / "trace"],
        f"restore --config {folder}/models.conf": [],
        "restore": [],
        "mirror": ["--list"],
    }
    assert {name.split()[0] for name in commands} == set(verbs(OLD)) - {"run", "bench", "stop"}
    found = set()
    for name, arguments in commands.items():
        output = json.loads(daemon.ctl(*name.split(), "--json", *arguments).stdout)
        found |= keys(output, name.replace(str(folder), ""))
    for line in daemon.ctl("stats", "--prometheus").stdout.splitlines():
        if line.startswith("# TYPE"):
            found.add(line)
        elif not line.startswith("#"):
            metric = re.match(r"\w+", line)[0]
            found |= {f"{metric} {label}" for label in ["", *re.findall(r'(\w+)="', line)]}
    finish(client)
    return found


def test_json_keys_and_metrics_remain(use, daemons, model, scratch, loop):
    use(OLD, OLD)
    promised = collect_outputs(daemons(), model, scratch / "old", loop.folder)
    assert {"stats.models[].name: str", "expertd_model_hits_total model"} <= promised
    # An empty list hides its keys, but this one would hold only numbers.
    assert [key for key in promised if key.endswith(": empty")] == ["top.map.sizes: empty"]
    use(TODAY, TODAY)
    assert promised - collect_outputs(daemons(), model, scratch / "today", loop.folder) == set()


@pytest.mark.parametrize("library", ["libexpertd.so", "libexpertd-mx.so"])
def test_exported_symbols_remain(library):
    """The preload library is not among these: it exports other libraries' functions, and nothing links it."""

    def exports(build):
        """With their versions, and the library's own name."""
        symbols = run("nm", "-D", "--defined-only", "--format=just-symbols", build.find(library)).stdout
        return {
            *symbols.split(),
            *re.findall(r"soname: .*", run("readelf", "-d", build.find(library)).stdout),
        }

    assert len(exports(OLD)) > 5
    assert exports(OLD) - exports(TODAY) == set()


def test_flags_remain(daemon):
    """With --help, a command checks its flags and does nothing else."""

    def commands(build):
        return [[build.expertd], [build.find("expertd-mlp")], *([build.expertctl, v] for v in verbs(OLD))]

    def accepts(command, words):
        return run(*command, "--help", *words, env=daemon.env, status=None).returncode == 0

    for old, new in zip(commands(OLD), commands(TODAY), strict=True):
        assert accepts(new, [])
        assert not accepts(new, ["--no-such-flag"])
        usage = run(*old, "--help").stdout
        for flag in set(re.findall(r"(?:^  +(?:-\w, )?|\[|\| )(--[a-z-]+)", usage, re.MULTILINE)):
            assert flag in run(*new, "--help").stdout
            for form in flag, f"{flag}=1", f"{flag}=2M", f"{flag}=auto":
                assert accepts(new, [form]) or not accepts(old, [form]), (new, form)


def test_settings_remain(use, daemon, model):
    use(TODAY, TODAY)
    config, state = daemon.folder / "expertd.conf", daemon.folder / "elsewhere"
    settings = {
        "Arena": "30M",
        "ArenaMin": "2M",
        "ArenaMax": "40M",
        "Socket": daemon.socket,
        "StateDir": state,
        "ExitIdle": 600,
        "Preload": "no",
        "AdminGroup": "root",
    }
    declared = re.findall(r'\{"(\w+)", "[a-z-]+"\},', (FOLDER / "daemon/settings.c").read_text())
    assert declared == list(settings)
    config.write_text("[expertd]\n" + "".join(f"{key}={value}\n" for key, value in settings.items()))
    daemon.process = start(
        TODAY.expertd, "--config", config, env={"EXPERTD_SOCKET": str(daemon.folder / "no")}
    )
    eventually(lambda: daemon.process.poll() is not None or daemon.answers())
    stats = daemon.stats()
    assert (stats["arena_bytes"], stats["ceiling_bytes"], stats["state_dir"]) == (
        30 * MIB,
        40 * MIB,
        str(state),
    )
