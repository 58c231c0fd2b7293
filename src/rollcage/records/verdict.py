"""Defines the verdict, which says why a process failed, and puts it into words."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import Any

import msgspec

from rollcage.records.keys import plain
from rollcage.records.words import printable


class TrialCount(msgspec.Struct, frozen=True):
    """Counts the runs and failures of one kind of trial. It is one row of a verdict's table."""

    changed: str
    failures: int
    runs: int


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    """Says why a process failed, and lists the trials that show it. docs/why.md has the fields."""

    cause: str
    culprits: list[Any]
    confidence: str | None
    summary: str = ""
    evidence: list[str]
    trials: list[TrialCount] = []
    fix: str
    fix_confirmed: bool = False
    warning: str | None = None
    script: str | None = None
    same_as: str | None = None
    library: str | None = None
    stack: list[str] = []

    def __str__(self) -> str:
        return "\n".join(verdict_lines(self))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Show the verdict as text in a notebook."""
        printer.text(str(self))


def plain_verdict(verdict: Verdict) -> dict[str, Any]:
    """Convert a verdict to JSON's types."""
    culprits = [plain(key) for key in verdict.culprits]
    result: dict[str, Any] = msgspec.to_builtins(msgspec.structs.replace(verdict, culprits=culprits))
    return result


def verdict_title(verdict: Verdict) -> str:
    return verdict.cause + (f" ({verdict.confidence})" if verdict.confidence else "")


def fix_status(verdict: Verdict) -> str:
    return "A trial confirmed this fix." if verdict.fix_confirmed else "No trial has confirmed this fix."


def verdict_rows(verdict: Verdict) -> list[tuple[str, str]]:
    """Return the verdict as pairs of a label and a text. The label is empty if the row continues the one above."""
    digits = max((len(str(row.runs)) for row in verdict.trials), default=0)
    sections = {
        "cause": [f"{verdict_title(verdict)}: {verdict.summary}"],
        "seen": verdict.evidence,
        "stack": verdict.stack,
        "tried": [f"{row.failures:{digits}} of {row.runs:{digits}} failed: {row.changed}" for row in verdict.trials],
        "note": [verdict.warning] if verdict.warning else [],
        "fix": [verdict.fix, *([fix_status(verdict)] if verdict.confidence else [])],
        "rerun": [f"python {shlex.quote(verdict.script)}"] if verdict.script else [],
    }
    return [("" if at else label, text) for label, texts in sections.items() for at, text in enumerate(texts)]


def verdict_lines(verdict: Verdict, said: Sequence[str] = ()) -> list[str]:
    """Return the verdict as lines for a message, without the evidence that is in `said` already."""
    verdict = msgspec.structs.replace(verdict, evidence=[line for line in verdict.evidence if line not in said])
    return [printable(f"{label:6}{text}") for label, text in verdict_rows(verdict)]
