"""Our hooks in torch's own DataLoader class.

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

from rollcage import _torch
from rollcage.loader import fallback
from rollcage.loader.record import LoaderRecord, callers_line
from rollcage.records import events, log, messages, settings
from rollcage.records.incident import Frame
from rollcage.records.policy import Policy


@dataclass
class _Record:
    """Kept beside a stock loader, not in it, so that one pickled under rollcage still loads without."""

    ledger: LoaderRecord
    policy: Policy | None = None
    adopted: bool = False


_records: dict[int, _Record] = {}
_hooked = False
_every_loader = False


def hook_torch(every_loader: bool = False) -> None:
    global _hooked, _every_loader
    _every_loader |= every_loader
    # With no hooks, nothing would come to warn for a stock loader.
    if every_loader and fallback.applies():
        events.tell("fallback", reason=fallback.reason())
    elif not _hooked and not fallback.reason():
        _hooked = True
        _torch.hook_loaders(_on_built, _choose_iterator, _on_iterator, _on_torch_worker)


def _record_of(loader: Any) -> _Record | None:
    if isinstance(ledger := vars(loader).get("_rollcage"), LoaderRecord):
        return _Record(ledger, loader.policy, adopted=True)
    return _records.get(id(loader))


def _remember(loader: Any, record: _Record) -> _Record:
    _records[id(loader)] = record
    weakref.finalize(loader, _records.pop, id(loader), None).atexit = False
    return record


def _protects(record: _Record | None) -> bool:
    return bool(record and record.adopted) or (_every_loader and not settings.of_job().watch_only)


@_torch.uncompiled
def _on_built(loader: Any) -> None:
    if id(loader) in _records or _is_ours(type(loader)):
        return
    with log.guarded("look at a new DataLoader"):
        original = _rebuilt_from(loader)
        if original is None and not _every_loader:
            return
        record = _remember(loader, original or _Record(LoaderRecord(callers_line())))
        if _never_calls_torchs_iterator(type(loader)):
            _leave_alone(loader, record)


def _is_ours(kind: type) -> bool:
    return any(base.__module__ == "rollcage.loader.dataloader" for base in kind.__mro__)


def _rebuilt_from(loader: Any) -> _Record | None:
    """The record of a loader over the same dataset that the library now building `loader` has in hand."""
    datasets = {id(loader.dataset), id(getattr(loader.dataset, "__dict__", {}).get("dataset"))}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not messages.is_users(Frame("", frame.f_code.co_filename)):
        for value in list(frame.f_locals.values()):
            # By the real type, which runs none of the value's code. Accelerate's wrapper holds the loader.
            if type(value).__module__ == "accelerate.data_loader":
                value = getattr(value, "__dict__", {}).get("base_dataloader")
            if value is not loader and issubclass(type(value), _torch.StockLoader):
                record = _record_of(value)
                if record is not None and record.adopted and id(value.dataset) in datasets:
                    return record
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
    record = _record_of(loader)
    if not _protects(record) or fallback.applies(loader):
        return None
    record = record or _remember(loader, _Record(LoaderRecord(callers_line())))
    return make_iterator(loader, record.policy, record.ledger)


@_torch.uncompiled
def make_iterator(loader: Any, policy: Policy | None, ledger: LoaderRecord) -> Any:
    from rollcage.loader.in_process import InProcessIterator
    from rollcage.loader.iterator import MultiprocessIterator

    if loader.num_workers == 0:
        return InProcessIterator(loader, settings.effective_policy(policy), ledger)
    loader.check_worker_number_rationality()
    return MultiprocessIterator(loader, settings.effective_policy(policy), ledger)


@_torch.uncompiled
def _on_iterator(iterator: Any, loader: Any) -> None:
    if not type(iterator).__module__.startswith("rollcage."):
        with log.guarded("watch a DataLoader"):
            if (record := _record_of(loader)) is not None or _every_loader:
                _leave_alone(loader, record or _Record(LoaderRecord(callers_line())))


def _leave_alone(loader: Any, record: _Record) -> None:
    from rollcage.capture import context
    from rollcage.loader.epoch_start import report_loader

    rank = _torch.rank()
    context.watch_this_process(rank=rank, loader=record.ledger.describe(loader.dataset))
    report_loader(rank)
    if _protects(record) and not rank and not fallback.reason(loader):
        name = type(loader).__name__
        text = f"{name} has an iterator of its own, so it is left alone: a crash in it is reported, but not survived."
        log.say_once(f"own iterator of {name}", text)


def _on_torch_worker(worker_id: int | None) -> None:
    """torch has just replaced the handlers of one of its own workers."""
    from rollcage.capture import context, handler

    with contextlib.suppress(Exception):
        if _every_loader:
            handler.settings.loading_thread = handler.settings.worker = 0
            context.watch_this_process(worker=worker_id)
