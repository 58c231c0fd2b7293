"""Records with memray which code allocates the memory that this process does not free."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollcage.capture import native, stacks
from rollcage.capture.report import Report
from rollcage.records.incident import Frame

_NATIVE_FRAME = re.compile(rb"^NATIVE_\w+ ip=0x([0-9a-f]+) index=(\d+)$", re.MULTILINE)
_MOST_FRAMES = 40
_MOST_NATIVE_STACKS = 16
_PARSE_SECONDS = 60


@dataclasses.dataclass(frozen=True)
class Kept:
    """Describes the blocks from one stack that were not freed. The stacks have the innermost frame first."""

    size: int
    count: int
    is_python: bool
    """This is true if the blocks came from Python's allocator for objects."""
    python_stack: list[Frame]
    native_stack: list[Frame]
    """Only the largest entries have this."""


@contextlib.contextmanager
def recording() -> Iterator[list[Kept]]:
    """Yield a list that gets, when the block ends, what was allocated in it and kept. Raises ImportError."""
    import memray

    kept: list[Kept] = []
    # The file has no name, so that none is left behind if the process is killed.
    with tempfile.TemporaryFile() as file:
        path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        with memray.Tracker(
            destination=memray.FileDestination(path, overwrite=True, compress_on_exit=False),
            native_traces=True,
            trace_python_allocators=True,
            file_format=memray.FileFormat.AGGREGATED_ALLOCATIONS,
        ):
            yield kept
            # The interpreter's cache of attributes keeps a name from each lookup, which would pass for a leak.
            getattr(sys, "_clear_internal_caches" if sys.version_info >= (3, 13) else "_clear_type_cache")()
            gc.collect()
        records = sorted(memray.FileReader(path).get_leaked_allocation_records(), key=lambda record: -record.size)
        native_stacks = _native_stacks(path, records[:_MOST_NATIVE_STACKS])
        for record in records:
            python = [stacks.frame(file, line, function) for function, file, line in record.stack_trace()]
            is_python = memray.AllocatorType(record.allocator).name.startswith("PYMALLOC")
            kept.append(Kept(record.size, record.n_allocations, is_python, python, next(native_stacks, [])))


def _native_stacks(path: str, records: list[Any]) -> Iterator[list[Frame]]:
    """Yield each record's native frames, each with its library.

    memray's API names functions but not libraries, so the addresses are taken from its listing of the file. There each
    frame has the number of its caller, counted from 1.
    """
    code = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; import memray; memray.dump_all_records({path!r})"
    command = [sys.executable, "-c", code]  # memray can write that listing only to standard output.
    listing = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PARSE_SECONDS).stdout
    tree = [(int(address, 16), int(caller)) for address, caller in _NATIVE_FRAME.findall(listing)]
    maps = Report(b"\n@@rollcage maps\n" + Path("/proc/self/maps").read_bytes())
    for record in records:
        addresses: list[int] = []
        number = record.native_stack_id
        while 0 < number <= len(tree) and len(addresses) < _MOST_FRAMES:
            address, number = tree[number - 1]
            addresses.append(address)
        yield native.callers(maps, addresses)
