"""Runs inside a trial of a worker that grows, and finds out by experiment what holds the memory.

A container is named only if taking its new entries out gives most of the growth back. A library is named only if the
blocks that it has not freed account for most of the growth, and no Python objects pile up that could own them.
"""

from __future__ import annotations

import collections
import dataclasses
import gc
import itertools
import os
import sys
import threading
import time
from collections.abc import Generator, Iterator
from types import FrameType
from typing import Any, NamedTuple

from rollcage.capture import allocations, containers, native, packages, resources, stacks
from rollcage.capture.allocations import Kept
from rollcage.capture.containers import Container
from rollcage.records.incident import Frame
from rollcage.records.messages import PACKAGE, PASS_ON_CALLS, is_users
from rollcage.records.protocol import WorkerConfig

_LEAST_GROWTH = 256 << 10
_MOST_CANDIDATES = 30
_ROOM_FOR_LIBRARIES = 256 << 20
"""Where a worker died at a small size, a search through the libraries' modules could get the trial killed too."""
_OBJECT_BYTES = 40
"""A small Python object is taken to have this size. Few of their pages go back to the system when they are freed."""
_ADDITIONS_TO_SEE = 5
_ALLOCATE_FOR_OTHERS = ("_multiarray_umath", "libc10", "libtorch")
"""These allocate arrays and tensors, which stay because other code holds them."""
_PASS_ON_CALLS = (*PASS_ON_CALLS, "_memray", "_cffi")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Leak:
    """Says what holds the memory by which a worker grows. Whatever could not be shown is left empty."""

    grown: int = 0
    """The trial grew by so many bytes while it was watched."""
    explained: int = 0
    """The container, the libraries or the line account for so many of those."""
    container: str | None = None
    entries: int = 0
    line: Frame | None = None
    """This line of the user's adds to the container or, without one, leads to the allocation."""
    native_stack: list[Frame] = dataclasses.field(default_factory=list)
    """These are the frames of the libraries that allocate and do not free, innermost first."""
    package: str | None = None
    """This is the package of the outermost of those."""
    missing: str | None = None
    """If the search could not be finished, these sentences say why."""


class _Use(NamedTuple):
    resident: int
    mapped: int
    objects: int


def _use() -> _Use:
    """Measure what this process holds, once all that is garbage has been given back."""
    gc.collect()
    resources.give_back_free_memory()
    return _Use(resources.anonymous_bytes(), _mapped(), sys.getallocatedblocks())


def _mapped() -> int:
    return resources.mapped_bytes()["address_space_bytes"]


@dataclasses.dataclass(frozen=True)
class LeakWatcher:
    """Serves as a `Trial.watcher`. Half of each limit is spent waiting for caches with a bound to fill."""

    tasks: int
    most_growth: float
    seconds: float
    counts_mapped: bool
    """If this is true, what counts is the address space, and not the memory that was touched."""

    def __call__(self, config: WorkerConfig) -> Iterator[Leak | None]:
        first = _use()
        earlier_tasks = yield from self._let_grow(1 / 2)
        roots = {"dataset": config.dataset, "collate_fn": config.collate_fn}
        found = containers.find(roots, in_libraries=self.most_growth >= _ROOM_FOR_LIBRARIES)
        before = _use()
        tasks = yield from self._let_grow(1 / 4)
        after = _use()
        mapped = after.mapped - before.mapped
        if (grown := mapped if self.counts_mapped else after.resident - before.resident) < _LEAST_GROWTH:
            return
        # A buffer that is filled and emptied in turn grows far faster within one turn than it does over many.
        in_all = after.mapped - first.mapped if self.counts_mapped else after.resident - first.resident
        if grown / tasks > 2.5 * in_all / (earlier_tasks + tasks):
            return
        gains = {name: gain for name, group in found.items() if (gain := sum(one.gained() for one in group))}
        growing = {name: found[name] for name in sorted(gains, key=lambda name: -gains[name])[:_MOST_CANDIDATES]}
        for name, group in growing.items():
            if (freed := self._freed_by_dropping(group)) >= grown / 2:
                leak = Leak(grown=grown, explained=min(freed, grown), container=name, entries=gains[name])
                yield leak  # The dataset may not survive having lost its entries.
                line = yield from _line_that_adds(group, tasks)
                yield dataclasses.replace(leak, line=line)
                return
        # Otherwise memory that was allocated long ago is being filled, and memray would show only innocent code.
        if mapped >= grown / 2:
            yield from _look_into_allocations(list(itertools.chain(*growing.values())), tasks, grown)

    def _let_grow(self, share: float) -> Generator[None, None, int]:
        """Let tasks be done until that share of any limit is used, and return how many they were."""
        held = _mapped if self.counts_mapped else resources.anonymous_bytes
        most, deadline = held() + self.most_growth * share, time.monotonic() + self.seconds * share
        done = 0
        while not done or (done < int(self.tasks * share) and held() < most and time.monotonic() < deadline):
            yield None
            done += 1
        return done

    def _freed_by_dropping(self, group: list[Container]) -> int:
        share = min(one.share_of_gained() for one in group if one.gained()) if any(map(Container.gained, group)) else 0
        before = _use()
        for container in group:
            container.drop_gained()
        resident, mapped, objects = (was - now for was, now in zip(before, _use(), strict=True))
        return int(share * max(resident, mapped * self.counts_mapped, objects * _OBJECT_BYTES))


def _line_that_adds(group: list[Container], tasks: int) -> Generator[None, None, Frame | None]:
    """Follow the user's code line by line, and return the line during which the containers most often gain entries."""
    for container in group:
        container.mark()
    additions: collections.Counter[tuple[str, int, str]] = collections.Counter()
    gained, last = 0, None

    def trace(frame: FrameType, event: str, _: object) -> Any:
        nonlocal gained, last
        if not _is_users(frame) or additions.total() >= _ADDITIONS_TO_SEE:
            return None
        if (now := sum(container.gained() for container in group)) > gained and last is not None:
            additions[last] += 1
        # After a return, what happens next belongs to the line that made the call.
        running: FrameType | None = frame.f_back if event == "return" else frame
        while running is not None and not _is_users(running) and not _is_ours(running):
            running = running.f_back
        gained, last = now, None
        if running is not None and _is_users(running):
            last = running.f_code.co_filename, running.f_lineno, running.f_code.co_name
        return trace

    sys.settrace(trace)
    try:
        for _ in range(tasks):
            yield None
            if additions:
                break
    finally:
        sys.settrace(None)
    # Another thread may add entries while this one is at any line.
    return stacks.frame(*additions.most_common(1)[0][0]) if additions and threading.active_count() == 1 else None


def _is_users(frame: FrameType) -> bool:
    return is_users(Frame("", frame.f_code.co_filename))


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(PACKAGE)


def _look_into_allocations(growing: list[Container], tasks: int, grown: int) -> Iterator[Leak | None]:
    """Record the allocations of as many tasks as made the process grow by that much, and say whose they are."""
    for container in growing:
        container.mark()
    try:
        with allocations.recording() as kept:
            yield from itertools.repeat(None, tasks)
            for container in growing:  # These have been shown to hold little, so their objects own no large blocks.
                container.drop_gained()
    except ImportError as error:
        yield Leak(
            missing="No Python container was found to hold it. Native libraries were not looked into: "
            f"memray could not be imported ({error}). Install it with `pip install memray`."
        )
        return
    by_line: dict[Frame | None, list[Kept]] = collections.defaultdict(list)
    for one in kept:
        by_line[_users_line(one)].append(one)
    line, theirs = max(by_line.items(), key=lambda item: _size(item[1]), default=(None, []))
    if not _accounts_for(theirs, kept, grown):
        return
    leak = Leak(grown=grown, explained=min(_size(theirs), grown), line=line)
    stack = _library_frames(theirs[0])
    theirs = [one for one in theirs if _modules(_library_frames(one)) == _modules(stack) and not one.is_python]
    count = sum(one.count for one in theirs)
    # One block for each sample or so is a leak. A single block that grows belongs to whichever object asks for that.
    has_owners = any(one.is_python and _users_line(one) and one.count >= max(2, min(count, tasks) // 4) for one in kept)
    names = [os.path.basename(module) for module in _modules(stack)]
    is_for_others = not names or names[0].startswith(_ALLOCATE_FOR_OTHERS)
    if count >= 3 and _accounts_for(theirs, kept, grown) and not has_owners and not is_for_others:
        leak = dataclasses.replace(leak, native_stack=stack, package=packages.package_of(_modules(stack)[-1]))
    yield leak


def _size(kept: list[Kept]) -> int:
    return sum(one.size for one in kept)


def _accounts_for(some: list[Kept], kept: list[Kept], grown: int) -> bool:
    """Return whether these blocks make up most of the growth, even if all the others were leaks too.

    A cache that is full keeps new blocks as well, while it frees old ones that were never recorded.
    """
    return _size(some) >= grown / 2 and _size(kept) - _size(some) <= min(grown, _size(some)) / 3


def _users_line(kept: Kept) -> Frame | None:
    own = itertools.takewhile(lambda frame: not (frame.file or "").startswith(PACKAGE), kept.python_stack)
    return next(filter(is_users, own), None)


def _library_frames(kept: Kept) -> list[Frame]:
    """Return the native frames between the allocator and the Python code that led to it."""
    frames = itertools.takewhile(lambda frame: not native.is_interpreter(frame), kept.native_stack)
    own = (frame for frame in frames if frame.module and not native.is_runtime(frame))
    return [frame for frame in own if not os.path.basename(frame.module or "").startswith(_PASS_ON_CALLS)]


def _modules(stack: list[Frame]) -> list[str]:
    return list(dict.fromkeys(frame.module or "" for frame in stack))
