"""Defines the result of `rollcage.check`, and words it."""

from __future__ import annotations

import dataclasses
import textwrap
from typing import Literal

from rollcage.records import words

FORMAT_VERSION = 1

Kind = Literal[
    "cloned-generator", "repeated-epoch", "duplicated-stream", "shared-file-offset", "uneven-ranks", "growing-memory"
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding:
    """Describes one fault that gives no error, with what the experiments showed and the change to make."""

    kind: Kind
    message: str
    evidence: list[str]
    fix: str

    def __str__(self) -> str:
        lines = [_wrapped(f"{self.kind}: {self.message}", "", "  ")]
        lines += [_wrapped(sentence, "  - ", "    ") for sentence in self.evidence]
        return "\n".join([*lines, _wrapped(self.fix, "  Fix: ", "    ")])


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckResult:
    """Holds the result of `rollcage.check`. docs/check.md has the fields, and printing it gives the report."""

    dataset: str
    findings: list[Finding]
    untested: list[str]
    """Each of these sentences begins with a kind of finding, and says what could not be tested and why."""

    def __repr__(self) -> str:
        parts = list(map(str, self.findings))
        if self.untested:
            parts.append("\n".join(["Not tested:", *(_wrapped(one, "  - ", "    ") for one in self.untested)]))
        count = words.counted(len(self.findings), "finding") if self.findings else "no findings"
        extent = " in what could be tested" if self.untested else ""
        return "\n\n".join([*parts, words.printable(f"{self.dataset}: {count}{extent}.")])


def _wrapped(text: str, first: str, others: str) -> str:
    options = textwrap.TextWrapper(118, first, others, break_long_words=False, break_on_hyphens=False)
    return options.fill(words.printable(text))
