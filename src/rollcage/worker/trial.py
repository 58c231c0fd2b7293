"""Runs a trial inside its own process. The status page shows which task it has reached, counted from 1."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import pickle
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from rollcage import _torch
from rollcage.capture import guard_pages, handler, resources
from rollcage.dataset import pickling, sample_names
from rollcage.records import protocol
from rollcage.records.protocol import UNCHANGED, Descriptors, ResourceUse, Start, Trial, WorkerConfig
from rollcage.records.streams import StreamLog
from rollcage.transport.arena import Arena
from rollcage.transport.encoding import Packer
from rollcage.transport.tasks import keys_in, seed_in, with_keys
from rollcage.worker import exceptions, new_interpreter, parent_death, status_page
from rollcage.worker.fetch import Exhausted, Fetcher
from rollcage.worker.record_trials import RecordFeeder
from rollcage.worker.replies import ReplyWriter
from rollcage.worker.status_page import COLLATE, FETCH, INIT, SERIAL, STAGE, STOP, Stopped, show_progress

_MOST_CHECKSUMS = 100_000


@dataclasses.dataclass
class TrialRun:
    """Loads the tasks of one trial, discards the batches, and replies with the exception if there was one."""

    trial: Trial
    config: WorkerConfig
    fetcher: Fetcher
    arena: Arena
    status: memoryview
    replies: ReplyWriter
    _checksums_sent: int = 0
    _check_blocks: Callable[[], object] | None = None

    def run(self, start: Start, descriptors: Descriptors) -> None:
        # On Ctrl-C the training process sets STOP, which ends the trial between two samples.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        trial, failure = self.trial, None
        try:
            if trial.call is not None:
                os.set_inheritable(descriptors.channel, True)  # The call may start another program by exec.
                os.set_inheritable(descriptors.parent_pipe, True)
                self._note("answers", trial.call(self.config))
            elif trial.start_mode in ("clean", "configured"):
                start = dataclasses.replace(start, job=dataclasses.replace(trial, start_mode="usual"))
                new_interpreter.exec_new(self.config, start, descriptors, trial.start_mode)
            else:
                self._start_guarding(descriptors)
                status_page.end_boot(descriptors.status_page)
                self._feed_records() if trial.records else self._load_all()
        except (pickling.NotPortable, guard_pages.Unavailable) as error:
            self._note("set_up_errors", str(error))
        except Exception as error:
            failure = self.fetcher.failure_of(error)
            if trial.records:
                failure = self.fetcher.steps.with_record(failure)
        self.replies.send(protocol.LOADED, 1, failure)

    def _start_guarding(self, descriptors: Descriptors) -> None:
        if (guard := self.trial.guard or self.config.guard) is not None:
            guard_pages.switch_on(guard)
            self._check_blocks = guard_pages.checker(all_blocks=True)
        if self.trial.guard is not None:
            handler.report_in_trial(descriptors.status_page)

    def _note(self, name: str, entry: object) -> None:
        """Add an entry to the list of that name in the trial's Outcome."""
        self.replies.send(protocol.NOTE, body=(name, entry))

    def _feed_records(self) -> None:
        """Open the stream as its worker did, and have one step get the trial's records. It ends within that step."""
        trial, fetcher = self.trial, self.fetcher
        on_passed = partial(self.replies.send, protocol.LOADED, 1)
        fetcher.steps.feeder = RecordFeeder(trial.records, partial(fetcher.redraw, trial.redraw), on_passed)
        fetcher.steps.guards.avoided = trial.avoided
        fetcher.steps.follow(trial.log, trial.checkpoint)
        fetcher.initialise(trial.worker_id)
        handler.leave_no_core()
        fetcher.open() if trial.checkpoint is None else fetcher.restore(trial.checkpoint)
        while not self.status[STOP]:
            self.status[STAGE] = FETCH
            fetcher.next_item()  # If the stream ends first, that counts as a failure, so that nothing is blamed.
            show_progress(self.status)

    def _load_all(self) -> None:
        trial, fetcher = self.trial, self.fetcher
        for name in new_interpreter.lost_settings:
            self._note("lost_settings", name)
        if trial.log != StreamLog():
            fetcher.steps.follow(trial.log, trial.checkpoint)
        fetcher.initialise(trial.worker_id, trial.workers)
        # This is done again, as the dataset's modules or worker_init_fn may have raised the limit.
        handler.leave_no_core()
        if self._check_blocks is not None and fetcher.read is not None:
            fetcher.read = guard_pages.checking(fetcher.read, all_blocks=True)
        if trial.as_main:
            _torch.forget_worker_info()
        for key in trial.about:
            self._note("names", sample_names.look_up(fetcher.dataset, pickle.loads(key)))
        if trial.start_mode in ("after-use", "used"):
            self._load_one_sample()
        if trial.start_mode == "after-use":
            _go_on_in_a_fork()
        self.status[STAGE] = INIT
        with sample_names.observing(
            partial(self._note, "seen") if trial.observe else None, partial(self._note, "opened")
        ):
            if trial.checkpoint is None:
                fetcher.open()
            else:
                fetcher.restore(trial.checkpoint)
            fetcher.redraw(trial.redraw)
            repeats: defaultdict[int | None, Iterator[int]] = defaultdict(itertools.count)
            deadline, held = time.monotonic() + trial.most_seconds, self._held()
            for number, (_, task) in enumerate(zip(self._turns(), self._tasks(), strict=False), 1):
                self.status[SERIAL] = number
                try:
                    fetcher.seeded(task, partial(self._load_pickled, task), next(repeats[seed_in(task)]))
                except Exhausted:
                    self._note_checksums(None)
                    if not trial.rounds_until:
                        return
                    fetcher.open()
                except Exception as error:
                    if not trial.passes_exceptions:
                        raise
                    self._note("raised", (number, exceptions.in_brief(error, "fetch")))
                fetcher.generators.note_task(None, UNCHANGED)
                if self.status[STOP]:
                    raise Stopped
                if self._held() - held > trial.most_growth or time.monotonic() > deadline:
                    return

    def _turns(self) -> Iterator[None]:
        """Yield before each task that the trial's watcher lets be done, and pass on its answers."""
        for answer in itertools.repeat(None) if self.trial.watcher is None else self.trial.watcher(self.config):
            if answer is None:
                yield None
            else:
                self._note("answers", answer)

    def _tasks(self) -> Iterator[bytes]:
        def in_turn() -> Iterator[bytes]:
            for round_number in itertools.count():
                for task_run in trial.task_runs:
                    if task_run.random != UNCHANGED and not round_number:
                        self.fetcher.set_random(task_run.random)
                        self.fetcher.redraw(trial.redraw)
                    for _ in range(task_run.times):
                        yield from task_run.tasks
                if not trial.rounds_until:
                    return

        trial = self.trial
        return itertools.islice(in_turn(), trial.rounds_until or None)

    def _load_pickled(self, pickled: bytes) -> None:
        task = pickle.loads(pickled)
        fetch: Callable[[Any], Any] = self.fetcher.fetch
        if self._check_blocks is not None:
            fetch = guard_pages.checking(fetch, all_blocks=True)
        if self.trial.collate:
            # The digest reads the batch's memory, as sending would.
            self._note_checksums([self.fetcher.load(task, fetch).digest(0, whole=True)])
            self.arena.finish_batch()
            if self._check_blocks is not None:
                self.status[STAGE] = COLLATE
                self._check_blocks()
            return
        try:
            samples = fetch(task)
        except StopIteration:
            if self.config.iterable:
                raise Exhausted from None
            raise
        if self._wants_checksums():
            self._note_checksums(list(map(_checksum, samples if self.config.batched else [samples])))

    def _wants_checksums(self) -> bool:
        return self.trial.checksums and self._checksums_sent < _MOST_CHECKSUMS

    def _note_checksums(self, checksums: list[int] | None) -> None:
        if self._wants_checksums():
            self._checksums_sent += len(checksums or [None])
            self._note("checksums", checksums)

    def _held(self) -> int:
        """Return the memory that this process holds, and report its resource use if the trial is to measure that."""
        if not self.trial.measure:
            return resources.anonymous_bytes()
        measure = ResourceUse(
            resources.anonymous_bytes(), resources.unshared_bytes(), resources.open_files(), resources.mapped_bytes()
        )
        self._note("resource_use", measure)
        return measure.unshared

    def _load_one_sample(self) -> None:
        """Do as a training process does that looks at its dataset before it starts workers."""
        task, batched = pickle.loads(self.trial.task_runs[0].tasks[0]), self.config.batched
        with contextlib.suppress(Exception):
            self.fetcher.open()
            self.fetcher.fetch(with_keys(task, keys_in(task, batched)[:1], batched))


def _checksum(sample: object) -> int:
    try:
        return Packer().pack(sample).digest(0, whole=True)
    except Exception:  # A sample need not pickle; only a batch must.
        return 0


def _go_on_in_a_fork() -> None:
    """Fork, and return only in the child. The parent waits for it, and then ends in the same way."""
    if not (child := os.fork()):
        parent_death.kill_with_forking_thread()
        return
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code < 0:
        os.kill(os.getpid(), -code)
    os._exit(code)
