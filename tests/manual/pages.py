"""Reads the manual, and turns a page's examples into one shell script."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "CONTRIBUTING.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]

_FENCE = re.compile(r"^ *```(.*)\n((?s:.*?))^ *```$", re.MULTILINE)

PRELUDE = """\
import pathlib, torch, rollcage
from data.clips import dataset
loader = torch.utils.data.DataLoader(dataset, 50, shuffle=True, num_workers=2)
path, epochs, train, device = pathlib.Path("checkpoint.pt"), 1, len, "cpu"
"""
"""These are the names that the Python examples take for granted."""

ADAPTED = {
    r"\b7f3a\b": "$(basename $(ls .rollcage/incidents/*.json | head -1) .json | rev | cut -c-8 | rev)",
    r"--stress 600": "--stress 1",
    r"=/incidents": "=incidents",
    r"/shared/rollcage": "shared",
    r"(?m)^(rollcage (scan|check) .*)": r"\1 || test $? = 1",
}
"""Only these are changed in an example: an incident's id, a long wait, absolute folders, and a finding's status."""


class Block(NamedTuple):
    page: str
    language: str
    text: str


def text_of(page):
    return (ROOT / page).read_text()


def prose_of(page):
    return _FENCE.sub("", text_of(page))


def parts(page):
    """Return the places whose examples run together: the page, or each section of a page with unrelated ones."""
    headings = re.findall(r"(?m)^## (.*)", text_of(page))
    return [f"{page}#{heading}" for heading in headings] if page == "docs/frameworks.md" else [page]


def blocks(place):
    """Return the code blocks of a page, or of the section that follows a `#` in `place`."""
    page, _, heading = place.partition("#")
    text = text_of(page)
    if heading:
        text = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return [Block(page, *found) for found in _FENCE.findall(text)]


def commands(block, checks=""):
    """Return shell commands that do what the block says. `checks` is Python that follows a Python example."""
    text = block.text
    for pattern, replacement in ADAPTED.items():
        text = re.sub(pattern, replacement, text)
    if block.language == "python":
        return f"python -c {shlex.quote(PRELUDE + text + checks)}\n"
    if block.language == "diff":
        old, new = (line[1:] for line in text.splitlines())
        return f"grep -Fx '{old}' train.py\nsed 's/{old}/{new}/' train.py > changed.py\npython changed.py\n"
    return text


def shape(text):
    text = re.sub(r"\.cpython-\S+\.so|(?<= )/\S+", "*", text)
    text = " ".join(re.sub(r"\b0x[0-9a-f]+\b|\b[0-9a-f]{8}\b|\d+([,.]\d+)*", "0", text).split())
    return re.sub(r"(\b0 [a-z]+?)((?<=ch)es|s)\b", r"\1", text)  # A count that may differ may also be singular.


def missing_from(output, shown):
    """Return the first part of what a page shows that the real output lacks, if any. `...` stands for anything."""
    rest = shape(output)
    for part in filter(None, map(shape, shown.split("..."))):
        if part not in rest:
            return part
        rest = rest.partition(part)[2]
    return None
