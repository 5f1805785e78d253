"""Real daemons and real llama.cpp processes, for the tests."""

import atexit
import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest

TOP = Path(__file__).resolve().parents[2]
SHARED = TOP.parent / "shared"
BUILD = Path(os.environ.get("EXPERTD_BUILD", TOP / "build"))
DEPS = Path(os.environ.get("EXPERTD_DEPS", TOP / ".deps"))
LLAMA = Path(os.environ.get("LLAMA_BIN", DEPS / "llama/bin"))
EXPERTD = BUILD / "daemon/expertd"
EXPERTCTL = BUILD / "client/expertctl"
PRELOAD = BUILD / "client/libexpertd-llama.so"
EMBEDDER = BUILD / "tests/host"
FAKE_GPU = BUILD / "tests/libfake_gpu.so"
VERIFIER = BUILD / "tests/verifier"
SANITIZED = b"libasan.so" in EXPERTD.read_bytes()
CPU = Path("/proc/cpuinfo").read_text().split()
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
NEEDS_TORCH = pytest.mark.skipif(not find_spec("torch"), reason="only scripts/test-torch installs PyTorch")
# $TRAINED_MODELS has a path on each line.
EACH_TRAINED_MODEL = pytest.mark.parametrize(
    "path",
    [Path(line) for line in os.environ.get("TRAINED_MODELS", "").splitlines()]
    or [pytest.param(None, marks=pytest.mark.skip(reason="only scripts/test-trained has a trained model"))],
    ids=lambda path: path and path.stem,
)

SUMMARY = re.compile(
    r"^expert\w+: (?P<hit_rate>[\d.]+)% hits, .+ read, .+ stalled, (?P<decode>\d+) decode and "
    r"(?P<prefill>\d+) prefill ops(, (?P<uploaded>[\d.]+ \w+) uploaded)?"
    r"(, (?P<private>\d+) slices read without the daemon)?"
    r"(; generation at (?P<generation>[\d.]+) tokens/s)?(; prompts at [\d.]+ tokens/s)?"
    r"(; (?P<routers>\d+) of (?P<layers>\d+) routers found)?"
    r"(; (?P<isa>AVX2|AVX-512) kernels for (?P<own>[\w ]+))?(; ggml's kernels for (?P<ggmls>[\w ]+))?"
    r"(; dense kernels for (?P<dense>[\w ]+))?"
    r"(; own attention for (?P<attention>[\w ]+))?(; ggml's attention for (?P<ggmls_attention>[\w ]+))?$",
    re.MULTILINE,
)

COMPUTES_AS = r"; it computes as with --no-repack(?P<added>( [-\w]+)*)$"

PAGING = re.compile(
    r"^expertd: paging (?P<name>.+): (?P<experts>.+) of experts, "
    rf"through (the arena|an arena of at most (?P<arena>[^;\n]+)){COMPUTES_AS}",
    re.MULTILINE,
)

MAPPING = re.compile(rf"^expertd: mapping .+: .+ of experts, which fit in memory{COMPUTES_AS}", re.MULTILINE)

ADDED = re.compile(r"^expertd: added (?P<added>.*)$", re.MULTILINE)

VERDICT = re.compile(r"^expertctl: (generation is|prompts are) limited by .*x as fast$", re.MULTILINE)

SANITIZER_REPORT = re.compile(r"(ERROR|WARNING|SUMMARY): \w+Sanitizer|runtime error")

started = []
"""Every process that a test began, so that none outlives it."""


def start(*command, env=None, **options):
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    process = subprocess.Popen(
        [str(word) for word in command], env=os.environ | (env or {}), text=True, errors="replace", **options
    )
    started.append(process)
    return process


def finish(process, status=0):
    """`status` None accepts any."""
    out, err = process.communicate()
    assert not SANITIZER_REPORT.search(err or ""), err
    assert status in (None, process.returncode), (
        f"{process.args} gave {process.returncode}:\n{(err or '')[-3000:]}"
    )
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(*command, status=0, **options):
    return finish(start(*command, **options), status)


def output_of(launch, scratch, *command, **options):
    """Returns the bytes of standard output, and the result."""
    with (scratch / "output").open("wb") as output:
        result = finish(launch(*command, stdout=output, **options))
    return (scratch / "output").read_bytes(), result


def eventually(condition, seconds=60):
    """The limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def one_line(result, *words):
    assert len(result.stderr.splitlines()) == 1, result.stderr
    for word in words:
        assert str(word) in result.stderr


def notices(result):
    """What expertd said, apart from every paged run's two lines, and a verdict that depends on timing."""
    lines = [line for line in result.stderr.splitlines() if line.startswith("expert")]
    return [
        line for line in lines if not any(usual.match(line) for usual in (SUMMARY, PAGING, MAPPING, VERDICT))
    ]


def added_flags(log):
    """Those that the first line names, which stock needs to give the same logits."""
    line = PAGING.search(log) or MAPPING.search(log) or ADDED.search(log)
    return line["added"].split() if line else []


def shared_file(name):
    if not (SHARED / name).exists():
        pytest.skip(f"there is no {SHARED / name}")
    return SHARED / name


def programs_of(build):
    """`build` is "debian", or the number of one of conda-forge's."""
    programs = LLAMA if build == "debian" else DEPS / f"llama-{build}/bin"
    if build != "debian" and not programs.exists():
        pytest.skip("scripts/test --all fetches this build")
    return programs


def copy_llama(folder):
    """Programs of their own, for a test to change. Each finds ggml's backends only beside itself."""
    folder.mkdir(parents=True)
    for name in "llama-server", "llama-results":
        shutil.copy(LLAMA / name, folder)
    for backend in LLAMA.glob("libggml-*.so"):
        (folder / backend.name).symlink_to(backend)
    return folder


def form(name):
    """The folder of one of the forms of llama.cpp that scripts/get-forms builds."""
    if not (DEPS / "forms" / name / "complete").exists():
        pytest.skip(f"`scripts/get-forms {name}` has not been run")
    return DEPS / "forms" / name


def system_named(name):
    """The folder of one of the systems that scripts/get-systems makes."""
    if not (DEPS / "systems" / name / "complete").exists():
        pytest.skip("scripts/get-systems has not been run")
    return DEPS / "systems" / name


def process_state(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    return "gone"


def status_kib(pid, key):
    return int(re.search(rf"^{key}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)[1])


def descriptors(pid):
    targets = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(link))
    return targets


def host_environment():
    """A sanitized preload library needs the runtime loaded first. The host's own leaks are not ours."""
    if not SANITIZED:
        return {}
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    return {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0"}


HOST = host_environment()


def preloading(library):
    return HOST | {"LD_PRELOAD": f"{HOST.get('LD_PRELOAD', '')} {library}"}


class Daemon:
    """A socket in a folder of its own, and the daemon that may be listening on it."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="expertd-"))
        self.socket = self.folder / "socket"
        self.state = self.folder / "state"
        self.env = {
            "EXPERTD_SOCKET": str(self.socket),
            "XDG_STATE_HOME": str(self.folder),
            "XDG_CONFIG_HOME": str(self.folder / "config"),
        }
        self.process = None
        self.wrapper = []  # for the daemon and for expertctl, and so for what that starts

    def start(self, arena, *arguments, wrapper=(), **options):
        arguments = [*(["--arena", arena] if arena else []), "--state-dir", self.state, *arguments]
        with (self.folder / "log").open("a") as log:
            self.process = start(
                *self.wrapper, *wrapper, EXPERTD, "--socket", self.socket, *arguments, stderr=log, **options
            )
        eventually(lambda: self.process.poll() is not None or self.answers())
        assert self.process.poll() is None, self.log()
        return self

    def answers(self):
        return self.ctl("stats", status=None).returncode == 0

    def log(self):
        return (self.folder / "log").read_text()

    def stop(self):
        process, self.process = self.process, None
        process.send_signal(signal.SIGCONT)
        process.terminate()
        assert process.wait() == 0, self.log()

    def kill(self):
        process, self.process = self.process, None
        process.kill()
        process.wait()

    def close(self):
        try:
            if self.process:
                self.stop()
            elif self.answers():  # one that `expertctl run` started
                pid = self.stats()["pid"]
                os.kill(pid, signal.SIGTERM)
                eventually(lambda: process_state(pid) in ("gone", "Z"))
        finally:
            shutil.rmtree(self.folder)

    def ctl(self, *arguments, env=None, **options):
        # `doctor` starts the command with the preload library, as `run` does.
        host = HOST if arguments[:1] == ("doctor",) else {}
        return run(*self.wrapper, EXPERTCTL, *arguments, env=self.env | host | (env or {}), **options)

    def json(self, *arguments):
        return json.loads(self.ctl(*arguments, "--json").stdout)

    def stats(self):
        return self.json("stats")

    def launch(self, *command, flags=(), env=None, **options):
        return start(
            *self.wrapper,
            EXPERTCTL,
            "run",
            *flags,
            "--",
            *command,
            env=self.env | HOST | (env or {}),
            **options,
        )

    def run(self, *command, status=0, **options):
        return finish(self.launch(*command, **options), status)

    def start_verifier(self, path, *arguments, env=None, **options):
        return start(VERIFIER, path, *arguments, env=self.env | (env or {}), **options)

    def diagnose(self, *command, **options):
        """Returns the findings of `doctor`, by check."""
        result = self.ctl("doctor", "--json", "--", *command, status=None, **options)
        return {finding["check"]: finding for finding in json.loads(result.stdout)}

    def verify(self, path, *arguments):
        return json.loads(finish(self.start_verifier(path, *arguments)).stdout)


@dataclass
class Summary:
    hit_rate: float
    decode: int
    prefill: int
    private: int
    routers: int
    layers: int
    uploaded: str | None
    isa: str | None
    own_types: set[str]
    ggmls_types: set[str]
    dense_types: set[str]
    attention_types: set[str]
    ggmls_attention_types: set[str]


def summary(result):
    [match] = SUMMARY.finditer(result.stderr)
    counts = (int(match[key] or 0) for key in ("decode", "prefill", "private", "routers", "layers"))
    types = (
        set((match[key] or "").split()) for key in ("own", "ggmls", "dense", "attention", "ggmls_attention")
    )
    return Summary(float(match["hit_rate"]), *counts, match["uploaded"], match["isa"], *types)


def assert_paged(result):
    """The run used slices, and the daemon supplied them all."""
    counts = summary(result)
    assert counts.decode + counts.prefill > 0 or counts.uploaded
    assert counts.private == 0, notices(result)


def prompt(n_tokens, seed=0):
    """Each character is one token of a generated model."""
    return "".join(chr(97 + (i * i + i // 7 + seed * (i + 1)) % 26) for i in range(n_tokens))


class Logits:
    """One llama-results command, to run with and without expertd."""

    def __init__(self, model, text, *flags, repack=False, programs=LLAMA):
        self.command = [
            programs / "llama-results",
            "-m",
            model,
            "-p",
            text,
            *([] if repack else ["-nr"]),
            *flags,
        ]

    def start(self, daemon=None, *flags, **options):
        descriptor, name = tempfile.mkstemp(prefix="logits-")
        os.close(descriptor)
        process = (daemon.launch if daemon else start)(*self.command, *flags, "-o", name, **options)
        process.logits_file = Path(name)
        return process

    @staticmethod
    def finish(process):
        try:
            result = finish(process)
            result.logits = process.logits_file.read_bytes()
        finally:
            process.logits_file.unlink()
        assert result.logits.startswith(b"GGUF")
        return result

    def stock(self, *flags):
        return self.finish(self.start(None, *flags)).logits

    def paged(self, daemon, *flags, **options):
        return self.finish(self.start(daemon, *flags, **options))

    def check(self, daemon, *flags, **options):
        """Asserts stock's bits from a run that was paged through the daemon alone."""
        return self.check_started(self.start(daemon, *flags, **options))

    def check_started(self, process):
        result = self.finish(process)
        assert same(result.logits, self.stock(*added_flags(result.stderr)))
        assert_paged(result)
        return result


def same(first, second):
    """Keeps pytest from explaining the difference between megabytes."""
    return first == second


class Server:
    """llama-server on a Unix socket."""

    def __init__(self, folder, daemon, *arguments, wrapper=(), programs=LLAMA, **options):
        self.socket = Path(tempfile.mktemp(suffix=".sock"))
        atexit.register(self.socket.unlink, missing_ok=True)
        self.log = Path(tempfile.mktemp(dir=folder))
        with self.log.open("w") as log:
            launch = daemon.launch if daemon else start
            self.process = launch(
                *wrapper,
                programs / "llama-server",
                "--host",
                self.socket,
                *arguments,
                stdout=log,
                stderr=log,
                **options,
            )
        # The server decodes as it starts, even without a warm-up, and Mesa then compiles its shaders.
        eventually(lambda: self.process.poll() is not None or self.ready(), seconds=240)
        assert self.process.poll() is None, self.log.read_text()

    def ask(self, path, body=None, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        with contextlib.closing(connection):
            connection.sock.connect(str(self.socket))
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
            response = connection.getresponse()
            return response.status, json.load(response)

    def ready(self):
        with contextlib.suppress(OSError):
            return self.ask("/health")[0] == 200
        return False

    def complete(self, prompts, n_tokens=16, **fields):
        """Returns log-probabilities. The prompts of one request are always batched alike."""
        body = {"prompt": prompts, "n_predict": n_tokens, "temperature": 0, "n_probs": 5}
        status, answers = self.ask("/completion", body | {"cache_prompt": False, "ignore_eos": True} | fields)
        assert status == 200, answers
        answers = sorted(answers, key=lambda a: a["index"]) if isinstance(answers, list) else [answers]
        return [answer["completion_probabilities"] for answer in answers]

    def stop(self):
        self.process.terminate()
        self.process.wait()
        self.socket.unlink(missing_ok=True)
        log = self.log.read_text(errors="replace")
        assert not SANITIZER_REPORT.search(log), log
        return subprocess.CompletedProcess(self.process.args, self.process.returncode, "", log)


def stock_completion(folder, arguments, *request):
    """What a llama-server without expertd answers."""
    server = Server(folder, None, *arguments)
    answer = server.complete(*request)
    server.stop()
    return answer
