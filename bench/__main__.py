"""Runs a benchmark by its name. Each is a module with a main(), in the folder of what it measures."""

import ast
import importlib
import sys
from pathlib import Path

from bench.support import machine

HERE = Path(__file__).parent


def main() -> None:
    found = {path.stem: path for path in sorted(HERE.rglob("[a-z]*.py")) if "\ndef main(" in path.read_text()}
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if name in found:
        print(machine.describe(), flush=True)
        importlib.import_module(".".join(found[name].relative_to(HERE.parent).with_suffix("").parts)).main()
    elif name == "--help":
        print("Usage: scripts/bench NAME [OPTIONS...]\n")
        for each, path in found.items():
            summary = (ast.get_docstring(ast.parse(path.read_text())) or "").partition("\n\n")[0]
            print(f"  {each:11} {' '.join(summary.split())}")
    else:
        sys.exit(f"bench: there is no benchmark '{name}'; --help lists them")


main()
