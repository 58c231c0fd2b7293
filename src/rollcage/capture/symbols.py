"""Looks up function names in the symbol tables of a 64-bit ELF file.

pyelftools takes over a minute on libtorch's half a million symbols, and pystack needs ptrace and misnames
the caller of `abort()`. One pass over the raw table takes a tenth of a second.
"""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import functools
import itertools
import os
import struct
from collections.abc import Collection

_PT_LOAD, _SHT_SYMTAB, _SHT_DYNSYM = 1, 2, 11
_LONGEST_NAME = 4096
_SYMBOL = struct.Struct("=IB3xQQ")
_PIECE = 4096 * _SYMBOL.size
"""A table is read in pieces of this size. libtorch's has over 10 MB, which the training process's heap would keep."""
_FUNCTION_TYPES = (2, 10)  # These are STT_FUNC and STT_GNU_IFUNC.

_known: dict[tuple[str, int], str | None] = {}


def functions_at(path: str, offsets: Collection[int]) -> dict[int, str | None]:
    """Return, for each offset into the file, the name of the function whose code lies there."""
    if wanted := {offset for offset in offsets if (path, offset) not in _known}:
        found = {}
        with contextlib.suppress(OSError, ValueError, IndexError, OverflowError, MemoryError, struct.error):
            found = _search(path, wanted) if os.path.isfile(path) else {}
        _known.update({(path, offset): found.get(offset) for offset in wanted})
    return {offset: _known[path, offset] for offset in offsets}


def _search(path: str, offsets: set[int]) -> dict[int, str]:
    # The file is not mapped, because then a truncated file or a failing mount would kill this process with SIGBUS.
    with open(path, "rb", buffering=0) as file:
        end = os.path.getsize(path)

        def read(start: int, size: int) -> bytes:
            return os.pread(file.fileno(), max(0, min(size, end - start)), start)

        def unpack(layout: str, start: int) -> tuple[int, ...]:
            return struct.unpack(layout, read(start, struct.calcsize(layout)))

        if read(0, 5) != b"\x7fELF\x02":
            return {}
        programs_at, sections_at = unpack("=QQ", 32)
        program_size, programs, section_size, count = unpack("=4H", 54)
        wanted = {}
        for number in range(programs):
            kind, _, start, address, _, size = unpack("=IIQQQQ", programs_at + number * program_size)
            if kind == _PT_LOAD:
                wanted.update({address + offset - start: offset for offset in offsets if 0 <= offset - start < size})
        addresses = sorted(wanted)
        sections = [unpack("=4xI16xQQI", sections_at + n * section_size) for n in range(count)]
        found = {}
        # The exported names are read last and so take precedence, because they are the aliases that people know.
        for kind, start, size, link in sorted(sections):
            if kind not in (_SHT_SYMTAB, _SHT_DYNSYM) or not addresses:
                continue
            stop = min(start + size, end)
            pieces = (read(at, min(_PIECE, stop - at)) for at in range(start, stop, _PIECE))
            for name_at, info, value, length in itertools.chain.from_iterable(map(_SYMBOL.iter_unpack, pieces)):
                if value > addresses[-1] or value + length <= addresses[0] or info & 15 not in _FUNCTION_TYPES:
                    continue
                for address in addresses[bisect.bisect_left(addresses, value) :]:
                    if address >= value + length:
                        break
                    found[wanted[address]] = read(sections[link][1] + name_at, _LONGEST_NAME).partition(b"\0")[0]
    return {offset: _demangled(name) for offset, name in found.items()}


@functools.cache
def _demangler() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return None
    library.__cxa_demangle.restype = ctypes.c_void_p
    return library


def _demangled(name: bytes) -> str:
    library = _demangler() if name.startswith(b"_Z") else None
    if library is not None and (text := library.__cxa_demangle(name, None, None, None)):
        name = ctypes.string_at(text)
        library.free(ctypes.c_void_p(text))
    return name.decode(errors="replace")[:400]
