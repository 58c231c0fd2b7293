"""Copies the plain values in the user's own modules to a new interpreter, as a job may have set them at run time.

A backend chosen under `if __name__ == "__main__":` would otherwise make a clean interpreter run other code, and
pass for that reason alone.
"""

from __future__ import annotations

import ast
import contextlib
import pathlib
import sys
import types
from collections.abc import Iterator
from typing import Any

from rollcage.capture.source_code import nodes_in
from rollcage.records.incident import Frame
from rollcage.records.messages import is_users

Settings = dict[tuple[str, str, str], Any]
"""Each key has the module, the class or object in it if any, and the attribute's name."""

_LONGEST = 100


def _is_plain(value: Any, depth: int = 3) -> bool:
    if type(value) in (dict, list, tuple, set, frozenset):
        parts = [*value, *value.values()] if type(value) is dict and len(value) <= _LONGEST else value
        return depth > 0 and len(value) <= _LONGEST and all(_is_plain(part, depth - 1) for part in parts)
    return value is None or type(value) in (bool, int, float, str) or type(value) is pathlib.PosixPath


def _is_code(value: Any) -> bool:
    return issubclass(type(value), types.ModuleType) or hasattr(type(value), "__get__")


def _owners() -> Iterator[tuple[str, str, Any]]:
    """Yield the user's modules, and the classes and objects in them that may hold settings."""
    for name, module in list(sys.modules.items()):
        scope = vars(module) if type(module) is types.ModuleType and name != "__mp_main__" else {}
        if is_users(Frame("", scope.get("__file__"))):
            yield name, "", module
            for owner, thing in list(scope.items()):
                kind = thing if issubclass(type(thing), type) else type(thing)
                if kind.__module__ in (module.__name__, "argparse", "types"):
                    yield name, owner, thing


def read() -> Settings:
    """Return the settings as this process has them."""
    return {key: value for key, value in _attributes().items() if _is_plain(value)}


def named_by_functions() -> Settings:
    """Return the values of any kind in the user's modules, but of the script's only those that a function names.

    The script's others are its model, its loaders and the like.
    """
    modules = [thing for _, owner, thing in _owners() if not owner]
    names = {name for module in modules for name in _names_in_functions(module.__file__)}
    return {key: value for key, value in _attributes().items() if key[2] in names or key[0] != "__main__"}


def _names_in_functions(file: str) -> Iterator[str]:
    for function in nodes_in(file):
        for node in ast.walk(function) if isinstance(function, ast.FunctionDef | ast.Lambda) else ():
            yield from (name for _, name in ast.iter_fields(node) if isinstance(name, str))


def of_another_class(classes: Settings) -> list[str]:
    """Given the names of some values' classes in another process, name the values whose class differs here."""
    return [_name(key) for key, value in _attributes().items() if classes.get(key) not in (None, type(value).__name__)]


def _name(key: tuple[str, str, str]) -> str:
    return ".".join(filter(None, key)).removeprefix("__main__.")


def _attributes() -> Settings:
    found: Settings = {}
    for module, owner, thing in _owners():
        with contextlib.suppress(TypeError):
            values = [(name, value) for name, value in vars(thing).items() if not name.startswith("__")]
            found |= {(module, owner, name): value for name, value in values if not _is_code(value)}
    return found


def differing(theirs: Settings) -> list[str]:
    """Return the names of the settings that have another value in this process."""
    keys = [key for key, value in read().items() if key in theirs and repr(theirs[key]) != repr(value)]
    return list(map(_name, keys))


def adopt(theirs: Settings) -> None:
    """Give this process another's settings."""
    owners = {(module, owner): thing for module, owner, thing in _owners()}
    for (module, owner, name), value in theirs.items():
        with contextlib.suppress(KeyError, AttributeError, TypeError):
            setattr(owners[module, owner], name, value)
    for scope in _scopes_of_main():
        scope.update(
            {name: value for (module, owner, name), value in theirs.items() if (module, owner) == ("__main__", "")}
        )


def _scopes_of_main() -> list[dict[str, Any]]:
    """Return the globals that the main script's functions use. `multiprocessing` gives the module only a copy."""
    things = list(vars(sys.modules["__main__"]).values())
    things += [method for thing in things if issubclass(type(thing), type) for method in vars(thing).values()]
    scopes = [thing.__globals__ for thing in things if type(thing) is types.FunctionType]
    return [scope for scope in scopes if scope.get("__name__") == "__mp_main__"]
