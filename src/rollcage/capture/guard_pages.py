"""Switches on the guard-page allocator, which is guard_pages.c, in a trial or in a worker of a scan.

The allocator takes over a process that is already running, by putting a jump at the start of each of glibc's allocation
functions. That changes only this process's private copy of their code. LD_PRELOAD was rejected for two reasons. It
needs a new interpreter, which takes seconds for each trial and a dataset that pickles. And it misses code that looks up
`free` in libc itself, as ctypes does, so that correct code would crash.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import platform
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollcage.capture import handler
from rollcage.records.damage import Guard

_PATH = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_guard_pages.abi3.so")
_NOT_BUILT = (
    "rollcage was installed without a C compiler, so its guard-page allocator is missing. Install gcc, and then "
    "rollcage again with `pip install --force-reinstall --no-deps --no-cache-dir`"
)
_OTHER_ALLOCATOR = re.compile("lib(jemalloc|tcmalloc|mimalloc|tbbmalloc|c_malloc_debug)")
_SANITISER = re.compile(r"lib(clang_rt\.)?(a|hwa|l|m|t)san\b")
_USUAL_MAP_COUNT = 65530
"""This is the default of vm.max_map_count. A higher limit is not used, as each guarded block takes a page of memory."""
_SMALL_BLOCKS_WHEN_QUICK = 2048
"""Only so many small blocks get a page, because code that walks through many is several times slower that way."""
_PYTHON_DOMAINS = (1, 2)  # These are PYMEM_DOMAIN_MEM and PYMEM_DOMAIN_OBJ.
_SET_HANDLER = 304
"""This is the place of PyDataMem_SetHandler in the table of NumPy's C API, which never changes."""
_CAPSULE_NAME = b"mem_handler"


class Unavailable(Exception):
    """Guard pages cannot be used here. The text says why, and what to do about it."""


class _Settings(ctypes.Structure):
    """Mirrors `rollcage_guard_settings` in guard_pages.c, where the fields are described."""

    _fields_ = tuple(
        (name, ctypes.c_size_t) for name in ("pages_left", "pages_kept", "seals", "exact_size", "exact_in_python")
    )


@functools.cache
def _library() -> ctypes.PyDLL | None:
    try:
        return ctypes.PyDLL(_PATH)  # Its functions are short, and Python's allocators may be set only under the GIL.
    except OSError:
        return None


_is_on = False


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


def _preloaded() -> list[str]:
    return os.environ.get("LD_PRELOAD", "").replace(":", " ").split()


def has_other_allocator() -> bool:
    """Return whether this process allocates with something other than glibc's `malloc`, such as jemalloc."""
    # The address of an executable's own `malloc` may be that of a stub, so the names of the files decide.
    names = map(os.path.basename, _preloaded())
    return any(_OTHER_ALLOCATOR.match(name) for name in names)


def preload_without_allocators() -> str:
    """Return a value of LD_PRELOAD with which a new interpreter can have guard pages."""
    return " ".join(path for path in _preloaded() if not _OTHER_ALLOCATOR.match(os.path.basename(path)))


def require(in_new_interpreter: bool = False) -> None:
    """Raise Unavailable if a fork of this process could not have guard pages. This changes nothing."""
    if platform.libc_ver()[0] != "glibc":
        raise Unavailable("guard pages need glibc, which this system does not use")
    if not os.path.exists(_PATH) or not handler.is_built():
        raise Unavailable(_NOT_BUILT)
    if any(_SANITISER.match(os.path.basename(path)) for path in _preloaded()):
        raise Unavailable("guard pages cannot run beside the sanitiser in LD_PRELOAD, which finds overruns itself")
    if has_other_allocator() and not in_new_interpreter:
        raise Unavailable("guard pages cannot watch the allocator in LD_PRELOAD. Run the command without that")


def switch_on(guard: Guard) -> None:
    """Guard every block that this process allocates from now on. Raises Unavailable.

    There is no way back, but a second call changes the settings.
    """
    global _is_on
    require()
    if (library := _library()) is None:
        raise Unavailable(_NOT_BUILT)
    settings = _Settings.in_dll(library, "rollcage_guard_settings")
    settings.pages_left = pages = _spare_mappings() // 2 if not _is_on else settings.pages_left
    settings.pages_kept = max(pages // 4, pages - _SMALL_BLOCKS_WHEN_QUICK if guard.is_quick else 0)
    settings.seals = not guard.is_quick
    settings.exact_size, settings.exact_in_python = guard.exact_size, guard.exact_in_python
    if _is_on:
        return
    if (error := library.rollcage_guard_start()) == errno.ENOSYS:
        raise Unavailable("guard pages work only with glibc on x86-64 and 64-bit ARM")
    if error:
        raise Unavailable(
            f"guard pages have to change a process's own copy of glibc, which was refused ({os.strerror(error)}). "
            "A security policy such as SELinux may forbid that, so try another machine"
        )
    _is_on = True
    handler.settings.explain = _address(library.rollcage_guard_explain)
    python = ctypes.pythonapi
    for domain in _PYTHON_DOMAINS:
        library.rollcage_guard_python(domain, python.PyMem_GetAllocator, python.PyMem_SetAllocator)
    with contextlib.suppress(AttributeError, KeyError, ValueError):  # Then only its cache of small arrays is missed.
        _take_over_numpy(library)


def _spare_mappings() -> int:
    """Return how many mappings the allocator may use. A quarter of those that are free is left to other code."""
    limit, used = _USUAL_MAP_COUNT, 0
    with contextlib.suppress(OSError, ValueError):
        used = Path("/proc/self/maps").read_bytes().count(b"\n")
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
    return max(0, min(limit - used, _USUAL_MAP_COUNT) * 3 // 4)


def _take_over_numpy(library: ctypes.PyDLL) -> None:
    """Have NumPy allocate each array of this thread, in place of using the small blocks that it keeps."""
    core = sys.modules.get("numpy._core._multiarray_umath") or sys.modules["numpy.core._multiarray_umath"]
    pointer, name, thing = ctypes.c_void_p, ctypes.c_char_p, ctypes.py_object
    contents_of = ctypes.PYFUNCTYPE(ctypes.POINTER(pointer), thing, name)(("PyCapsule_GetPointer", ctypes.pythonapi))
    new_capsule = ctypes.PYFUNCTYPE(thing, pointer, name, pointer)(("PyCapsule_New", ctypes.pythonapi))
    set_handler = ctypes.PYFUNCTYPE(thing, thing)(contents_of(core._ARRAY_API, None)[_SET_HANDLER])
    ours = ctypes.addressof(ctypes.c_char.in_dll(library, "rollcage_guard_numpy"))
    set_handler(new_capsule(ours, _CAPSULE_NAME, None))


def checker(all_blocks: bool) -> Callable[[], object]:
    """Return a function to call after each sample, which aborts the process if a write has overrun by a few bytes.

    It checks either all blocks, or only those that were allocated since the last check.
    """
    library = _library()
    assert library is not None and _is_on
    return functools.partial(library.rollcage_guard_check, int(all_blocks))


def checking(read: Callable[[Any], Any], all_blocks: bool) -> Callable[[Any], Any]:
    """Return a function that calls `read`, and then checks as `checker` does."""
    check = checker(all_blocks)

    def read_and_check(key: Any) -> Any:
        try:
            return read(key)
        finally:
            check()

    return read_and_check
