"""Pickles a dataset for a new interpreter, without making that run the user's script again.

A class or function from a script is pickled by name only if importing the script does nothing but define things.
Otherwise it is pickled by value, with the globals that it uses.
"""

from __future__ import annotations

import ast
import contextlib
import ctypes
import functools
import io
import linecache
import marshal
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import IO, Any

import cloudpickle
import numpy as np

from rollcage import _stdlib
from rollcage.records.policy import Policy

scripts = {"__main__", "__mp_main__"}
"""These are the names of the modules that are scripts, and so are not meant to be imported."""

Memoised: Any = type(functools.cache(len))
_LOCKS: dict[type, Callable[[], object]] = {type(make()): make for make in (threading.Lock, threading.RLock)}
_DEEPEST = 6
_WIDEST = 200


class NotPortable(Exception):
    """The dataset cannot be given to another interpreter."""


@functools.cache
def _top_level(script: str) -> list[ast.stmt] | None:
    with contextlib.suppress(SyntaxError, ValueError):
        if lines := linecache.getlines(script):
            return ast.parse("".join(lines)).body
    return None


def _script_of(module: str) -> str:
    return getattr(sys.modules.get(module), "__file__", None) or ""


def is_interactive() -> bool:
    """Return whether no other process could import `__main__`, as in a notebook."""
    return not _script_of("__main__")


def _is_guard(node: ast.stmt) -> bool:
    tests = ("__name__ == '__main__'", "'__main__' == __name__")
    return isinstance(node, ast.If) and ast.unparse(node.test) in tests and not node.orelse


def lacks_guard() -> bool:
    """Return whether the main script has no `if __name__ == "__main__"`, so that spawn would run its work again."""
    body = _top_level(_script_of("__main__"))
    return body is not None and not any(map(_is_guard, body))


def _only_defines(module: str) -> bool:
    """Return whether importing the module would only define things."""

    def inert(node: ast.stmt) -> bool:
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.Expr):
            return not any(isinstance(part, ast.Call) for part in ast.walk(node))
        if isinstance(node, ast.ClassDef):
            return all(map(inert, node.body))
        return isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.Pass) or _is_guard(node)

    body = _top_level(_script_of(module))
    return body is not None and all(map(inert, body))


def _is_named_in_main(thing: Any) -> bool:
    main = sys.modules["__main__"]
    return thing.__module__ in ("__main__", "__mp_main__") and getattr(main, thing.__qualname__, None) is thing


def comes_with_main(thing: Any) -> bool:
    """Return whether importing the main script defines this class or function, outside `if __name__ == "__main__"`."""
    name = thing.__qualname__
    if not _is_named_in_main(thing):
        return False
    for node in _top_level(_script_of("__main__")) or []:
        targets = node.targets if isinstance(node, ast.Assign) else []
        if name in (getattr(node, "name", None), *(getattr(target, "id", None) for target in targets)):
            return not isinstance(node, ast.AsyncFunctionDef)
    return False


# Pickles call the next three functions, also in reproduction scripts that run without rollcage. They are copied into
# such a pickle with the globals that they use, so they must use nothing from this package.
def _memoised(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def _library(kind: type[ctypes.CDLL], path: str | None, functions: dict[str, tuple[Any, Any]]) -> ctypes.CDLL:
    library = kind(path)
    for name, (result_type, arguments) in functions.items():
        getattr(library, name).restype = result_type
        if arguments is not None:
            getattr(library, name).argtypes = arguments
    return library


def _define_in_main(set_state: Callable[[type, Any], object], kind: type, state: Any) -> None:
    set_state(kind, state)
    setattr(sys.modules["__main__"], kind.__qualname__, kind)


def _reduce_class_of_main(kind: type) -> Any:
    """Pickle a class of the main script by value, and have the copy take the original's name.

    A batch of that class then goes back by name, and arrives as an instance of the user's own class.
    """
    reduced = cloudpickle.Pickler(io.BytesIO()).reducer_override(kind)
    if reduced is NotImplemented:
        return reduced
    *rest, set_state = reduced
    return *rest, functools.partial(_define_in_main, set_state)


def _globals_of_scripts() -> list[Any]:
    return [value for name in scripts & sys.modules.keys() for value in vars(sys.modules[name]).values()]


def reduce_handle(thing: Any) -> Any:
    """Reduce what cloudpickle gets wrong, or return NotImplemented.

    A ctypes library is loaded anew, a cached function from a script starts with an empty cache, and a lock that is a
    script's global starts unlocked. That is what importing the script would give.
    """
    if isinstance(thing, types.CodeType):  # cloudpickle may drop the file's name, and a crash would have no source.
        return marshal.loads, (marshal.dumps(thing),)
    if isinstance(thing, ctypes.CDLL):
        used: dict[str, Any] = {name: value for name, value in vars(thing).items() if hasattr(value, "restype")}
        signatures = {name: (function.restype, function.argtypes) for name, function in used.items()}
        return _library, (type(thing), _stdlib.library_path(thing), signatures)
    if isinstance(thing, type) and (target := _stdlib.pointer_target(thing)) is not None:
        return ctypes.POINTER, (target,)
    if isinstance(thing, Memoised) and thing.__module__ in scripts:
        return _memoised, (thing.__wrapped__, thing.cache_parameters())
    if type(thing) in _LOCKS and any(thing is value for value in _globals_of_scripts()):
        return _LOCKS[type(thing)], ()
    if isinstance(thing, type) and _is_named_in_main(thing):
        return _reduce_class_of_main(thing)
    return NotImplemented


class _LimitedFile:
    """Acts as a file that raises MemoryError after `room` bytes. With no real file behind it, it only counts."""

    def __init__(self, file: IO[bytes] | None, room: int) -> None:
        self._file, self.room = file, room

    def require_room(self, size: int) -> None:
        if size > self.room:
            raise MemoryError("it is too large to copy")

    def write(self, data: Any) -> None:
        self.require_room(size := memoryview(data).nbytes)
        self.room -= size
        if self._file is not None:
            self._file.write(data)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles scripts' definitions by value where needed, and notes whether the main script must be imported."""

    def __init__(self, file: _LimitedFile, may_import: bool) -> None:
        super().__init__(file, 4)
        self.needs_main = False
        self._output = file
        self._importable = {name for name in scripts if may_import and _only_defines(name)}
        for name in scripts - self._importable & sys.modules.keys():
            cloudpickle.register_pickle_by_value(sys.modules[name])

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, Policy):  # A Policy is reached through a collate_fn that is a method of the loader.
            return Policy, ()
        if isinstance(thing, np.ndarray):
            self._output.require_room(thing.nbytes)
        if isinstance(thing, io.IOBase) and not isinstance(thing, io.BytesIO | io.StringIO):
            raise TypeError("an open file cannot be pickled")  # cloudpickle would hand over a copy of its text.
        if isinstance(thing, type | types.FunctionType | Memoised) and thing.__module__ in self._importable:
            self.needs_main |= (with_main := comes_with_main(thing))
            if with_main or (isinstance(thing, Memoised) and not thing.__module__.startswith("__")):
                return NotImplemented
        reduced = reduce_handle(thing)
        return super().reducer_override(thing) if reduced is NotImplemented else reduced


def dump(things: dict[str, Any], file: IO[bytes], room: int, may_import: bool) -> bool:
    """Pickle the objects into the file, and return whether the reader has to import the main script first.

    Raises NotPortable. This changes cloudpickle's settings for the rest of the process.
    """
    pickler = _Pickler(_LimitedFile(file, room), may_import)
    try:
        pickler.dump(things)
    except Exception as error:
        raise NotPortable(f"{_unpicklable_part(things, room, may_import)} does not pickle ({error})") from None
    return pickler.needs_main


def pickles(thing: object, room: int, may_import: bool = True) -> bool:
    """Return whether `dump` could pickle this object."""
    with contextlib.suppress(Exception):
        _Pickler(_LimitedFile(None, room), may_import).dump(thing)
        return True
    return False


def _unpicklable_part(things: dict[str, Any], room: int, may_import: bool) -> str:
    """Return the path of the innermost object that does not pickle, such as "dataset.reader.lock"."""
    path, parts, visited = "the dataset", list(things.items()), set()
    for _ in range(_DEEPEST):
        unseen = ((name, part) for name, part in parts if id(part) not in visited)
        found = next(((name, part) for name, part in unseen if not pickles(part, room, may_import)), None)
        if found is None:
            break
        path = found[0]
        visited.add(id(found[1]))
        parts = list(_parts(*found))[:_WIDEST]
    return path


def _parts(path: str, thing: Any) -> Iterator[tuple[str, Any]]:
    """Yield the objects that pickling this one would include, each with its path."""
    if isinstance(thing, dict | list | tuple):
        pairs = thing.items() if isinstance(thing, dict) else enumerate(thing)
        yield from ((f"{path}[{key!r}]", part) for key, part in pairs)
    elif isinstance(thing, functools.partial):
        yield from ((f"{path}.{name}", getattr(thing, name)) for name in ("func", "args", "keywords"))
    elif isinstance(thing, types.MethodType):
        yield f"{path}.__self__", thing.__self__
    elif isinstance(thing, types.FunctionType):
        used = [name for name in thing.__code__.co_names if name in thing.__globals__]
        yield from ((f"the global {name}", thing.__globals__[name]) for name in used)
    elif isinstance(thing, type):
        yield from ((f"{thing.__name__}.{name}", part) for name, part in vars(thing).items() if callable(part))
    else:
        attributes = list(getattr(thing, "__dict__", {}).items())
        if type(thing).__module__.partition(".")[0] not in sys.stdlib_module_names or type(thing).__module__ in scripts:
            yield from ((f"{path}.{name}", part) for name, part in attributes)
            yield type(thing).__name__, type(thing)
