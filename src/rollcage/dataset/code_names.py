"""Reads from compiled code which names a class or a module uses, without running any of it."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from rollcage.dataset import reachable

_LOADING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
_MOST_WRAPPERS = 16
_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_CHANGES_ITEMS = frozenset({"append", "extend", "add", "update", "setdefault", "pop", "popleft", "popitem", "clear"})


def methods_of(kind: type) -> dict[str, list[types.CodeType]]:
    """Return the code of each method and property of the class, with that of the methods which it overrides."""
    methods: dict[str, list[types.CodeType]] = {}
    for base in kind.__mro__:
        for name, member in list(vars(base).items()):
            for _ in range(_MOST_WRAPPERS):
                if type(member) is types.FunctionType:
                    methods.setdefault(name, []).append(member.__code__)
                if (member := _wrapped_by(member)) is None:
                    break
    return methods


def _wrapped_by(member: Any) -> Any:
    """Return the function within a property or a decorated method, or None if there is none."""
    kind = type(member)
    if kind is property:
        return member.fget
    if kind in (staticmethod, classmethod):
        return member.__func__
    if kind in (functools.cached_property, functools.partialmethod):
        return member.func
    return reachable.attributes_of(member).get("__wrapped__")


def loading_code(kind: type, called: Container[str] = ()) -> list[types.CodeType]:
    """Return the methods of the class that load or transform a sample or are `called`, and those that they name."""
    methods, found = methods_of(kind), list[types.CodeType]()
    names = [name for name in methods if name in _LOADING_METHODS or name in called]
    for name in names:  # The list grows meanwhile.
        for code in methods.get(name, ()):
            found.append(code)
            names += [one for one in dict.fromkeys(reachable.names_in(code)) if one in methods and one not in names]
    return found


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of this code and of any function within it."""
    yield from dis.get_instructions(code)
    for part in code.co_consts:
        if type(part) is types.CodeType:
            yield from instructions(part)


def strings_in(constant: object) -> Iterator[str]:
    """Yield each string that is written in this code, or in this constant of some code."""
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, types.CodeType):
        yield from strings_in(constant.co_consts)
    elif isinstance(constant, tuple | frozenset):
        for part in constant:
            yield from strings_in(part)


def assigned_attributes(codes: Iterable[types.CodeType]) -> set[str]:
    return {one.argval for code in codes for one in instructions(code) if one.opname == "STORE_ATTR"}


def filled_attributes(codes: Iterable[types.CodeType]) -> set[str]:
    """Return the attributes that this code may put items into, as in `self.cache[key] = x` or `self.seen.add(x)`."""
    names, statement = set(), list[dis.Instruction]()
    for one in (one for code in codes for one in instructions(code)):
        if one.opname in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            names.update(_subscripted(statement))
        elif one.opname in _LOADS and one.argval in _CHANGES_ITEMS:
            names.update(_attributes_in(statement)[-1:])
        statement.append(one)
        if one.opname.startswith(("STORE_", "POP_TOP", "RETURN_")):
            statement.clear()
    return names


def _attributes_in(statement: Sequence[dis.Instruction]) -> list[str]:
    return [one.argval for one in statement if one.opname in _LOADS]


def _subscripted(statement: Sequence[dis.Instruction]) -> list[str]:
    """Return the attribute whose item these instructions are about to assign, or if that is unclear, all they load."""
    end, pushed = len(statement), 0
    while end and pushed < 1:  # This goes back over the code of the key, which leaves one value on the stack.
        end -= 1
        pushed += dis.stack_effect(statement[end].opcode, statement[end].arg, jump=False)
    is_augmented = any(one.opname.startswith(("SWAP", "ROT_")) for one in statement[end:])
    if end and not is_augmented and statement[end - 1].opname.startswith("LOAD_"):
        return _attributes_in(statement[end - 1 : end])
    return _attributes_in(statement)
