"""Measures how deeply data is nested, without recursion.

Parsers recurse once for each level. How many levels they survive depends on the Python and on the job's recursion
limit, and past that some overflow the stack. So the depth is checked first, against a limit that is the same
everywhere.
"""

from __future__ import annotations

import itertools
import re
from typing import Any

from rollcage.records.reading import Refused

MOST_JSON_LEVELS = 100
MOST_STATE_LEVELS = 250

_STRING = re.compile(r'"[^"]*"')
_STEPS = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in _STEPS)
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{}')
_ESCAPED = re.compile(r'\\["\\]')


def _is_shallow(text: str) -> bool:
    """Return True if JSON text is surely within the limit on nesting. This is far quicker than measuring its depth."""
    if "\\" in text:
        text = _ESCAPED.sub("", text)
    # Taking out two adjacent quotes changes for no bracket whether it is in a string, and it leaves few to split at.
    structure = text.encode("ascii", "ignore").translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    # An object that opens just as another has closed is no deeper than that one.
    brackets = b"".join(structure.split(b'"')[::2]).replace(b"}{", b"")
    return brackets.count(b"[") + brackets.count(b"{") <= MOST_JSON_LEVELS


def check_json(text: str) -> None:
    """Raise Refused if the arrays and objects of this JSON text are nested too deeply."""
    if _is_shallow(text):
        return
    outside_strings = _STRING.sub("", text.replace("\\\\", "").replace('\\"', ""))
    brackets = outside_strings.encode("ascii", "ignore").translate(None, _NOT_BRACKETS)
    if MOST_JSON_LEVELS + 1 in itertools.accumulate(map(_STEPS.__getitem__, brackets)):
        raise Refused(f"it is nested more than {MOST_JSON_LEVELS} levels deep")


def check_state(state: object) -> None:
    """Raise Refused if the dicts, lists and tuples of a loader's state are nested too deeply, or contain themselves."""
    level: list[Any] = [state]
    for _ in range(MOST_STATE_LEVELS):
        parts = itertools.chain.from_iterable(one.values() if type(one) is dict else one for one in level)
        if not (level := list({id(part): part for part in parts if type(part) in (dict, list, tuple)}.values())):
            return
    raise Refused(f"it is nested more than {MOST_STATE_LEVELS} levels deep")
