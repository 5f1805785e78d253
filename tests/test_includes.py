"""The lint step that keeps includes going one way, on small trees."""

import sys

import pytest
from harness import TOP, run


def check(folder, tree, status):
    """`tree` is like "a/x.c:b/y.h a/x.h:<expertd.h>": each word is a file and a header that it includes."""
    for word in tree.split():
        source, header = word.split(":")
        for name in [source] if header[0] in "<." else [source, header]:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()
        with (folder / source).open("a") as file:
            print("#include", header if header[0] == "<" else f'"{header}"', file=file)
    files = [path.relative_to(folder) for path in folder.rglob("*.[ch]")]
    return run(sys.executable, TOP / "scripts/check_includes.py", *files, cwd=folder, status=status).stderr


def test_a_layered_tree_passes(tmp_path):
    tree = """daemon/main.c:daemon/peer.h daemon/peer.c:daemon/peer.h daemon/peer.c:daemon/model/pins.h
        daemon/model/pins.c:daemon/io/reader.h daemon/io/reader.c:cache/cache.h cache/cache.h:cache/store.h
        tests/cache/test.c:cache/store.h client/lib/a.c:client/lib/b.h
        client/lib/b.h:client/lib/include/expertd.h client/ctl/main.c:<expertd.h> base/file.c:<stdio.h>"""
    assert check(tmp_path, tree, status=0) == ""


@pytest.mark.parametrize(
    ("tree", "words"),
    [
        ("a/x.c:a/y.h a/y.c:a/x.h", ["modules", "a/x.c:1: includes a/y.h", "a/y.c:1: includes a/x.h"]),
        ("a/x.c:a/y.h a/y.h:a/z.h a/z.c:a/x.h", ["modules", "a/x -> a/y", "a/y -> a/z", "a/z -> a/x"]),
        ("a/x.c:a/y.h a/y.c:./x.h a/x.h:<stdio.h>", ["modules"]),
        ("a/x.c:b/y.h b/z.c:a/w.h", ["folders", "a/ -> b/", "b/ -> a/"]),
        ("t/a/1.c:t/b/2.h t/b/3.c:t/c/deep/4.h t/c/5.c:t/a/6.h", ["folders", "t/b/ -> t/c/"]),
        ("a/main.c:a/sub/x.h a/sub/x.c:a/log.h", ["folders", "a/* -> a/sub/", "a/sub/ -> a/*"]),
        ("client/lib/include/expertd.h:base/x.h base/y.c:<expertd.h>", ["folders", "base/ -> client/"]),
        ("daemon/x.c:client/formats/y.h", ["share only proto/"]),
        ("client/ctl/x.c:daemon/y.h", ["share only proto/"]),
        ("daemon/x.c:cache/store.h", ["through cache/cache.h"]),
        ("bench/x.c:cache/store.h", ["through cache/cache.h"]),
        ("client/ctl/x.c:../lib/y.h client/lib/y.h:<stdio.h>", ["public header"]),
        ("daemon/io/x.c:daemon/model/y.h", ["no model and no peer"]),
        ("daemon/io/x.c:daemon/peer.h", ["no model and no peer"]),
    ],
)
def test_a_cycle_or_a_forbidden_include_fails(tmp_path, tree, words):
    report = check(tmp_path, tree, status=1)
    assert "Traceback" not in report
    for word in words:
        assert word in report
