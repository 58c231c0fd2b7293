"""Names a private generator as its user knows it, and writes the statement that seeds it in a worker."""

from __future__ import annotations

import random
import re
import sys
import types
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from rollcage.dataset import reachable
from rollcage.records import messages, remedies

_SEEDING_METHODS = {"albumentations": "set_random_seed", "monai": "set_random_state"}
"""Each of these libraries' transforms has a method that seeds all the generators in and beneath it."""
_SEED = "info.seed % 2**32"
_INDEXED = (dict, list, tuple, deque, np.ndarray)


class Named(NamedTuple):
    """Describes a generator for a message. All the generators of one library's pipeline get the same description."""

    text: str
    fix: str
    pipeline: Any = None
    """This is the library's outermost transform that holds the generator, if there is one."""


def named(name: str, found: Mapping[str, Any]) -> Named:
    """Describe the generator with a name such as "Random at dataset.rng", given the `reachable.objects`."""
    path = name.partition(" at ")[2]
    if path not in found:  # It is a global generator, or one that a worker has made.
        text = name if name in remedies.GLOBAL_GENERATORS else f"the {name.partition(' #')[0]}"
        hint = _seeding_at_start(found) if name in remedies.GLOBAL_GENERATORS else ""
        return Named(text, remedies.for_generator(None) + hint)
    generator = found[path]
    for outer, holder in found.items():  # The search has come to the outermost first.
        if (method := _seeding_method(holder)) and _holds(holder, generator):
            expression, where = _from_a_worker(outer, found)
            fix = remedies.for_generator(f"{expression}.{method}({_SEED})", where)
            return Named(f"the generator of {outer}", fix, holder)
    expression, where = _from_a_worker(path, found)
    return Named(f"the generator {path}", remedies.for_generator(_seeding(generator, expression), where))


def _seeding_at_start(found: Mapping[str, Any]) -> str:
    """Return a sentence that points to the loader's worker_init_fn, if that seeds anything."""
    function = found.get("worker_init_fn")
    if type(function) is not types.FunctionType:
        return ""
    code = function.__code__
    if not any("seed" in name for name in reachable.names_in(code)):
        return ""
    return (
        f" Look first at the seeding in worker_init_fn ({messages.file_name(code.co_filename)}:{code.co_firstlineno})."
    )


def _seeding_method(thing: object) -> str | None:
    methods = (_SEEDING_METHODS.get(str(base.__module__).partition(".")[0]) for base in type(thing).__mro__)
    return next((method for method in methods if method and hasattr(type(thing), method)), None)


def _holds(holder: object, generator: object) -> bool:
    return any(one is generator for one in reachable.find(holder=holder).generators.values())


def _from_a_worker(path: str, found: Mapping[str, Any]) -> tuple[str, str | None]:
    """Return an expression for the object at this path, and a clause that explains its first name if it needs one."""
    for end in reversed([step.start() for step in re.finditer(r"[.\[]", path)]):
        outer, rest = path[:end], path[end + 1 :]
        holder = found.get(outer)
        if path[end] == "[":
            if rest.startswith("...]") or (outer in found and not issubclass(type(holder), _INDEXED)):
                return "it", f"`it` stands for the object that is kept within {outer}"
        elif type(holder) is types.FunctionType and (name := _first_name(rest)) in holder.__code__.co_freevars:
            return rest, f"`{name}` is the variable that {holder.__qualname__} takes from the code around it"
        elif outer.endswith(".<locals>"):
            return rest, f"`{_first_name(rest)}` is the class in {outer.removesuffix('.<locals>')}"
        elif outer in sys.modules and outer not in found:
            return rest, None if outer == "__main__" else f"`{_first_name(rest)}` is from the module {outer}"
    root = _first_name(path)
    return (f"info.{path}", None) if root == "dataset" else (path, f"`{root}` is the one that the loader is given")


def _first_name(path: str) -> str:
    return re.split(r"[.\[]", path, maxsplit=1)[0]


def _seeding(generator: object, expression: str) -> str:
    """Return a statement that seeds the generator in place, since other names for it would not see a new one."""
    if isinstance(generator, torch.Generator):
        return f"{expression}.manual_seed(info.seed)"
    if isinstance(generator, random.Random | np.random.RandomState):
        return f"{expression}.seed({_SEED})"
    if isinstance(generator, np.random.Generator):
        generator, expression = generator.bit_generator, f"{expression}.bit_generator"
    return f"{expression}.state = np.random.{type(generator).__name__}(info.seed).state"
