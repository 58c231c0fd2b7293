"""Names a private generator as its user knows it, and writes the statement that seeds it in a worker."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from rollcage.dataset import reachable
from rollcage.records import remedies

_SEEDING_METHODS = {"albumentations": "set_random_seed", "monai": "set_random_state"}
"""Each of these libraries' transforms has a method that seeds all the generators in and beneath it."""
_SEED = "info.seed % 2**32"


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
        return Named(text, remedies.for_generator(None))
    generator = found[path]
    for outer, holder in found.items():  # The search has come to the outermost first.
        if (method := _seeding_method(holder)) and _holds(holder, generator):
            seeding = f"{_from_a_worker(outer)}.{method}({_SEED})"
            return Named(f"the generator of {outer}", remedies.for_generator(seeding), holder)
    return Named(f"the generator {path}", remedies.for_generator(_seeding(generator, _from_a_worker(path))))


def _seeding_method(thing: object) -> str | None:
    methods = (_SEEDING_METHODS.get(str(base.__module__).partition(".")[0]) for base in type(thing).__mro__)
    return next((method for method in methods if method and hasattr(type(thing), method)), None)


def _holds(holder: object, generator: object) -> bool:
    return any(one is generator for one in reachable.find(holder=holder).generators.values())


def _from_a_worker(path: str) -> str:
    return f"info.{path}" if path.startswith(("dataset.", "dataset[")) else path.removeprefix("__main__.")


def _seeding(generator: object, expression: str) -> str:
    if isinstance(generator, torch.Generator):
        return f"{expression}.manual_seed(info.seed)"
    if isinstance(generator, random.Random | np.random.RandomState):
        return f"{expression}.seed({_SEED})"
    maker = "default_rng" if isinstance(generator, np.random.Generator) else type(generator).__name__
    return f"{expression} = np.random.{maker}(info.seed)"
