"""The files that expertctl writes for its user: it replaces only their own kind, whole or not at all."""

import os
import shutil
import signal
import stat

import pytest
from harness import EXPERTCTL, HOST, LLAMA, finish, one_line, run, same, start

OLD_TRACE = "# expertd-trace 1\n# model=old layers=1 experts=4 top_k=2\n0 0 0 1\n"
NEW_TRACE = "# expertd-trace 1\n# model=generated.gguf "
OWNER = (1234, 4321) if os.getuid() == 0 else (os.getuid(), os.getgid())


def decode(model, n_tokens):
    program = LLAMA / "llama-completion"
    return [program, "-m", model, "-p", "ab", "-n", n_tokens, "-c", 512, "-t", 1, "--ignore-eos", "-no-cnv"]


def record(daemon, output, *command, **options):
    return daemon.ctl("trace", "--output", output, "--", *command, env=HOST, **options)


def record_verifier(daemon, model, output, **options):
    """Returns the recorder, still running, after a client has routed."""
    recorder = start(EXPERTCTL, "trace", "--output", output, env=daemon.env, **options)
    assert "recording" in recorder.stderr.readline()
    daemon.verify(model, "--steps", 30)
    daemon.stats()
    return recorder


def permissions(path):
    status = path.stat()
    return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid


def test_trace_refuses_other_files_before_the_command_starts(daemon, model, scratch):
    daemon.start("4M")
    victim = scratch / "victim"
    (scratch / "link").symlink_to(victim)
    for data in model.read_bytes(), b"# notes\n", "notes".encode("utf-16"), b"\0" * 9, b"expertd-profile 1\n":
        victim.write_bytes(data)
        for name in victim, scratch / "link":
            one_line(record(daemon, name, "touch", scratch / "ran", status=1), "will not overwrite", name)
        assert same(victim.read_bytes(), data)
    for name in scratch, scratch / "no/folder", "":
        one_line(record(daemon, name, "touch", scratch / "ran", status=1), "cannot write")
    assert sorted(os.listdir(scratch)) == ["link", "victim"]


def test_trace_spares_a_file_that_appears_while_it_records(daemon, model, scratch):
    recorder = record_verifier(daemon.start("4M"), model, scratch / "out")
    (scratch / "out").write_text("precious")
    recorder.terminate()
    one_line(finish(recorder, status=1), "will not overwrite")
    assert (scratch / "out").read_text() == "precious"


@pytest.mark.parametrize(
    "old",
    [b"", OLD_TRACE.encode(), f"\r\n{OLD_TRACE}".encode("utf-8-sig"), (OLD_TRACE * 99).encode("utf-16")],
    ids=["empty", "plain", "mark", "utf-16"],
)
def test_a_trace_replaces_a_trace_at_the_end_and_keeps_its_permissions(daemon, model, scratch, old):
    file, link = scratch / ("t" * 255), scratch / "link"
    file.write_bytes(old)
    os.chown(file, *OWNER)
    file.chmod(0o640)
    link.symlink_to(file.name)
    recorder = record_verifier(daemon.start("4M"), model, link)
    assert file.read_bytes() == old
    recorder.send_signal(signal.SIGHUP)
    finish(recorder)
    assert file.read_text().startswith(NEW_TRACE)
    assert permissions(file) == (0o640, *OWNER)
    assert sorted(os.listdir(scratch)) == ["link", file.name]


@pytest.mark.skipif(os.getuid() != 0, reason="only root can mount")
def test_a_full_disk_leaves_the_old_trace(daemon, model, scratch):
    run("mount", "-t", "tmpfs", "-o", "size=8k", "small", scratch)
    try:
        (scratch / "trace").write_text(OLD_TRACE)
        result = record(daemon.start("4M"), scratch / "trace", *decode(model, 300), status=1)
        assert "No space left" in result.stderr
        assert (scratch / "trace").read_text() == OLD_TRACE
        assert os.listdir(scratch) == ["trace"]
    finally:
        run("umount", scratch)


def test_a_recording_that_is_cut_short_is_kept_only_if_it_replaces_nothing(daemon, model, scratch):
    (scratch / "old").write_text(OLD_TRACE)
    daemon.start("4M")
    recorders = [record_verifier(daemon, model, scratch / name) for name in ("old", "new")]
    daemon.stop()
    for recorder in recorders:
        one_line(finish(recorder, status=1), "the connection was closed")
    assert (scratch / "old").read_text() == OLD_TRACE
    assert daemon.json("simulate", scratch / "new", "--slots", 9)


def test_pipes_devices_and_nameless_files_are_written_to(daemon, model, scratch):
    daemon.start("4M")
    assert NEW_TRACE in record(daemon, "/dev/stdout", *decode(model, 3)).stdout
    assert daemon.ctl("profile", "save", model, "/dev/stdout").stdout.startswith("expertd-profile 1\n")
    daemon.ctl("profile", "save", model, "/dev/null")
    with (scratch / "gone").open("w+b") as file:
        (scratch / "gone").unlink()
        daemon.ctl("profile", "save", model, f"/dev/fd/{file.fileno()}", pass_fds=[file.fileno()])
        assert file.read().startswith(b"expertd-profile 1\n")
    assert not os.listdir(scratch)


def test_a_profile_replaces_only_a_profile_and_keeps_its_permissions(daemon, model, scratch):
    daemon.start("4M").ctl("pin", model, "--experts", 0)
    daemon.stop()
    daemon.start("4M")
    [pins] = daemon.state.glob("*.pins")
    for original, name in (pins, pins.name), (pins, "pins.profile"), (model, "model.profile"):
        file = shutil.copy(original, scratch / name)
        one_line(daemon.ctl("profile", "save", model, file, status=1), "will not overwrite", file)
        assert same(file.read_bytes(), original.read_bytes())

    file = scratch / "saved"
    (scratch / "link").symlink_to("saved")
    daemon.ctl("profile", "save", model, scratch / "link")
    before = file.read_bytes()
    os.chown(file, *OWNER)
    file.chmod(0o600)
    daemon.verify(model, "--steps", 3)
    daemon.ctl("profile", "save", model, file)
    assert file.read_bytes() != before
    assert permissions(file) == (0o600, *OWNER)
