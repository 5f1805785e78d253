"""The manual's code, for the tests that run it as it is typed.

A fenced block that is not `text` holds code. A test takes the code under a heading with example(), whose
arguments it spells out, so that test_manual.py can see that some test has taken it. A command that no test
runs ends with the comment `# not run by the tests`. On a block's first line by itself, the comment covers the
whole block.
"""

import re

from harness import TOP

PAGES = {path.name: path for path in [TOP / "README.md", *sorted(TOP.glob("docs/*.md"))]}
BLOCK = re.compile(r"^ *```(?P<language>\w*)\n(?P<code>.*?)^ *```$", re.MULTILINE | re.DOTALL)
HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)
NOT_RUN = r"(#|//) not run by the tests\n"


def prose(page):
    return BLOCK.sub("", PAGES[page].read_text())


def code_by_heading(page):
    """All of a page's code that is not marked."""
    text, found = PAGES[page].read_text(), {}
    for block in BLOCK.finditer(text):
        if block["language"] == "text" or re.match(NOT_RUN, block["code"].lstrip()):
            continue
        heading = HEADING.findall(BLOCK.sub("", text[: block.start()]))[-1]
        if code := re.sub(rf"^(.*\\\n)*.*{NOT_RUN}", "", block["code"], flags=re.MULTILINE):
            found[heading] = found.get(heading, "") + code
    return found


def example(page, heading):
    return code_by_heading(page)[heading]


def without(commands, script):
    """Leaves out a slow script that a fixture has run already."""
    rest, count = re.subn(rf"^{script}( +#.*)?$", "", commands, flags=re.MULTILINE)
    assert count == 1
    return rest
