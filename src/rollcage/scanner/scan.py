"""Defines `rollcage.scan`, which checks its arguments, runs the scan here or on Ray, and writes the quarantine."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

import msgspec

from rollcage.dataset.target import TargetError, resolve
from rollcage.machine import cgroups
from rollcage.records import log, quarantine, scan_messages, words
from rollcage.records.policy import Policy
from rollcage.records.scan import Scan, ScanResult

_LINE_SECONDS = 10.0


def scan(
    target: Any,
    *,
    workers: int | None = None,
    limit: int | None = None,
    out: str | os.PathLike[str] | None = None,
    ray: str | None = None,
    hang_timeout: float | Literal["auto"] | None = "auto",
    start_method: Literal["fork", "spawn", "forkserver", "auto"] | None = None,
    restart: bool = False,
    guard: bool = False,
) -> ScanResult:
    """Load every sample in isolated workers, and report those that crash, hang or raise.

    Progress is saved, so after an interruption the same call continues.

    Args:
        target: A dataset; a loader, whose `collate_fn` is then run too; a function that returns one; or a name
            such as "train.py:make_loader".
        workers: How many processes. The default is every core that this one may use, or that the cluster has.
        limit: Scan only the first so many samples.
        out: Where to write the quarantine file, for `Policy.quarantine`.
        ray: The address of a Ray cluster to run on, or "local" for a private one.
        hang_timeout: As in Policy.
        start_method: As in Policy, except that "auto" means the same as None.
        restart: Begin anew, though an earlier scan is unfinished.
        guard: Also report the samples that make native code write out of bounds without crashing.

    Raises:
        ValueError: The target or an argument cannot be used.
        RuntimeError: Every sample fails, the workers cannot be run, or `guard` cannot be used here.
    """
    options = {"hang_timeout": hang_timeout, "start_method": start_method, "restart": restart, "guard": guard}
    found = run(target, workers=workers, limit=limit, out=out, ray=ray, on_progress=LogLines(), **options)  # type: ignore[arg-type]
    return scan_messages.result(found)


class Pace:
    """Describes the rate and the time left, counting only the samples that this run has scanned."""

    def __init__(self) -> None:
        self._start: tuple[float, int] | None = None

    def __call__(self, found: Scan) -> str:
        now, scanned = time.monotonic(), found.scanned
        began, before = self._start = self._start or (now, scanned)
        rate = (scanned - before) / max(now - began, 1e-3)
        parts = [f"{rate:,.{0 if rate >= 10 else 1}f} a second", f"{len(found.findings):,} bad"]
        if rate and found.total is not None:
            minutes, seconds = divmod(math.ceil((found.total - scanned) / rate), 60)
            parts.append(f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left")
        return ", ".join(parts)


class LogLines:
    """Logs a line on the scan's progress now and then."""

    def __init__(self) -> None:
        self._pace, self._due = Pace(), time.monotonic() + _LINE_SECONDS / 5

    def __call__(self, found: Scan) -> None:
        pace = self._pace(found)
        if (now := time.monotonic()) >= self._due:
            self._due = now + max(_LINE_SECONDS, found.seconds / 60)
            log.say(f"scanned {found.scanned:,}{'' if found.total is None else f' of {found.total:,}'}: {pace}")


def run(
    target: Any,
    *,
    workers: int | None,
    limit: int | None,
    out: str | os.PathLike[str] | None,
    ray: str | None,
    hang_timeout: Any,
    start_method: Any,
    restart: bool,
    guard: bool,
    on_progress: Callable[[Scan], None],
) -> Scan:
    """Run a scan with the arguments of `scan`, and call `on_progress` several times a second."""
    if sys.platform != "linux":
        raise TargetError("scan needs Linux.")
    from rollcage.dataset import random_state
    from rollcage.scanner import cluster
    from rollcage.scanner.failures import require_guard_pages
    from rollcage.scanner.local import LocalScan
    from rollcage.scanner.plan import plan_for
    from rollcage.scanner.progress import ScanProgress

    _check(workers, limit, out, hang_timeout, start_method)
    if guard and ray is None:  # Building the dataset may take long, so this is checked first.
        require_guard_pages()
    options = limit, hang_timeout, start_method, bool(guard)
    with random_state.kept():
        plan = plan_for(resolve(target), *options)
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(contextlib.closing(ScanProgress(plan, restart)))
        if ray is None:
            local_scan = stack.enter_context(contextlib.closing(LocalScan(plan, workers or cgroups.usable_cores())))
            local_scan.classifier.records.continue_from(progress.scan)
            updates = local_scan.run(progress.scan.missing())
        else:
            updates = cluster.run(plan, progress.scan.missing(), ray, workers, target, options)
        for update in stack.enter_context(contextlib.closing(updates)):  # type: ignore[type-var]
            with _uninterrupted():
                progress.add(update)
            on_progress(progress.scan)
    found = progress.scan
    if out is not None:
        _write(out, found)
    # The result has the sampler's own keys, whereas the store has only their text.
    real = [msgspec.structs.replace(one, key=plan.key_at(one.position)) for one in found.findings]
    return msgspec.structs.replace(found, findings=real)


def _check(workers: object, limit: object, out: Any, hang_timeout: Any, start_method: Any) -> None:
    for name, value in (("workers", workers), ("limit", limit)):
        if value is not None and (type(value) is not int or value < 1):
            raise TargetError(f"{name} must be a whole number, 1 or more; got {value!r}")
    try:
        Policy(hang_timeout=hang_timeout, start_method=start_method)
    except ValueError as error:
        raise TargetError(str(error).removeprefix("Policy: ")) from None
    if out is None:
        return
    # The path is checked now, so that a long scan does not fail at its end.
    if os.path.isdir(out) or not os.access(os.path.dirname(os.path.abspath(out)), os.W_OK):
        raise TargetError(f"cannot write {out}: it must be a file in a writable folder that exists.")
    if os.path.isfile(out):
        ours = False
        with contextlib.suppress(quarantine.Invalid):  # A bare list of indices may be some other file of the user's.
            ours = all(entry.dataset for entry in quarantine.read(os.fspath(out)))
        if not ours:
            raise TargetError(f"{out} exists, and is no quarantine file. Give another name, or remove it.")


def _write(out: str | os.PathLike[str], found: Scan) -> None:
    findings = sorted(found.findings, key=lambda sample: sample.position)
    try:
        count = quarantine.write(out, (quarantine.Entry(*one.entry) for one in findings if one.entry))
    except OSError as error:
        raise TargetError(
            f"cannot write {out}: {error.strerror}. `rollcage show --quarantine FILE` has the findings."
        ) from None
    entries = words.counted(count, "entry", "entries")
    log.say(f"wrote {entries} to {out}. Train with `rollcage run --quarantine {out}` or Policy(quarantine=...).")


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C until the end of the block, so that positions are never saved as done without their results."""
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    caught: list[tuple[Any, ...]] = []
    handler: Any = signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    for arguments in caught[:1]:
        handler(*arguments)
