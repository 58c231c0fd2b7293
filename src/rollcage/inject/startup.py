"""Runs as each Python process of a job starts. Whatever is slow waits until the process imports torch."""

from __future__ import annotations

import sys

from rollcage.capture import INSPECTOR_OPTION

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_started = _entered = False


def start() -> None:
    """Protect this process. An installed rollcage.pth calls this function by name, so it must not move."""
    global _started
    if _started or sys.platform != "linux" or INSPECTOR_OPTION in sys._xoptions:
        return
    _started = True
    _guarded(_install_handler)
    # The hook waits for the top package, so that all of torch is there to be used and patched.
    _after_import("torch", _enter_torch)


def _install_handler() -> None:
    """Install the crash handler."""
    from rollcage.capture import handler

    handler.arm()
    _after_import("threading", handler.cover_new_threads)


def _enter_torch() -> None:
    """Give every loader our iterator, and under `rollcage run` also report uncaught exceptions."""
    global _entered
    if _entered:
        return
    _entered = True
    import os

    from rollcage.capture import uncaught
    from rollcage.loader import hooks
    from rollcage.records import events

    hooks.hook_torch(every_loader=True)
    if events.VARIABLE in os.environ:
        uncaught.hook_interpreter()


def _guarded(action: Callable[[], None]) -> None:
    try:
        action()
    except Exception as error:
        sys.stderr.write(f"rollcage: this process is not protected: {type(error).__name__}: {error}\n")


def _after_import(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        _guarded(action)
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    """Finds one module through the other finders, and arranges for an action to follow its import."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action
        self._searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True  # Another import hook may ask every finder in turn, as we do.
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._action)  # type: ignore[assignment]
        return spec


class _Loader:
    """Wraps a module's real loader, and calls an action once the module has run."""

    def __init__(self, real: Any, action: Callable[[], None]) -> None:
        self._real = real
        self._action = action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        _guarded(self._action)
