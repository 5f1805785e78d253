import collections
import contextlib
import ctypes
import functools
import os
import shutil
import tempfile
from pathlib import Path

import expertd
import harness
import pytest

from tests.fixtures import devices
from tests.fixtures.cgroups import memory_limit
from tests.fixtures.devices import Unavailable
from tests.fixtures.generate import Spec, generate

os.environ["UBSAN_OPTIONS"] = "halt_on_error=1:print_stacktrace=1"
# Several processes share few cores here, and spinning ones would take turns by time slice.
os.environ["OMP_WAIT_POLICY"] = "passive"
# No test may reach the real Hub.
os.environ["HF_ENDPOINT"] = "nowhere://hub"
os.environ["GGML_NO_BACKTRACE"] = "1"
# llama.cpp's log thread writes a line's prefix apart from its text, so a line of expertd's could follow it.
os.environ["LLAMA_ARG_LOG_PREFIX"] = "0"


def pytest_collection_modifyitems(items):
    """The sanitizers are slow, so they get a sample of each test that has many cases. The software GPU is
    slower still, so its tests give one case each."""
    if not harness.SANITIZED:
        return
    cases = collections.defaultdict(list)
    for item in items:
        if not item.get_closest_marker("plain_build"):
            cases[item.function].append(item)
    items.clear()
    for group in cases.values():
        items += group[:1] if "gpu" in group[0].fixturenames else group[:: max(len(group) // 4, 1)]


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


@pytest.fixture(params=["portable", "avx2", "avx512"])
def path(request):
    """Each instruction set of libexpertd-mx."""
    needed = {"portable": "", "avx2": " avx2", "avx512": " avx512bw"}[request.param]
    if needed not in Path("/proc/cpuinfo").read_text():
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
        return generate(Path(tempfile.mkdtemp(dir=disk)) / "generated.gguf", Spec(**fields))

    return get


@pytest.fixture(scope="session")
def model(models):
    """3 layers of 64 experts, top-4, in mixed types: 22 MiB of experts in 576 slices."""
    path = models()
    path.parent.chmod(0o755)
    return path


@pytest.fixture
def oversized_model(models):
    """A Mixtral with 612 MiB of experts, for a cgroup of 400 MiB."""
    return models(architecture="llama", layers=12, width=1024, types=(("Q8_0",) * 3,))
