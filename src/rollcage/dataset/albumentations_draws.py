"""Tells whether an albumentations pipeline has any random effect. It draws for every transform, even a certain one."""

from __future__ import annotations

from rollcage.dataset import code_names, reachable

_GENERATORS = frozenset({"py_random", "random_generator"})
_IN_ORDER = frozenset({"Compose", "ReplayCompose", "Sequential"})
_SIZING = frozenset({"LongestMaxSize", "SmallestMaxSize", "PadIfNeeded", "PadIfNeeded3D"})
"""These draw only with unusual arguments, and are common in pipelines for validation."""


def is_pipeline(thing: object) -> bool:
    return any(str(base.__module__).startswith("albumentations.") for base in type(thing).__mro__)


def has_random_effect(transform: object) -> bool:
    attributes, name = reachable.attributes_of(transform), type(transform).__name__
    if (chance := attributes.get("p", 1)) < 1:
        return bool(chance > 0)
    if (inner := attributes.get("transforms")) is not None:
        return (name not in _IN_ORDER and len(inner) > 1) or any(map(has_random_effect, inner))
    methods = code_names.methods_of(type(transform))
    codes = [code for method, found in methods.items() if method.startswith(("get_params", "apply")) for code in found]
    return name not in _SIZING and any(_GENERATORS.intersection(reachable.names_in(code)) for code in codes)
