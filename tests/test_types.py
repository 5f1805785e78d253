"""A type's name says which type it is, anywhere in the product."""

import re
from collections import defaultdict

import pytest
from harness import TOP

DEFINITION = re.compile(r"^(?:(?:typedef .*)?\} (\w+);|(?:struct|enum|union) (\w+) \{)", re.MULTILINE)


@pytest.mark.plain_build
def test_no_two_types_share_a_name():
    places = defaultdict(set)
    for folder in "base", "cache", "client", "daemon", "proto":
        for path in (TOP / folder).rglob("*.[ch]"):
            for names in DEFINITION.findall(path.read_text()):
                places["".join(names)].add(path)
    assert {"Daemon", "Pool", "WeightType"} <= places.keys()
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
