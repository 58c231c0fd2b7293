"""Finds the random generators of a process that loads samples, and changes their draws for an experiment."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Mapping
from typing import Any

from rollcage.dataset import random_state, reachable
from rollcage.records import messages, remedies
from rollcage.records.incident import Frame
from rollcage.worker import new_generators

_OTHER = 1
_GLOBAL = dict(zip(remedies.GLOBAL_GENERATORS, random_state.global_generators(), strict=True))


def generators(roots: Mapping[str, Any], iterator: object, is_forked: bool) -> dict[str, Any]:
    """Return the global generators, the private ones, and those in variables of the user's running `__iter__`."""
    found = reachable.find(**roots).generators
    if not is_forked:  # A new interpreter would make those of modules and classes anew.
        found = {name: one for name, one in found.items() if name.partition(" at ")[2].startswith((*roots,))}
    while type(iterator) is types.GeneratorType and (frame := iterator.gi_frame) is not None:
        if messages.is_users(Frame("", frame.f_code.co_filename)):
            place = f"{frame.f_code.co_name} of {messages.file_name(frame.f_code.co_filename)}"
            for variable, value in frame.f_locals.items():
                if random_state.is_private(value) and not any(value is one for one in found.values()):
                    found[f"generator `{variable}` in {place}"] = value
        iterator = iterator.gi_yieldfrom
    return {name: one for name, one in _GLOBAL.items() if one is not None} | found


def states_of(found: Mapping[str, Any]) -> dict[str, bytes]:
    return {name: random_state.reader_of(generator)() for name, generator in found.items()}


def impose(found: Mapping[str, Any], states: Mapping[str, bytes], except_for: str | None) -> None:
    """Give the generators these states, and then move one of them to other draws."""
    for name in found.keys() & states.keys():
        random_state.set_state(found[name], states[name])
    if except_for is not None and except_for in found:
        random_state.redraw_one(found[except_for], _OTHER)


def change_every_seed(**roots: Any) -> None:
    """Give other draws to each generator that these objects hold, and to each that is made or seeded from now on."""
    for generator in reachable.find(**roots).generators.values():
        random_state.redraw_one(generator, _OTHER)
    random_state.redraw(_OTHER)

    def on_seeded(generator: Any, *_: object) -> None:
        with contextlib.suppress(Exception):  # A subclass may not be ready to give its state yet.
            random_state.redraw_one(generator, _OTHER)

    new_generators.watch()
    new_generators.on_seeded = on_seeded  # It is not called for the seeding that rollcage itself does.
