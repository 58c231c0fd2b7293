"""Finds the dataset or loader that a user gives to a command, as an object, a function or "FILE.py:NAME"."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import operator
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from rollcage.dataset import pickling
from rollcage.records import log

_FORMS = "a dataset, a DataLoader, or a function without arguments that returns one"


class TargetError(ValueError):
    """The target cannot be used. The text says what to do."""


class _Training(BaseException):
    """The script has gone on from defining the target to using it."""


def resolve(target: Any) -> Any:
    """Return the dataset or loader that the target stands for. Errors of the user's own code pass through."""
    described = repr(target) if isinstance(target, str) else "the target"
    if isinstance(target, str):
        target = named(target)
    if not _is_data(target) and callable(target):
        try:
            inspect.signature(target).bind()
        except TypeError as error:
            raise TargetError(
                f"{described} needs arguments ({error}). Write a function that calls it, and name that."
            ) from None
        target = target()
    if not _is_data(target):
        raise TargetError(f"{described} gives an object of type {type(target).__name__}. It must be {_FORMS}.")
    return target


def _is_data(thing: Any) -> bool:
    indexable = hasattr(type(thing), "__getitem__") and not isinstance(thing, str | bytes | type)
    return indexable or isinstance(thing, DataLoader | IterableDataset)


def is_built_by_resolving(target: Any) -> bool:
    """Return whether `resolve` would run the code that builds the dataset, and not find one that exists."""
    if isinstance(target, str):
        return module_of(target) is None or not _is_data(named(target))
    return not _is_data(target)


def module_of(text: str) -> ModuleType | None:
    """Return the module that "FILE.py:NAME" stands for, if it has been imported."""
    return sys.modules.get(_split(text)[0].name)


def _split(text: str) -> tuple[ModuleSpec, str, str]:
    place, _, name = text.rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        raise TargetError(f"the target {text!r} must be FILE.py:NAME or package.module:NAME, where NAME is {_FORMS}.")
    return _spec_of(place), place, name


def named(text: str) -> Any:
    """Return the object that "FILE.py:NAME" stands for, importing its module if need be."""
    spec, place, name = _split(text)
    if (module := sys.modules.get(spec.name)) is None:
        module = _run(spec, name.partition(".")[0])
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        raise TargetError(
            f"{place} has no {name!r} once it is imported. What is made inside a function, or under `if __name__ == "
            "'__main__':`, is out of reach: add a function that returns it, and name that."
        ) from None


def _spec_of(place: str) -> ModuleSpec:
    if place.endswith(".py"):
        if not (path := Path(place).absolute()).is_file():
            raise TargetError(f"there is no file {place} in {os.getcwd()}.")
        sys.path.insert(0, str(path.parent))
        name = path.stem.replace(".", "_")
        while getattr(sys.modules.get(name), "__file__", str(path) * (name not in sys.modules)) != str(path):
            name += "_"
        pickling.scripts.add(name)
        spec = importlib.util.spec_from_file_location(name, path)
    else:
        sys.path.insert(0, os.getcwd())
        spec = None
        with contextlib.suppress(ModuleNotFoundError, ValueError):
            spec = importlib.util.find_spec(place)
    if spec is None:
        raise TargetError(f"there is no module {place!r} here. For a file, give its path with .py.")
    return spec


def _run(spec: ModuleSpec, name: str) -> ModuleType:
    """Import the module, but stop it if it begins to iterate a loader after it has defined `name`."""
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    assert spec.loader is not None
    try:
        with _as_script(module, name):
            spec.loader.exec_module(module)
    except _Training:
        pickling.scripts.add(spec.name)
        log.say(f"{spec.origin} begins to load data as it is imported, so it was run only up to there.")
    except SystemExit as end:
        raise TargetError(
            f"{spec.origin} exits as it is imported ({end.code}). Put its work, and the parsing of its arguments, "
            "under `if __name__ == '__main__':`."
        ) from None
    except BaseException:
        del sys.modules[spec.name]
        raise
    return module


@contextlib.contextmanager
def _as_script(module: ModuleType, name: str) -> Iterator[None]:
    """Hide our command-line arguments from the module, and raise _Training if it begins to use a loader."""

    def __iter__(loader: Any) -> Any:
        if hasattr(module, name):
            raise _Training
        return original(loader)

    kind: Any = DataLoader
    original, arguments = kind.__iter__, sys.argv
    kind.__iter__, sys.argv = __iter__, [module.__file__ or ""]
    try:
        yield
    finally:
        kind.__iter__, sys.argv = original, arguments
