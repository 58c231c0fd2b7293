"""Hooks into torch's own DataLoader class.

Under `install()` and `rollcage run` they give every loader our iterator. Without those they do so only
for a loader that a library has rebuilt from one of ours, as Accelerate and Ray Train do.

This module is imported as torch's own import ends, and on any platform, so it leaves the rest of the
package until it is needed.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any

from rollcage import _libraries, _torch
from rollcage.loader import fallback
from rollcage.loader.record import LoaderRecord, callers_line
from rollcage.records import events, log, messages, settings
from rollcage.records.incident import Frame
from rollcage.records.policy import Policy


@dataclass
class _Known:
    """What is known of a loader of torch's. It is kept outside, so that the loader's pickle needs no rollcage."""

    record: LoaderRecord
    policy: Policy | None = None
    adopted: bool = False
    """Whether it is one of our loaders, or was rebuilt from one."""


_known: dict[int, _Known] = {}
_hooked = False
_every_loader = False


def hook_torch(every_loader: bool = False) -> None:
    global _hooked, _every_loader
    _every_loader |= every_loader
    # The warning is given now, because without the hooks nothing would give it for one of torch's own loaders.
    if every_loader and fallback.applies():
        events.tell("fallback", reason=fallback.reason())
    elif not _hooked and not fallback.reason():
        _hooked = True
        _torch.hook_loaders(_on_built, _choose_iterator, _on_iterator, _on_torch_worker)
        _torch.hook_subclasses(_libraries.defines, _choose_for_library)


def _known_of(loader: Any) -> _Known | None:
    if isinstance(record := vars(loader).get("_rollcage"), LoaderRecord):
        return _Known(record, loader.policy, adopted=True)
    return _known.get(id(loader))


def _remember(loader: Any, known: _Known) -> _Known:
    _known[id(loader)] = known
    weakref.finalize(loader, _known.pop, id(loader), None).atexit = False
    return known


def _protects(known: _Known | None) -> bool:
    return bool(known and known.adopted) or (_every_loader and not settings.of_job().watch_only)


@_torch.uncompiled
def _on_built(loader: Any) -> None:
    if id(loader) in _known or _is_ours(type(loader)):
        return
    with log.guarded("look at a new DataLoader"):
        original = _rebuilt_from(loader)
        if original is None and not _every_loader:
            return
        known = _remember(loader, original or _Known(LoaderRecord(callers_line())))
        if _never_calls_torchs_iterator(type(loader)):
            _leave_alone(loader, known)


def _is_ours(kind: type) -> bool:
    return any(base.__module__ == "rollcage.loader.dataloader" for base in kind.__mro__)


def _rebuilt_from(loader: Any) -> _Known | None:
    """Return what is known of our loader over the same dataset, if the library that builds `loader` holds one."""
    datasets = {id(loader.dataset), id(getattr(loader.dataset, "__dict__", {}).get("dataset"))}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not messages.is_users(Frame("", frame.f_code.co_filename)):
        # Accelerate may give the new loader a shard of the dataset, but holds no other loader than the one it rebuilds.
        is_accelerates = frame.f_globals.get("__name__") == "accelerate.data_loader"
        for value in list(frame.f_locals.values()):
            # Going by the real type runs none of the value's code. Accelerate's wrapper holds the loader.
            if type(value).__module__ == "accelerate.data_loader":
                value = getattr(value, "__dict__", {}).get("base_dataloader")
            if value is not loader and issubclass(type(value), _torch.StockLoader):
                known = _known_of(value)
                if known is not None and known.adopted and (is_accelerates or id(value.dataset) in datasets):
                    return known
        frame = frame.f_back
    return None


def _never_calls_torchs_iterator(kind: type) -> bool:
    for name in ("__iter__", "_get_iterator"):
        method = getattr(kind, name)
        if method is not getattr(_torch.StockLoader, name) and hasattr(method, "__code__"):
            return not {"super", "__iter__", "_get_iterator", "iter"} & set(method.__code__.co_names)
    return False


@_torch.uncompiled
def _choose_iterator(loader: Any) -> Any:
    known = _known_of(loader)
    if not _protects(known) or fallback.applies(loader):
        return None
    known = known or _remember(loader, _Known(LoaderRecord(callers_line())))
    return make_iterator(loader, known.policy, known.record)


@_torch.uncompiled
def _choose_for_library(loader: Any) -> Any:
    """Return our iterator for a library's loader that makes its own, or None if ours cannot take that one's place."""
    if not _protects(_known_of(loader)) or fallback.applies(loader):
        return None
    if (why_left_alone := _libraries.function_for(loader, "why_left_alone")) is None:
        log.first_time(_topic(loader))  # The warning about the library's version has said it.
        return None
    if (why := why_left_alone(loader)) is not None:
        _say_left_alone(loader, why)
        return None
    return _choose_iterator(loader)


@_torch.uncompiled
def make_iterator(loader: Any, policy: Policy | None, record: LoaderRecord) -> Any:
    from rollcage.loader.in_process import InProcessIterator
    from rollcage.loader.iterator import MultiprocessIterator

    choose = _libraries.function_for(loader, "iterator_class")
    kind = (choose and choose(loader)) or (MultiprocessIterator if loader.num_workers else InProcessIterator)
    if loader.num_workers:
        loader.check_worker_number_rationality()
    return kind(loader, settings.effective_policy(policy), record)


@_torch.uncompiled
def _on_iterator(iterator: Any, loader: Any) -> None:
    if not type(iterator).__module__.startswith("rollcage."):
        with log.guarded("watch a DataLoader"):
            if (known := _known_of(loader)) is not None or _every_loader:
                _leave_alone(loader, known or _Known(LoaderRecord(callers_line())))


def _leave_alone(loader: Any, known: _Known) -> None:
    from rollcage.capture import context
    from rollcage.loader.epoch import report_loader

    rank = _torch.rank()
    context.watch_this_process(rank=rank, loader=known.record.describe(loader.dataset))
    report_loader(rank)
    if _protects(known) and not fallback.reason(loader):
        _say_left_alone(loader, "has an iterator of its own")


def _say_left_alone(loader: Any, why: str) -> None:
    if not _torch.rank():
        text = f"{type(loader).__name__} {why}, so it is left alone: a crash in it is reported, but not survived."
        log.say_once(_topic(loader), text)


def _topic(loader: Any) -> str:
    return f"own iterator of {type(loader).__name__}"


def _on_torch_worker(worker_id: int | None) -> None:
    """Arm one of torch's own workers again, because torch has just replaced its signal handlers."""
    from rollcage.capture import context, handler

    with contextlib.suppress(Exception):
        if _every_loader:
            handler.settings.loading_thread = handler.settings.worker = 0
            context.watch_this_process(worker=worker_id)
