import collections
import contextlib
import ctypes
import functools
import os
import re
import shutil
import signal
import tempfile
from pathlib import Path

import expertd
import ggml_builds
import harness
import pytest

from tests.fixtures import devices
from tests.fixtures.cgroups import memory_limit
from tests.fixtures.devices import Unavailable
from tests.fixtures.generate import Spec, generate

os.environ["UBSAN_OPTIONS"] = "halt_on_error=1:print_stacktrace=1"
# No test may reach the real Hub.
os.environ["HF_ENDPOINT"] = "nowhere://hub"
os.environ["HF_TOKEN_PATH"] = "/nonexistent"
# The tests read from the summary how a run was computed.
os.environ["EXPERTD_VERBOSE"] = "1"
os.environ["GGML_NO_BACKTRACE"] = "1"
# llama.cpp's log thread writes a line's prefix apart from its text, so a line of expertd's could follow it.
os.environ["LLAMA_ARG_LOG_PREFIX"] = "0"
# nohup and a shell's & ignore these, and the programs under test would inherit that.
for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT:
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, signal.SIG_DFL)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the tests that tests/quick.txt names")


def sample_for_sanitizers(items):
    """The sanitizers are slow, so they get a sample of each test that has many cases. The software GPU is
    slower still, so its tests give one case each."""
    cases = collections.defaultdict(list)
    for item in items:
        if not item.get_closest_marker("plain_build"):
            cases[item.function].append(item)
    for group in cases.values():
        if "gpu" in group[0].fixturenames:
            yield group[0]
        else:
            yield from group[:: 1 if group[0].get_closest_marker("every_case") else max(len(group) // 4, 1)]


def sample_for_speed(items):
    lines = (harness.TOP / "tests/quick.txt").read_text().splitlines()
    for pattern in (line for line in lines if line and not line.startswith("#")):
        yield from (item for item in items if re.match(pattern, item.nodeid.partition("/test_")[2]))


def pytest_collection_modifyitems(config, items):
    """What a sample leaves out is skipped rather than dropped, so that it is counted."""
    for applies, sample, reason in (
        (harness.SANITIZED, sample_for_sanitizers, "not in the sanitizers' sample"),
        (config.getoption("quick"), sample_for_speed, "not among the quick tests"),
    ):
        for item in set(items) - set(sample(items)) if applies else ():
            item.add_marker(pytest.mark.skip(reason=reason), append=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    """A test skips if it needs a device that cannot be made here."""
    try:
        return (yield)
    except Unavailable as error:
        pytest.skip(str(error))


pytest_runtest_call = pytest_runtest_setup


@pytest.fixture
def daemons():
    """Makes sockets of their own, with no daemon on them yet."""
    made = []

    def make():
        made.append(harness.Daemon())
        return made[-1]

    yield make
    # A later one may be using an earlier one's folder.
    for daemon in reversed(made):
        daemon.close()


@pytest.fixture
def daemon(daemons):
    return daemons()


@pytest.fixture
def limited():
    """Puts a daemon, and all that its expertctl starts, under a memory limit. Nothing there may be killed."""
    with contextlib.ExitStack() as stack:

        def confine(daemon, limit):
            cgroup = stack.enter_context(memory_limit(limit))
            daemon.wrapper = cgroup.wrap()
            stack.callback(release, daemon, cgroup)
            return cgroup

        def release(daemon, cgroup):
            daemon.wrapper = []
            assert cgroup.oom_kills() == 0
            if daemon.process:
                daemon.stop()

        yield confine


@pytest.fixture
def gpu():
    """The programs of a llama.cpp that has a GPU."""
    return Path(os.environ.get("LLAMA_GPU_BIN") or pytest.skip("$LLAMA_GPU_BIN names no build with a GPU"))


@pytest.fixture(params=ggml_builds.NAMES)
def ggml_build(request, daemon, scratch):
    if "avx2" not in harness.CPU:
        pytest.skip("this processor keeps ggml's kernels")
    return ggml_builds.GgmlBuild(request.param, daemon, scratch)


@pytest.fixture(params=["portable", "avx2", "avx512"])
def path(request):
    """Each instruction set of libexpertd-mx."""
    needed = {"avx2": "avx2", "avx512": "avx512bw"}.get(request.param)
    if needed and needed not in harness.CPU:
        pytest.skip(f"this processor has no {request.param}")
    return request.param


@pytest.fixture
def package(daemon, monkeypatch):
    """The Python package, on this build's libraries and on the socket of `daemon`."""
    ctypes.CDLL(harness.BUILD / "client/mx/libexpertd-mx.so")
    for name, value in daemon.env.items():
        monkeypatch.setenv(name, value)
    return expertd


@pytest.fixture
def faults():
    """Makes the environment of a daemon that has some of the faults of tests/hosts/faults.c."""
    library = str(harness.BUILD / "tests/libfaults.so")
    return lambda names: {"LD_PRELOAD": library, "FAULTS": names, "ASAN_OPTIONS": "verify_asan_link_order=0"}


@pytest.fixture(autouse=True)
def _no_stray_processes():
    yield
    while harness.started:
        process = harness.started.pop()
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def disk():
    """A folder on a real file system, which /tmp may not be. Other users can read it."""
    folder = Path(tempfile.mkdtemp(prefix="expertd-models-", dir="/var/tmp"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def scratch(disk):
    folder = Path(tempfile.mkdtemp(dir=disk))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def cleanup(scratch, daemon):
    """Runs while the folder and the daemon are still there."""
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def loop(scratch, cleanup):
    return cleanup.enter_context(devices.loop_disk(scratch, 160 * harness.MIB))


@pytest.fixture
def throttle(loop, cleanup):
    return cleanup.enter_context(devices.throttle(loop.device))


@pytest.fixture(scope="session")
def models(disk):
    """Generates each model once. Tests must not change them."""

    @functools.cache
    def get(**fields):
        folder = Path(tempfile.mkdtemp(dir=disk))
        folder.chmod(0o755)
        return generate(folder / "generated.gguf", Spec(**fields))

    return get


@pytest.fixture(scope="session")
def model(models):
    """3 layers of 64 experts, top-4, in mixed types: 22 MiB of experts in 576 slices."""
    return models()


@pytest.fixture
def oversized_model(models):
    """A Mixtral with 612 MiB of experts, for a cgroup of 400 MiB."""
    return models(architecture="llama", layers=12, width=1024, types=(("Q8_0",) * 3,))
