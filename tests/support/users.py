"""Real users, whom root becomes."""

import os
import shlex
import stat

import harness
from harness import BUILD, LLAMA, MAPPING, PAGING, Logits, Server, prompt, run, same

SOCKET_GROUP, ALICE, BOB = 64000, 64001, 64002


def within_reach():
    """A wrapper under which other users can run the programs, even if a folder above them is closed."""
    script, hidden = ["cd /"], set()
    for number, folder in enumerate((BUILD.resolve(), LLAMA.resolve().parent), 7):
        closed = [each for each in folder.parents if not each.stat().st_mode & stat.S_IXOTH]
        if closed:
            above, path = (shlex.quote(str(each)) for each in (closed[-1], folder))
            script.insert(0, f"exec {number}<{path}")
            script += [] if above in hidden else [f"mount -t tmpfs -o mode=755 none {above}"]
            script += [
                f"mkdir -p {path}",
                f"mount -c --bind /proc/self/fd/{number} {path}",
                f"exec {number}<&-",
            ]
            hidden.add(above)
    return ["unshare", "--mount", "sh", "-ec", "; ".join([*script, 'exec "$@"']), "sh"]


def becoming(uid):
    return [*within_reach(), "setpriv", f"--reuid={uid}", f"--regid={uid}", f"--groups={SOCKET_GROUP}"]


class User(harness.Daemon):
    """Someone with a home of their own, whose commands go to the shared daemon first."""

    def __init__(self, uid, shared):
        super().__init__()
        os.chown(self.folder, uid, uid)
        self.uid, self.wrapper = uid, becoming(uid)
        home = {name: str(self.folder) for name in ("HOME", "XDG_RUNTIME_DIR", "TMPDIR")}
        self.env |= home | {"EXPERTD_SOCKET": str(shared.socket)}
        self.own = {"EXPERTD_SOCKET": str(self.folder / "expertd/expertd.sock")}

    def close(self):
        self.env |= self.own
        super().close()

    def can_read(self, path):
        return run(*self.wrapper, "head", "-c1", path, status=None).returncode == 0

    def serve(self, scratch, path):
        return Server(scratch, self, "-m", path, "-c", 256, "-nr", "-np", 1, "-t", 1)

    def logits(self, path):
        job, output = Logits(path, prompt(20), "-t", 1), self.folder / "logits"
        result = self.run(*job.command, "-o", output, flags=["--strict"])
        assert same(output.read_bytes(), job.stock())
        assert PAGING.search(result.stderr) or MAPPING.search(result.stderr)
        harness.assert_paged(result)
        return result
