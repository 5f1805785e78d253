"""Real users on a socket like the packaged one. Nobody reads what the file system would deny them."""

import errno
import filecmp
import os
import shutil
from pathlib import Path

import gguf
import harness
import pytest
from harness import (
    LLAMA,
    eventually,
    notices,
    one_line,
    prompt,
    run,
)
from protocol import Connection, request
from users import ALICE, BOB, SOCKET_GROUP, User

pytestmark = pytest.mark.skipif(os.getuid() != 0, reason="only root can be another user")

HIDINGS = {
    "mode": lambda path: path.chmod(0o600),
    "acl": lambda path: run("setfacl", "-m", f"u:{BOB}:-", path),
    "folder": lambda path: path.parent.parent.chmod(0o700),
    "folder's acl": lambda path: run("setfacl", "-m", f"u:{BOB}:-", path.parent),
}


@pytest.fixture
def shared(daemon):
    daemon.start("64M", "--arena-min", "64M").folder.chmod(0o755)
    os.chown(daemon.socket, 0, SOCKET_GROUP)
    daemon.socket.chmod(0o660)
    return daemon


@pytest.fixture
def users(shared, cleanup):
    made = [User(uid, shared) for uid in (ALICE, BOB)]
    for user in made:
        cleanup.callback(user.close)
    return made


@pytest.fixture
def secret(models, scratch):
    """It is Alice's, and everyone can read it until it is hidden. No other model has any of its blocks."""
    folder = scratch / "alice/models"
    folder.mkdir(parents=True)
    path = Path(shutil.copy(models(types=(("Q8_0",) * 3,), layers=1), folder / "secret.gguf"))
    run("chown", "-R", f"{ALICE}:{ALICE}", folder.parent)
    run("chmod", "-R", "a+rX", folder.parent)
    return path


def samples_in(arena, path):
    """Counts the samples of a model's experts, one from each 4 KiB, that the arena's descriptor shows."""
    data = os.pread(arena, os.fstat(arena).st_size, 0)
    words = {data[at : at + 32] for at in range(0, len(data), 4096)}
    [first, *_] = (tensor for tensor in gguf.GGUFReader(path).tensors if "_exps" in tensor.name)
    weights = path.read_bytes()
    return sum(
        weights[at : at + 32] in words for at in range(first.data_offset // 4096 * 4096, len(weights), 4096)
    )


def greet(shared, uid, cleanup):
    """This is all that it takes to be given the arena."""
    groups = os.getgroups()
    os.setgroups([SOCKET_GROUP])
    os.setegid(uid)
    try:
        return cleanup.enter_context(Connection(shared, uid=uid))
    finally:
        os.setegid(0)
        os.setgroups(groups)


def assert_sent_away(result):
    [notice] = notices(result)
    assert "using a daemon of your own" in notice
    assert "/srv/models" in notice


@pytest.mark.parametrize("hiding", HIDINGS)
def test_the_second_user_gets_no_arena_while_a_private_model_runs(
    shared, users, secret, model, scratch, cleanup, hiding
):
    alice, bob = users
    HIDINGS[hiding](secret)
    assert (alice.can_read(secret), bob.can_read(secret)) == (True, False)
    server = alice.serve(scratch, secret)
    expected = server.complete(prompt(20))
    assert samples_in(greet(shared, 0, cleanup).descriptors[0], secret) > 500

    peer = greet(shared, BOB, cleanup)
    assert (peer.descriptors, peer.welcome.refusal.code) == ([], errno.EPERM)
    assert "secret" not in bob.ctl("stats").stdout + bob.ctl("stats", "--json").stdout
    assert_sent_away(bob.logits(model))
    assert [[each["name"] for each in user.stats()["models"]] for user in users] == [
        [secret.name],
        [model.name],
    ]
    assert server.complete(prompt(20)) == expected
    result = server.stop()
    assert notices(result) == []
    harness.assert_paged(result)


@pytest.mark.parametrize("hiding", HIDINGS)
def test_a_private_model_stays_out_of_an_arena_that_another_user_has(
    shared, users, secret, model, cleanup, hiding
):
    alice, bob = users
    HIDINGS[hiding](secret)
    [arena] = greet(shared, BOB, cleanup).descriptors
    assert notices(bob.logits(model)) == []
    assert_sent_away(alice.logits(secret))
    assert (samples_in(arena, secret), samples_in(arena, model) > 500) == (0, True)
    assert [[each["name"] for each in user.stats()["models"]] for user in users] == [
        [secret.name],
        [model.name],
    ]
    assert alice.json("pin", secret, "--experts", 0)["experts"] == 1
    assert samples_in(arena, secret) == 0


@pytest.mark.parametrize("hidden", ["before", "after"])
def test_an_idle_private_model_is_wiped_for_a_newcomer(shared, users, secret, model, cleanup, hidden):
    alice, bob = users
    if hidden == "before":
        HIDINGS["mode"](secret)
    assert notices(alice.logits(model)) == notices(alice.logits(secret)) == []
    HIDINGS["folder"](secret)
    # What is evicted stays in the arena's memory too.
    alice.ctl("evict", secret, "--experts", "0-31")
    [arena] = greet(shared, BOB, cleanup).descriptors
    assert (samples_in(arena, secret), samples_in(arena, model) > 500) == (0, True)
    assert harness.summary(bob.logits(model)).hit_rate == 100


def test_a_pin_keeps_a_private_model_and_the_newcomer_apart(shared, users, secret, cleanup):
    HIDINGS["mode"](secret)
    pinned = users[0].json("pin", secret, "--experts", "0-3")["bytes"]
    assert greet(shared, BOB, cleanup).descriptors == []
    assert shared.stats()["pinned_bytes"] == pinned
    identity = shared.json("models")[0]["id"]
    one_line(users[1].ctl("profile", "show", identity, status=1), "private")
    assert [bool(user.json("top", "--model", identity).get("map")) for user in users] == [True, False]


def test_a_model_that_declares_no_readers_is_private(shared, users, model, cleanup):
    peer = greet(shared, ALICE, cleanup)
    assert peer.open(model, readers=None).HasField("model_opened")
    peer.send(request([0]))
    assert greet(shared, BOB, cleanup).descriptors == []


@pytest.mark.parametrize("readers", ["everyone", "their group"])
def test_two_users_share_one_copy_of_a_model_that_both_can_read(shared, users, secret, readers):
    if readers == "their group":
        os.chown(secret, 0, SOCKET_GROUP)
        secret.chmod(0o640)
    first, second = (user.logits(secret) for user in users)
    assert (notices(first), notices(second), harness.summary(second).hit_rate) == ([], [], 100)
    for user in users:
        assert (user.stats()["pid"], len(user.stats()["models"])) == (shared.process.pid, 1)


def test_asking_takes_no_arena(shared, users, secret, model):
    alice, bob = users
    for command in (
        ["stats"],
        ["models"],
        ["top"],
        ["plan", model, "--no-speed"],
        ["pin", model, "--experts", 0],
    ):
        bob.ctl(*command)
    bob.diagnose(LLAMA / "llama-server", "-m", model)
    HIDINGS["mode"](secret)
    assert notices(alice.logits(secret)) == []


def test_what_tells_of_a_private_model_is_private(shared, users, secret):
    alice, bob = users
    HIDINGS["folder"](secret)
    alice.folder.chmod(0o755)
    trace, profile = alice.folder / "trace", alice.folder / "profile"
    command = [LLAMA / "llama-completion", "-m", secret, "-p", "ab", "-n", 4, "--ignore-eos", "-no-cnv"]
    alice.ctl("trace", "-o", trace, "--", *command, env=harness.HOST)
    alice.ctl("profile", "save", secret, profile)
    alice.ctl("pin", secret, "--experts", 0)
    stored = eventually(lambda: list(shared.state.glob("*.pins")))
    shared.state.chmod(0o755)
    assert [bob.can_read(path) for path in (trace, profile, *stored)] == [False] * 3


@pytest.mark.parametrize("hiding", [*HIDINGS, None])
@pytest.mark.parametrize("maker", ["root", "the owner"])
def test_a_mirror_has_no_more_readers_than_its_model(shared, users, secret, loop, hiding, maker):
    alice, bob = users
    loop.folder.chmod(0o777)
    run("setfacl", "-d", "-m", f"u:{BOB}:r", loop.folder)
    if hiding:
        HIDINGS[hiding](secret)
    (shared if maker == "root" else alice).ctl("mirror", secret, loop.folder)
    copy = loop.folder / secret.name
    assert filecmp.cmp(secret, copy, shallow=False)
    assert (alice.can_read(copy), bob.can_read(copy)) == (True, not hiding)


def test_making_a_mirror_again_closes_a_copy_that_was_open(users, secret, loop):
    alice, bob = users
    loop.folder.chmod(0o777)
    alice.ctl("mirror", secret, loop.folder)
    HIDINGS["folder"](secret)
    alice.ctl("mirror", secret, loop.folder)
    assert not bob.can_read(loop.folder / secret.name)
