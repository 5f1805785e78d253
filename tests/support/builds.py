"""The other builds of expertd that tests need. Each function brings its build up to date.

Run as a program, it makes them all. `scripts/test --all` does that in the background, in the time that the
first tests leave idle."""

import contextlib
import fcntl
import os
import shutil
import subprocess
from pathlib import Path

from harness import TOP, run, system_named

RELEASES = "32ca571", "9127566"
THREAD_TESTS = "test_pool", "test_rounds", "test_mx", "test_catalog"
SYSROOT = "root/x86_64-conda-linux-gnu/sysroot"


@contextlib.contextmanager
def one_at_a_time():
    """A test that comes early waits for the build in the background."""
    lock = os.open(__file__, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


def compile_in(folder, source, options, targets=(), env=None, meson="meson"):
    if not (folder / "build.ninja").exists():
        run(meson, "setup", *options, folder, source, env=env)
    result = run("ninja", "-C", folder, *targets, status=None)
    assert result.returncode == 0, result.stdout
    return folder


@one_at_a_time()
def for_fuzzing():
    flags = "-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all"
    env = {"CC": "clang", "CFLAGS": flags, "LDFLAGS": flags}
    options = "-Dtests=true", "-Db_lundef=false", "-Doptimization=1"
    return compile_in(TOP / "build-fuzz", TOP, options, ["tests/fuzz"], env)


@one_at_a_time()
def with_thread_sanitizer():
    options = "-Dtests=true", "-Db_lundef=false", "-Db_sanitize=thread"
    targets = [*(f"tests/{name}" for name in THREAD_TESTS), "tests/verifier", "daemon/expertd"]
    return compile_in(TOP / "build-threads", TOP, options, targets, {"CC": "clang"})


@one_at_a_time()
def with_old_tools():
    """They are those of Ubuntu 22.04. Of their libraries, the build may see only libcurl."""
    tools, folder = system_named("ubuntu-22.04-tools"), TOP / "build-old-tools"
    (folder / "pkgconfig").mkdir(parents=True, exist_ok=True)
    shutil.copy(tools / "root/lib/pkgconfig/libcurl.pc", folder / "pkgconfig")
    env = {
        "PKG_CONFIG_PATH": str(folder / "pkgconfig"),
        "CFLAGS": f"-isystem {tools / SYSROOT}/usr/include",
        "LDFLAGS": f"-Wl,-rpath,{tools}/root/lib",
    }
    return compile_in(folder, TOP, ["--werror", "-Ddebug=false"], env=env, meson=tools / "meson/bin/meson")


def folder_of(commit):
    return TOP / "build-release" / commit / "build"


@one_at_a_time()
def release(commit):
    source = folder_of(commit).parent
    if (source / "complete").exists():
        return
    archive = subprocess.run(["git", "-C", TOP, "archive", commit], capture_output=True)
    assert archive.returncode == 0, (
        f"release {commit} is not in this checkout's history; in a shallow clone, run "
        f"`git fetch --unshallow`. git said: {archive.stderr.decode().strip()}"
    )
    shutil.rmtree(source, ignore_errors=True)
    source.mkdir(parents=True)
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    compile_in(folder_of(commit), source, ["-Dtests=true", "-Doptimization=0", "-Ddebug=false"])
    (source / "complete").touch()


@one_at_a_time()
def package():
    """It is built from a copy of the tree, so any change means building all of it again."""
    folder = TOP / "build-package"
    names = run("git", "-C", TOP, "ls-files", "--cached", "--others", "--exclude-standard").stdout
    sources = "".join(f"{name} {(TOP / name).stat().st_mtime_ns}\n" for name in names.splitlines())
    if not (folder / "sources").exists() or (folder / "sources").read_text() != sources:
        shutil.rmtree(folder, ignore_errors=True)
        run(TOP / "scripts/build-deb", folder, env={"DEB_BUILD_OPTIONS": "noopt nostrip"})
        (folder / "sources").write_text(sources)
    return next(folder.glob("*.deb"))


@one_at_a_time()
def tarball():
    return Path(run(TOP / "scripts/build-portable").stdout.splitlines()[-1])


@one_at_a_time()
def for_arm():
    run(TOP / "scripts/test-arm", "--build-only")


if __name__ == "__main__":
    for each in RELEASES:
        release(each)
    for build in package, tarball, with_old_tools, for_arm, for_fuzzing, with_thread_sanitizer:
        build()
