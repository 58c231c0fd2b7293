"""Brings a new process to the state that its predecessor had, by a checkpoint and a replay."""

from __future__ import annotations

import contextlib
import functools
import pickle
from dataclasses import dataclass

from rollcage.dataset import random_state
from rollcage.records import protocol
from rollcage.records.protocol import UNCHANGED, RandomState, Resume, Step, WorkerConfig
from rollcage.recovery import events
from rollcage.transport import digests
from rollcage.worker import new_generators
from rollcage.worker.fetch import Exhausted, Fetcher
from rollcage.worker.private_generators import made_in_tasks
from rollcage.worker.record_trials import RecordCollector
from rollcage.worker.replies import ReplyWriter
from rollcage.worker.status_page import REPLAYED, Stopped


class Diverged(BaseException):
    """A replay gave other data or used other seeds, or was only a test. Any argument is the event to report."""


@dataclass
class Resumer:
    """Carries out a `Resume` in one process."""

    config: WorkerConfig
    fetcher: Fetcher
    replies: ReplyWriter

    def set_up(self, resume: Resume, worker_id: int) -> None:
        """Get to the checkpoint. Raises Diverged, and whatever the user's code does."""
        fetcher, checkpoint = self.fetcher, resume.checkpoint
        if self.config.iterable:
            self._follow_log(resume)
        if resume.standby is not None:
            return
        is_first = checkpoint is None and not resume.steps
        fetcher.initialise(worker_id, records_opening=is_first and self.config.reports_opening)
        if checkpoint is None:
            fetcher.open()
        elif not fetcher.restore(checkpoint, resume.remakes_generators):
            raise Diverged

    def _follow_log(self, resume: Resume) -> None:
        steps, checkpoint = self.fetcher.steps, resume.checkpoint
        if resume.collect is not None:
            send = functools.partial(self.replies.send, protocol.COPIED, 0)
            steps.guards.observer = RecordCollector(steps.guards, *resume.collect, send)
        if resume.standby is not None:
            steps.follow_as_copy(resume.log)
        else:
            steps.follow(resume.log, checkpoint, epochs_behind=sum(step.task is None for step in resume.steps))

    def catch_up(self, resume: Resume) -> None:
        """Replay the steps after the checkpoint. Raises Diverged."""
        fetcher, steps = self.fetcher, list(resume.steps)
        # The predecessor reported its generators before it called `iter(dataset)`.
        opening = [steps.pop()] if steps and steps[-1].task is None else []
        self._replay(steps)
        if resume.is_test:
            raise Diverged(events.OpeningRepeated())
        if resume.collect is not None:  # The record has not come.
            self.replies.send(protocol.COPIED)
            raise Stopped
        if steps and self.config.iterable:
            # A generator that was made before the replay began is stale, and so is one that `__iter__` has seeded anew.
            older = (resume.checkpoint and resume.checkpoint.random[3]) or ()
            fetcher.generators.take_over(resume.random[3], needed=made_in_tasks(older))
            random_state.restore(resume.random)
        self._replay(opening)
        fetcher.status[REPLAYED] = 0
        fetcher.steps.blamed.clear()  # These have been reported before.
        fetcher.redraw(resume.redraw)

    def _replay(self, steps: list[Step]) -> None:
        """Repeat steps that the predecessor made, and raise Diverged if they give other data."""
        fetcher = self.fetcher
        for step in steps:
            task = None if step.task is None else pickle.loads(step.task)
            fetcher.digest = digests.to_compare_with(step.digest, fetcher.digest)
            raised: list[events.Raised] = []
            for _ in range(step.times):
                fetcher.status[REPLAYED] += 1
                before = UNCHANGED if self.config.iterable else fetcher.generators.capture_with_global()
                # The training loop has had these errors already, unless the digest turns out to differ.
                with contextlib.suppress(Exhausted):
                    try:
                        fetcher.open(step.shared_seed) if step.task is None else fetcher.load(task)
                    except Exception as error:
                        if not raised and (
                            (may_pass := fetcher.steps.may_pass(error)) or fetcher.steps.is_listed(error)
                        ):
                            raised = [events.Raised(fetcher.describe(error, []), False, may_pass)]
                fetcher.arena.finish_batch()
                self.note_new_generators(step.task, before)
            if not digests.matches(step.digest, fetcher.digest):
                raise Diverged(*raised)

    def note_new_generators(self, task: bytes | None, before: RandomState) -> None:
        if new_generators.made:
            self.fetcher.generators.note_task(None if self.config.iterable else task, before, self.fetcher.position)
