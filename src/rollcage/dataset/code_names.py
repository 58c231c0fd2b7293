"""Reads from compiled code which names a class or a module uses, without running any of it."""

from __future__ import annotations

import dis
import types
from collections.abc import Iterable, Iterator

from rollcage.dataset import reachable

LOADING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")


def methods_of(kind: type) -> dict[str, list[types.CodeType]]:
    """Return the code of each method and property of the class, with that of the methods which it overrides."""
    methods: dict[str, list[types.CodeType]] = {}
    for base in kind.__mro__:
        for name, member in list(vars(base).items()):
            if type(member) is property:
                member = member.fget
            while type(member) is types.FunctionType:
                methods.setdefault(name, []).append(member.__code__)
                member = vars(member).get("__wrapped__")
    return methods


def loading_code(kinds: Iterable[type]) -> list[types.CodeType]:
    """Return the methods of these classes that load or transform a sample, and those that they name in turn."""
    classes = list(map(methods_of, dict.fromkeys(kinds)))
    names, found = list(LOADING_METHODS), list[types.CodeType]()
    for name in names:  # The list grows meanwhile.
        for code in (code for methods in classes for code in methods.get(name, ())):
            found.append(code)
            names += [one for one in dict.fromkeys(reachable.names_in(code)) if one not in names]
    return found


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of this code and of any function within it."""
    yield from dis.get_instructions(code)
    for part in code.co_consts:
        if type(part) is types.CodeType:
            yield from instructions(part)


def assigned_attributes(codes: Iterable[types.CodeType]) -> set[str]:
    return {one.argval for code in codes for one in instructions(code) if one.opname == "STORE_ATTR"}
