"""Finds the write behind the damage that guard pages have noticed, and puts it into words, for verdicts and scans."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable

import msgspec

from rollcage.capture import native
from rollcage.records import messages, words
from rollcage.records.damage import UNDERRUN, Damage
from rollcage.records.failure import Failure
from rollcage.records.incident import Evidence, Frame
from rollcage.records.messages import PASS_ON_CALLS, library_at_fault, users_line

_MOST_FRAMES = 12


def damage_in(failure: Failure | None) -> Damage | None:
    """Return the damage for which guard pages stopped a process, or None if they did not."""
    return None if failure is None else Damage.of(failure.evidence)


def at_the_write(failure: Failure, run_again: Callable[[int, bool], Failure | None]) -> Failure:
    """Return the failure with the stack of the write itself, or with no stack if that cannot be had.

    An overrun of a few bytes is noticed only afterwards, in innocent code. `run_again` repeats the work with the
    `exact_size` and `exact_in_python` of a Guard that it is given, which stops the write.
    """
    damage = damage_in(failure)
    if damage is None or not damage.is_noticed_later:
        return failure
    for in_python in (False, True) if damage.kind != UNDERRUN else ():
        exact = damage_in(again := run_again(damage.size, in_python))
        if again and exact and (exact.kind, exact.size, exact.is_noticed_later) == (damage.kind, damage.size, False):
            region = exact._replace(is_in_padding=damage.is_in_padding).text()
            return dataclasses.replace(again, evidence=msgspec.structs.replace(again.evidence, fault_region=region))
    place = Evidence(fault_address=failure.evidence.fault_address, fault_region=failure.evidence.fault_region)
    return dataclasses.replace(failure, evidence=place)


def in_brief(damage: Damage, evidence: Evidence) -> str:
    """Say what was done and where, as in "wrote past the end of a block in libmasks.so, from data.py:31"."""
    library, line = library_at_fault(evidence), users_line(evidence)
    return damage.deed + (f" in {library}" if library else "") + (f", from {line}" if line else "")


def as_clause(damage: Damage, evidence: Evidence) -> str:
    """Say the same as in "libmasks.so, called from data.py:31, wrote past the end of a block"."""
    line = users_line(evidence)
    return f"{library_at_fault(evidence) or 'native code'}{f', called from {line},' if line else ''} {damage.deed}"


def in_full(damage: Damage, evidence: Evidence) -> str:
    """Return a sentence or two on the block, and on the code that misused it."""
    frame = Frame(evidence.library_function or "", module=evidence.library)
    code = native.function_and_library(frame) if library_at_fault(evidence) else "native code"
    who = "it" if damage.by == code else damage.by
    by = f", which {who} had {'freed' if damage.is_freed else 'allocated'}" if damage.by else ""
    seen = f"Guard pages showed that {code} {damage.deed} of {words.counted(damage.size, 'byte')}{by}."
    return seen + " That was noticed only afterwards, so the stack of the write is not known." * damage.is_noticed_later


def stack_of(evidence: Evidence) -> list[str]:
    """Return the stack of the write as lines of text, innermost first, without the frames that only pass calls on."""
    frames = [frame for frame in reversed(evidence.stack) if not _is_plumbing(frame)]
    shown = frames[:_MOST_FRAMES]
    if not any(map(messages.is_users, (frame for frame in shown if frame.module is None))):
        shown += [frame for frame in frames if frame.module is None and messages.is_users(frame)][:1]
    return list(map(frame_line, shown))


def _is_plumbing(frame: Frame) -> bool:
    name = os.path.basename(frame.module or "")
    return name.startswith((*PASS_ON_CALLS, "_guard_pages")) or (native.is_runtime(frame) and frame.function[0] == "+")


def frame_line(frame: Frame) -> str:
    """Format a Python or native frame for a verdict's stack."""
    if frame.module is None:
        return messages.frame_line(frame)
    return words.printable(f"{os.path.basename(frame.module)}  {messages.short_function(frame.function)}")
