"""Saves a scan's results in the store as it goes, so that an interrupted scan can be continued."""

from __future__ import annotations

import contextlib
import datetime
import fcntl
import os
import time

from rollcage.dataset import labels
from rollcage.machine import stored_profile
from rollcage.records import log, scan
from rollcage.records.files import Unreadable, write_atomically
from rollcage.records.scan import Scan
from rollcage.records.store import Store, default_directory
from rollcage.scanner.failures import CannotScan, ScanUpdate
from rollcage.scanner.plan import Plan
from rollcage.transport import forks

_SAVING = "save the scan's progress (set ROLLCAGE_DIR to a writable folder with free space)"
_REST_PER_SAVE = 20
"""After a save, the next waits this many times as long as that took."""


class ScanProgress:
    """Keeps the record of one scan, and a lock against a second scan of the same plan.

    It continues an unfinished scan of that plan. A finished one is begun anew, as files may have changed.
    """

    def __init__(self, plan: Plan, restart: bool) -> None:
        now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        self.scan = Scan(dataset=labels.described(plan.dataset), time=now, total=plan.total, guard=plan.guard)
        self._store = Store(default_directory())
        self._path = self._store.directory / scan.FOLDER / f"{plan.identity()}.json"
        self._held = contextlib.ExitStack()
        self._last = self._save_due = time.monotonic()
        busy = False
        with log.guarded(_SAVING):
            self._store.create()
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            lock = self._held.enter_context(
                forks.not_inherited(self._path.with_suffix(".lock").open("wb", buffering=0))
            )
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # Any other error means that the filesystem has no locks.
                busy = isinstance(error, BlockingIOError)
        try:
            if busy:
                raise CannotScan(
                    f"{self.scan.dataset} is being scanned already. Wait for that, or set another ROLLCAGE_DIR."
                )
            if not restart and os.path.isfile(self._path):
                self._continue()
        except BaseException:
            self._held.close()
            raise

    def _continue(self) -> None:
        try:
            earlier = scan.load(self._path)
        except Unreadable as error:
            raise CannotScan(f"an earlier scan cannot be continued: {error}. --restart begins anew.") from None
        if earlier and earlier.missing() and earlier.scanned:
            self.scan = earlier
            log.say(f"continuing the scan of {earlier.dataset} after {earlier.scanned:,}. --restart begins anew.")

    def add(self, update: ScanUpdate) -> None:
        now = time.monotonic()
        self.scan.add(update.part)
        self.scan.take_back(update.taken_back)
        self.scan.seconds, self._last = self.scan.seconds + now - self._last, now
        # The scan is saved before its incidents, or one that is killed between the two would store them again.
        if now >= self._save_due or any(incident.bad_samples for incident in update.incidents):
            self._save()
        with log.guarded(_SAVING):
            for incident in update.incidents:
                self._store.save(stored_profile.with_reference(incident))

    def _save(self) -> None:
        began = time.monotonic()
        with log.guarded(_SAVING):
            write_atomically(self._path, scan.encode(self.scan))
        self._save_due = began + max(1.0, (time.monotonic() - began) * _REST_PER_SAVE)

    def close(self) -> None:
        with self._held:
            if self.scan.scanned:
                self._save()
