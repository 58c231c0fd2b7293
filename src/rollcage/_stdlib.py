"""Wraps every private name of the standard library that rollcage uses, as `_torch.py` does for torch.

Workers cannot be started without the private names of `multiprocessing`, so `unrecognised` checks those, and a loader
keeps torch's own iterator if one is missing. The other names only add to a crash report or a diagnosis, and each
function that uses one says what happens without it.

Every Python process of a job imports this module as it starts, so all imports are inside the functions.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def unrecognised() -> str | None:
    """Return why rollcage cannot work with this Python, and the remedy. Return None if it can."""
    if (name := _first_missing()) is None:
        return None
    remedy = "Upgrade rollcage, or use a version of Python that its README lists."
    return f"rollcage does not recognise Python {sys.version.split()[0]}: {name} is missing. {remedy}"


def require_recognised() -> None:
    if why := unrecognised():
        raise RuntimeError(why)


def _first_missing() -> str | None:
    """Return the first name that workers need and this Python lacks. The check starts no process."""
    from multiprocessing import forkserver, popen_fork, process, util

    for module, name in [(process, "_process_counter"), (process, "_children"), (forkserver, "_forkserver")]:
        if not hasattr(module, name):
            return f"{module.__name__}.{name}"
    for module, class_name, method, name in [
        (process, "BaseProcess", "__init__", "_identity"),
        (process, "BaseProcess", "__init__", "_popen"),
        (popen_fork, "Popen", "_launch", "finalizer"),
        (util, "Finalize", "__init__", "_args"),
        (forkserver, "ForkServer", "__init__", "_forkserver_pid"),
    ]:
        if not _uses_attribute(getattr(getattr(module, class_name, None), method, None), name, module):
            return f"{module.__name__}.{class_name}.{name}"
    return None


def _uses_attribute(method: Any, name: str, module: object) -> bool:
    """Look for the name in the code of the module's method, since making an instance would have side effects."""
    if getattr(method, "__globals__", None) is vars(module):
        return name in method.__code__.co_names
    return method is not None  # Another library has wrapped it, which says nothing about this Python.


def process_identity(process: Any) -> tuple[int, ...]:
    """Return the numbers that `multiprocessing` gave a process, such as (1, 2) for "Process-1:2"."""
    identity: tuple[int, ...] = process._identity
    return identity


def set_process_identity(process: Any, identity: tuple[int, ...]) -> None:
    process._identity = identity


def uncounted_process(context: Any, **options: Any) -> Any:
    """Return `context.Process(**options)`, without using up the number that the next process will get."""
    import itertools
    import multiprocessing.process

    module: Any = multiprocessing.process
    counter, module._process_counter = module._process_counter, itertools.count()
    try:
        return context.Process(**options)
    finally:
        module._process_counter = counter


def forget_child(child: Any) -> None:
    """Stop `multiprocessing` from polling this child whenever another process is started."""
    import multiprocessing.process

    multiprocessing.process._children.discard(child)  # type: ignore[attr-defined]


def forget_all_children() -> None:
    """Stop `multiprocessing` from polling any of the children that it knows of now."""
    import multiprocessing.process

    multiprocessing.process._children = set()  # type: ignore[attr-defined]


def descriptors_kept_for(child: Any) -> tuple[int, ...]:
    """Return the pipe descriptors that `multiprocessing` keeps open in the parent of a forked child."""
    return tuple(child._popen.finalizer._args)


def fork_server_pid() -> int | None:
    """Return the pid of the fork server, or None if this process did not start it."""
    import multiprocessing.forkserver

    server: Any = multiprocessing.forkserver._forkserver
    pid: int | None = server._forkserver_pid
    return pid


def semaphore_address(semaphore: Any) -> int | None:
    """Return the address of a lock or semaphore of `multiprocessing` in this process, or None if that is unknown."""
    return getattr(getattr(semaphore, "_semlock", None), "handle", None)


def light_signal_module() -> Any:
    """Return the C module beneath `signal`, which does not import `enum`. If it is missing, return `signal`."""
    try:
        import _signal  # type: ignore[import-not-found]
    except ImportError:
        import signal

        return signal
    return _signal


def call_in_new_threads(prepare: Callable[[], object]) -> None:
    """Have each Python thread that starts from now on call `prepare` first. Do nothing if that cannot be hooked."""
    import threading

    if (original := getattr(threading.Thread, "_bootstrap_inner", None)) is None:
        return

    def _bootstrap_inner(thread: threading.Thread) -> None:
        prepare()
        original(thread)

    threading.Thread._bootstrap_inner = _bootstrap_inner  # type: ignore[attr-defined]


def call_in_new_processes(prepare: Callable[[Any], object]) -> None:
    """Have each child of `multiprocessing` call `prepare(process)` first. Do nothing if that cannot be hooked."""
    from multiprocessing.process import BaseProcess

    if (original := getattr(BaseProcess, "_bootstrap", None)) is None:
        return

    def _bootstrap(process: Any, *arguments: Any, **options: Any) -> Any:
        prepare(process)
        return original(process, *arguments, **options)

    BaseProcess._bootstrap = _bootstrap  # type: ignore[attr-defined]


def library_path(library: Any) -> str | None:
    """Return the path that a ctypes library was loaded by, which is None for the program itself.

    If the name is missing this raises AttributeError, which callers report as a dataset that does not pickle.
    """
    path: str | None = library._name
    return path


def pointer_target(kind: type) -> type | None:
    """Return the type that a ctypes pointer type points to. Return None for any other type, or if that is unknown."""
    import ctypes

    return getattr(kind, "_type_", None) if issubclass(kind, getattr(ctypes, "_Pointer", ())) else None
