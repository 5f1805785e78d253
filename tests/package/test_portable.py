"""The tarball, on other systems and in containers, and the source with older tools."""

import json
import re
import shlex
import shutil
import signal
import ssl

import builds
import pytest
from harness import (
    DEPS,
    LLAMA,
    MIB,
    TOP,
    Logits,
    added_flags,
    assert_paged,
    programs_of,
    prompt,
    run,
    same,
    stock_completion,
    system_named,
)
from system import System, recipe

from tests.fixtures import hub
from tests.fixtures.podman import podman
from tests.fixtures.sandbox import sandbox
from tests.package.manual import example, without

pytestmark = [pytest.mark.plain_build, pytest.mark.timeout(900)]

IMAGE = "ghcr.io/ggml-org/llama.cpp:server"


@pytest.fixture(scope="session")
def tarball():
    system_named("debian-12")
    return builds.tarball()


@pytest.fixture
def kit(tarball, scratch):
    (folder := scratch / "my tools").mkdir()
    run("tar", "-xf", tarball, "-C", folder, "--strip-components", 1)
    return folder


@pytest.fixture
def host(scratch, cleanup):
    """A system with podman."""
    for name in "podman", "sandbox", "home":
        (scratch / name).mkdir()
    programs = cleanup.enter_context(podman(scratch / "podman"))
    binds = {DEPS: DEPS, scratch: scratch, "/srv/models": scratch / "home"}
    system = System(cleanup.enter_context(sandbox(scratch / "sandbox", binds)), scratch / "log")
    system.programs = [programs]
    return system


def elf_files(kit):
    return [path for path in kit.rglob("*") if path.is_file() and path.read_bytes().startswith(b"\x7fELF")]


def needs(path):
    return set(re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "-d", path).stdout))


def test_it_is_small_and_whole_and_needs_no_newer_glibc(tarball, kit):
    assert tarball.stat().st_size < 20 * MIB
    versions = re.findall(r"GLIBC_2\.(\d+)", run("objdump", "-T", *elf_files(kit)).stdout)
    assert max(map(int, versions)) == 34
    for name in (
        "bin/field-test",
        "share/man/man1/expertctl.1",
        "share/man/man8/expertd.8",
        "include/expertd.h",
    ):
        assert (kit / name).exists()
    licences = [path.name for path in (kit / "share/doc/expertd/licences").glob("*_*")]
    assert {"libcurl4", "libsystemd0", "liburing2", "libprotobuf-c-dev"} <= {
        name.split("_")[0] for name in licences
    }
    assert len(licences) > len(list((kit / "lib/expertd").glob("*.so*"))) * 3 / 4


def test_its_libraries_bring_nothing_into_a_host_program(kit):
    libraries = [path for path in (kit / "lib").glob("*.so*") if not path.is_symlink()]
    assert len(libraries) == 3
    for library in libraries:
        assert needs(library) <= {"libc.so.6", "libm.so.6", "ld-linux-x86-64.so.2", "libexpertd.so.0"}
        assert not re.search("protobuf|json_|XXH", run("nm", "-D", library).stdout)


def test_a_program_can_be_built_against_it(kit, daemon, model, scratch):
    env = daemon.env | {"PKG_CONFIG_LIBDIR": str(kit / "lib/pkgconfig"), "LD_LIBRARY_PATH": str(kit / "lib")}
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "expertd-mx", env=env).stdout)
    run("cc", kit / "share/doc/expertd/examples/checksum.c", *flags, "-o", scratch / "checksum")
    assert "% hits" in run(kit / "bin/expertctl", "run", "--", scratch / "checksum", model, 1, env=env).stderr


def test_it_finds_the_certificates_of_other_distributions(kit, model, scratch, cleanup):
    certificate, key, tls = scratch / "certificate", scratch / "key", ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    run("openssl", "req", "-x509", "-nodes", *subject, "-keyout", key, "-out", certificate)
    tls.load_cert_chain(certificate, key)
    url = f"{cleanup.enter_context(hub.serving(model.parent, tls)).url}/owner/name/resolve/main/{model.name}"

    def plan(place, variable="", status=0):
        script = f'mount -t tmpfs tmpfs /etc; install -D "$0" {place}; exec "$@"'
        command = [
            "unshare",
            "-m",
            "sh",
            "-ec",
            script,
            certificate,
            kit / "bin/expertctl",
            "plan",
            "--no-speed",
            url,
        ]
        return run(*command, env={"SSL_CERT_FILE": variable}, status=status)

    for place in "ssl/certs/ca-certificates.crt", "pki/tls/certs/ca-bundle.crt", "ssl/ca-bundle.pem":
        assert "Fits" in plan(f"/etc/{place}").stdout
    assert "certificate" in plan("/etc/other", status=1).stderr
    assert "Fits" in plan("/etc/other", "/etc/other").stdout


@pytest.mark.parametrize("name", ["debian-12", "debian-13", "glibc-2.34"])
def test_an_ordinary_user_pages_a_model_on_a_clean_system(host, kit, model, scratch, name):
    """conda-forge's llama.cpp takes glibc, and nothing else, from the system."""
    is_bare = name == "glibc-2.34"
    root = system_named("ubuntu-22.04-tools") / builds.SYSROOT if is_bare else system_named(name) / "root"
    llama, work = programs_of("9222"), scratch / "work"
    work.mkdir()
    work.chmod(0o777)
    shutil.copy(model, work / "model.gguf")

    def inside(*command):
        mounts = [f"--volume={path}:{path}" for path in (kit, work, llama.parent)]
        words = ["podman", "run", "--rm", "--user=1234:1234", "--tmpfs=/tmp", f"--workdir={work}", *mounts]
        words += ["--env=EXPERTD_VERBOSE=1", "--rootfs", f"{root}:O", *command]
        return host.run(shlex.join(map(str, words)))

    job = Logits(work / "model.gguf", prompt(35), "-ub", 32, programs=llama)
    result = inside(kit / "bin/expertctl", "run", "--arena=2M", "--", *job.command, "-o", "logits")
    assert same((work / "logits").read_bytes(), job.stock())
    assert_paged(result)
    assert "Usage" in inside(kit / "bin/expertd-mlp", "--help").stdout
    if is_bare:
        assert "version 2.34" in inside("/lib64/libc.so.6").stdout
    else:
        assert (
            "passed" in inside(kit / "bin/field-test", "--quick", llama / "llama-server", "model.gguf").stdout
        )


def test_the_manuals_first_run(host, tarball, model, scratch):
    (scratch / "home/build").mkdir()
    shutil.copy(tarball, scratch / "home/build")
    shutil.copy(model, scratch / "home/model.gguf")
    host.programs = [LLAMA]
    host.serve(without(example("install.md", "The tarball"), "scripts/build-portable"))
    [client] = json.loads(host.run("expertd-*/bin/expertctl stats --json").stdout)["clients"]
    assert client["generated_tokens"] > 0


@pytest.fixture
def with_image(host, tarball, scratch):
    """As llama.cpp's own image has it, the server is in /app with its libraries, and is not in $PATH."""
    app = scratch / "image/app"
    app.mkdir(parents=True)
    files = [LLAMA / "llama-server", *LLAMA.glob("libggml-cpu-*.so")]
    root = (LLAMA.parent / "root").resolve()
    names = {name for file in files for name in needs(file)}
    while missing := names - {path.name for path in app.iterdir()}:
        for name in missing:
            names |= needs(shutil.copy(next(root.glob(f"usr/lib/*-gnu/**/{name}")), app / name))
    for file in files:
        shutil.copy(file, app)
    run("patchelf", "--set-interpreter", f"/app/{next(app.glob('ld-linux*')).name}", app / "llama-server")
    run("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN", app / "llama-server")
    shutil.copy(tarball, scratch / "home")
    host.run(f"""tar -c -C {system_named("debian-13")}/root . -C {app.parent} app | podman import \
        -c 'ENV LLAMA_ARG_HOST=0.0.0.0' -c 'ENV LLAMA_ARG_PORT=8080' \
        -c 'WORKDIR /app' -c 'ENTRYPOINT ["/app/llama-server"]' - {IMAGE}""")
    return host


def probabilities(system, port):
    body = {"prompt": prompt(40), "n_predict": 16, "temperature": 0, "n_probs": 5}
    return [
        system.post(f"{port}/completion", body | {"cache_prompt": False, "ignore_eos": True})[
            "completion_probabilities"
        ]
    ]


def stocks_probabilities(system, scratch, model):
    flags = ["-m", model, "-c", 4096, "-nr", *added_flags(system.log.read_text())]
    return stock_completion(scratch, flags, prompt(40))


def test_a_daemon_inside_a_container_keeps_to_its_limit(with_image, oversized_model, scratch):
    shutil.copy(oversized_model, scratch / "home/model.gguf")
    run("dd", f"of={scratch}/home/model.gguf", "oflag=nocache", "conv=notrunc,fdatasync", "count=0")
    shell = with_image.serve(recipe("A container").replace("--memory 8g", "--memory 500m"))
    answer = probabilities(with_image, 8080)
    stats = json.loads(with_image.run("podman exec -l /expertd/bin/expertctl stats --json").stdout)
    assert 0 < stats["committed_bytes"] <= stats["arena_bytes"] < 500 * MIB
    assert stats["limited_by"].startswith("cgroup")
    assert stats["decode_ops"] > 0 == stats["private_reads"] == stats["uring_reads"]
    assert "Seccomp:\t2" in with_image.run("podman exec -l cat /proc/1/status").stdout
    with_image.run(f"podman kill -l --signal {signal.SIGTERM.name}")
    assert shell.wait() == 0
    assert "killed" not in with_image.log.read_text()
    assert answer == stocks_probabilities(with_image, scratch, oversized_model)


def test_two_containers_share_the_hosts_arena(with_image, oversized_model, scratch):
    """Neither has room for the model."""
    shutil.copy(oversized_model, scratch / "home/model.gguf")
    with_image.run(recipe("A container").splitlines()[0])
    commands = recipe("Containers that share an arena").replace("--memory 4g", "--memory 500m")
    with_image.serve(commands, (8080, 8081))
    first, second = probabilities(with_image, 8080), probabilities(with_image, 8081)
    stats = json.loads(
        with_image.run("EXPERTD_SOCKET=arena/expertd.sock expertd/bin/expertctl stats --json").stdout
    )
    assert [model["clients"] for model in stats["models"]] == [2]
    assert all(client["hits"] > 0 for client in stats["clients"])
    assert stats["private_reads"] == 0 < stats["uring_reads"]
    assert stats["bytes_read"] < 1.1 * oversized_model.stat().st_size
    assert first == second == stocks_probabilities(with_image, scratch, oversized_model)


def test_the_source_builds_with_the_tools_of_ubuntu_22_04(model):
    build, headers = builds.with_old_tools(), system_named("ubuntu-22.04-tools") / builds.SYSROOT
    log = (build / "meson-logs/meson-log.txt").read_text()
    assert "Version: 0.61.2" in log
    assert "libcurl found: YES 7.81" in log
    assert f"{headers}/usr/include/linux/magic.h" in run("ninja", "-C", build, "-t", "deps").stdout
    with hub.serving(model.parent) as server:
        url = f"{server.url}/owner/name/resolve/main/{model.name}"
        plans = (
            run(build / "client/expertctl", "plan", "--no-speed", "--memory=8G", place)
            for place in (url, model)
        )
        assert next(plans).stdout == next(plans).stdout


def test_aarch64():
    system_named("debian-12")
    with builds.one_at_a_time():
        assert "ok: it has stock's logits with --no-repack" in run(TOP / "scripts/test-arm").stdout
