"""Works out which of a dataset's parts take part in loading a sample, and which code that runs.

A dataset or a `collate_fn` may hold much that it never uses, such as the whole trainer. A part counts only if the
loading code of what holds it names the attribute that it is in.
"""

from __future__ import annotations

import functools
import re
import types
from collections.abc import Mapping
from typing import Any

from rollcage.dataset import code_names, reachable

_ROOTS = ("dataset", "collate_fn", "worker_init_fn")
_ATTRIBUTE = re.compile(r"\.(\w+)")
_MOST_PARTS = 256


class LoadingCode:
    """Describes the loading code among some `reachable.objects`."""

    def __init__(self, found: Mapping[str, Any]) -> None:
        self.parts: dict[str, Any] = {}
        """These are the objects with attributes that loading uses, by their paths."""
        self.codes: list[types.CodeType] = []
        self.names: set[str] = set()
        """These are the globals and attributes that the code names."""
        self._kinds: set[type] = set()
        for path, thing in found.items():  # An object comes before what it holds.
            if len(self.parts) < _MOST_PARTS and self._is_used(path, thing):
                self._add(path, thing)

    def _is_used(self, path: str, thing: Any) -> bool:
        if re.split(r"[.\[]", path, maxsplit=1)[0] in _ROOTS:
            return self.names.issuperset(_ATTRIBUTE.findall(path))
        if issubclass(type(thing), type):
            return thing.__name__ in self.names and reachable.is_users_class(thing)
        return type(thing) is types.FunctionType and "." not in thing.__qualname__ and thing.__name__ in self.names

    def _add(self, path: str, thing: Any) -> None:
        codes = []
        if type(thing) is types.FunctionType:
            codes = [thing.__code__]
            self.names.update(thing.__code__.co_freevars)
        elif issubclass(type(thing), type):
            codes = code_names.loading_code(thing, self.names) if reachable.is_users_class(thing) else []
        elif not issubclass(type(thing), types.ModuleType) and reachable.attributes_of(thing):
            self.parts[path] = thing
        if type(thing) not in self._kinds:
            self._kinds.add(type(thing))
            codes += code_names.loading_code(type(thing), self.names)
        self.codes += codes
        self.names.update(name for code in codes for name in reachable.names_in(code))

    @functools.cached_property
    def strings(self) -> set[str]:
        """The strings that are written in the code, or are the values of attributes that it names."""
        attributes = [item for part in self.parts.values() for item in list(reachable.attributes_of(part).items())]
        held = {value for name, value in attributes if type(value) is str and name in self.names}
        return held.union(*map(code_names.strings_in, self.codes))

    @functools.cached_property
    def assigned(self) -> set[str]:
        """The attributes that the code assigns, or puts items into."""
        return code_names.assigned_attributes(self.codes) | code_names.filled_attributes(self.codes)
