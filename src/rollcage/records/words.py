"""Puts numbers, sizes, keys and the user's own text into the words that every message uses."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence

from rollcage.records.keys import shown

_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape line breaks and control characters in a user's text, so that a terminal shows it as one line."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def counted(number: int, noun: str, plural: str = "") -> str:
    """Return a number with its noun, such as "1 sample" or "1,200 samples"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def is_plausible(number: float) -> bool:
    """Return whether a number is safe to compute with.

    An edited record may hold NaN, or an integer beyond any float.
    """
    return abs(number) <= 1 << 64


def size(amount: float) -> str:
    """Format a number of bytes, as in "1.5 GiB"."""
    if not is_plausible(amount):
        return "an impossible size"
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if abs(amount) < 1024:
            return f"{amount:.3g} {unit}" if abs(amount) < 999 else f"{amount:.0f} {unit}"
        amount /= 1024
    return f"{amount:,.1f} TiB"


def key_list(keys: Sequence[object], most: int = 8) -> str:
    more = f" and {len(keys) - most:,} more" if len(keys) > most else ""
    return ", ".join(map(shown, keys[:most])) + more


def samples(keys: Sequence[object]) -> str:
    return f"sample{'s' * (len(keys) != 1)} {key_list(keys)}"
