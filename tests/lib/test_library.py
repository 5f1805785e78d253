"""libexpertd as an engine uses it."""

import errno
import itertools
import json
import os
import re
import shutil
import signal

import gguf
import pytest
from harness import BUILD, HOST, LLAMA, TOP, eventually, finish, process_state, run


class Engine:
    """A verifier that makes one request at a time."""

    def __init__(self, daemon, path):
        self.process = daemon.start_verifier(path, "--script", "/dev/stdin", "--echo", stdin=-1)
        self.unused = itertools.cycle(itertools.product(range(3), range(64)))
        self.private_reads = 0

    def ask(self, group, expert):
        """Returns how many of the expert's slices the library had to read itself."""
        print(1, group, expert, file=self.process.stdin, flush=True)
        before = self.private_reads
        self.private_reads = json.loads(self.process.stdout.readline())["private_reads"]
        return self.private_reads - before

    def miss(self):
        return self.ask(*next(self.unused))


@pytest.mark.parametrize(
    ("overwrites", "private_reads"), [(3, 0), pytest.param(9, 1, marks=pytest.mark.plain_build)]
)
def test_an_overwritten_slice_is_asked_for_again(daemon, model, scratch, overwrites, private_reads):
    """A client that is always too slow must still finish, so in the end it reads the slice itself. Its
    first try is under no confirmed lease, and eight more are."""
    (scratch / "script").write_text("1 0 0\n")
    layout = ["--layout", "1,64,1,40000"]
    daemon.start("64K")
    sleeper = daemon.start_verifier(model, *layout, "--script", scratch / "script", "--stops", overwrites)
    for _ in range(overwrites):
        eventually(lambda: process_state(sleeper.pid) in "TZ")
        daemon.verify(model, *layout, "--steps", 1, "--top-k", 8)
        sleeper.send_signal(signal.SIGCONT)
    counts = json.loads(finish(sleeper).stdout)
    assert (counts["retries"], counts["private_reads"]) == (overwrites, private_reads)


@pytest.mark.plain_build
def test_a_daemon_that_keeps_stalling_is_left_alone_for_a_while(daemon, model):
    engine = Engine(daemon.start("256K"), model)
    for _ in range(2):
        eventually(lambda: engine.miss() == 0)
        daemon.process.send_signal(signal.SIGSTOP)
        assert engine.miss() == 3
        daemon.process.send_signal(signal.SIGCONT)
        assert daemon.answers()
    assert engine.miss() == 3
    eventually(lambda: engine.miss() == 0)
    finish(engine.process)


def test_a_request_goes_on_when_the_daemon_finds_that_its_file_has_changed(daemon, model, scratch):
    """Each touch withdraws the slice that is held, so the request is made again from its middle."""
    path, n_slices = shutil.copy(model, scratch), 2 * 3
    sleeper = daemon.start("8M").start_verifier(path, "--steps", 1, "--top-k", 2, "--stops", n_slices + 3)
    for stop in range(n_slices + 3):
        eventually(lambda: process_state(sleeper.pid) in "TZ")
        if stop % 3 == 1:
            os.utime(path)
            daemon.verify(path)
        sleeper.send_signal(signal.SIGCONT)
    counts = json.loads(finish(sleeper).stdout)
    assert (counts["accepted"], counts["retries"], counts["private_reads"]) == (n_slices, 3, 0)
    assert len(daemon.stats()["models"]) == 1


def test_a_failed_read_names_the_shard_and_the_offset(daemon, model, scratch):
    run(LLAMA / "llama-gguf-split", "--split-max-tensors", 15, model, scratch / "part")
    first, _, third = sorted(scratch.glob("part-*"))
    [tensor] = [t for t in gguf.GGUFReader(third).tensors if t.name == "blk.2.ffn_gate_exps.weight"]
    offset = tensor.data_offset
    engine = Engine(daemon.start("256K"), first)
    engine.miss()
    os.truncate(third, 0)
    print(1, 2, 0, file=engine.process.stdin)
    error = finish(engine.process, status=1).stderr.splitlines()[-1]
    assert error == f"verifier: {third.name} has been truncated: offset {offset} is gone"


PROGRAM = """
#include <errno.h>
#include <expertd.h>
#include <stdio.h>
#include <stdlib.h>

static int n_computed;
static void compute(const expertd_slice *slice) { n_computed++; }
%s

/* Runs a shell command, and then a layer. */
int main(int argc, char **argv) {
    expertd_catalog *catalog;
    expertd_client *client;
    expertd_model *model;

    if (expertd_catalog_from_gguf(argv[1], &catalog) || expertd_connect(NULL, 0, &client) ||
        expertd_open(client, catalog, &model) || system(argv[2]))
        return 1;
    int r = run_layer(model, &(expertd_request){2, 2, (uint32_t[]){0, 63}}, 3);
    printf("%%d %%d %%d", -r, n_computed, -expertd_catalog_check(catalog));
}
"""


@pytest.mark.parametrize("document", ["docs/library.md", "client/lib/include/expertd.h"])
def test_the_documented_loop_reports_failures(daemon, model, scratch, document):
    text = re.sub(r"^ \* {0,5}", "", (TOP / document).read_text(), flags=re.MULTILINE)
    [loop] = re.findall(r"^int run_layer.*?^}", text, re.MULTILINE | re.DOTALL)
    (scratch / "layer.c").write_text(PROGRAM % loop)
    library = [f"-I{TOP}/client/lib/include", f"-L{BUILD}/client", f"-Wl,-rpath,{BUILD}/client", "-lexpertd"]
    run("cc", scratch / "layer.c", *library, "-Wl,--allow-shlib-undefined", "-o", scratch / "layer")
    env = daemon.start("256K").env | HOST

    def after(command):
        """Returns the layer's errno, the number of slices computed, and expertd_catalog_check()'s errno."""
        path = shutil.copy(model, scratch)
        return tuple(map(int, run(scratch / "layer", path, f"{command} {path}", env=env).stdout.split()))

    assert after("chmod 600") == (0, 6, 0)
    assert after("touch -d 2001-01-01") == (0, 6, errno.ESTALE)
    failure, n_computed, _ = after("truncate -s -1")
    assert failure == errno.ENODATA
    assert n_computed < 6
