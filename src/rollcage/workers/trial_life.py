"""What a trial's process does. The task that it has reached stands in its breadcrumbs, counted from 1."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import itertools
import os
import pickle
import signal
import time
from collections.abc import Iterator
from functools import partial

from rollcage import _torch
from rollcage.capture import handler, resources, stacks
from rollcage.transport.arena import Arena
from rollcage.transport.tasks import is_batch, shaped_like
from rollcage.workers import breadcrumbs, clean, naming, portable, protocol
from rollcage.workers.breadcrumbs import INIT, POSITION, SERIAL, STAGE, STOP
from rollcage.workers.protocol import UNCHANGED, Ends, Gauge, Recipe, Start, Trial
from rollcage.workers.replies import ReplyWriter
from rollcage.workers.source import Exhausted, Source, Stopped

_PR_SET_PDEATHSIG = 1


@dataclasses.dataclass
class TrialLife:
    trial: Trial
    recipe: Recipe
    source: Source
    arena: Arena
    crumbs: memoryview
    replies: ReplyWriter

    def live(self, start: Start, ends: Ends) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C stops it between two samples, through STOP.
        trial, failure = self.trial, None
        try:
            if trial.errand is not None:
                os.set_inheritable(ends.channel, True)  # It may be to run another program.
                os.set_inheritable(ends.lifeline, True)
                self._note("answers", trial.errand(self.recipe))
            elif trial.birth in ("clean", "configured", "checked"):
                start = dataclasses.replace(start, job=dataclasses.replace(trial, birth="usual"))
                clean.become(self.recipe, start, ends, trial.birth)
            else:
                breadcrumbs.end_boot(ends.notes)
                self._load_all()
        except portable.Obstacle as obstacle:
            self._note("obstacles", str(obstacle))
        except Exception as error:
            position, stage = self.crumbs[POSITION], breadcrumbs.stage_name(self.crumbs[STAGE])
            failure = stacks.failure_of(error, stage, position if position >= 0 else None)
        self.replies.send(protocol.LOADED, 1, failure)

    def _note(self, name: str, entry: object) -> None:
        self.replies.send(protocol.NOTE, body=(name, entry))

    def _load_all(self) -> None:
        trial, source = self.trial, self.source
        for name in clean.lost_settings:
            self._note("lost_settings", name)
        source.initialise(trial.worker_id, trial.workers)
        handler.leave_no_core()  # Again, as a module of the dataset's or worker_init_fn may have raised the limit.
        if trial.as_main:
            _torch.forget_worker_info()
        for key in trial.about:
            self._note("names", naming.look_up(source.dataset, pickle.loads(key)))
        if trial.birth == "after-use":
            self._use_and_fork()
        self.crumbs[STAGE] = INIT
        with naming.observing(partial(self._note, "seen") if trial.observe else None, partial(self._note, "opened")):
            if trial.checkpoint is None:
                source.open()
            else:
                source.restore(trial.checkpoint)
            source.redraw(trial.redraw)
            ends_at, held = time.monotonic() + trial.most_seconds, self._held()
            for number, task in enumerate(self._tasks(), 1):
                self.crumbs[SERIAL] = number
                try:
                    self._load(pickle.loads(task))
                except Exhausted:
                    if not trial.rounds_until:
                        return
                    source.open()
                source.generators.note_task(None, UNCHANGED)
                if self.crumbs[STOP]:
                    raise Stopped
                if self._held() - held > trial.most_growth or time.monotonic() > ends_at:
                    return

    def _tasks(self) -> Iterator[bytes]:
        def in_turn() -> Iterator[bytes]:
            for lap in itertools.count():
                for leg in trial.legs:
                    if leg.random != UNCHANGED and not lap:
                        self.source.set_random(leg.random)
                        self.source.redraw(trial.redraw)
                    for _ in range(leg.times):
                        yield from leg.tasks
                if not trial.rounds_until:
                    return

        trial = self.trial
        return itertools.islice(in_turn(), trial.rounds_until or None)

    def _load(self, task: object) -> None:
        if self.trial.collate:
            self.source.load(task).digest(0, whole=True)  # Which reads the memory, as sending would.
            self.arena.finish_batch()
            return
        try:
            self.source.fetch(task)
        except StopIteration:
            if self.recipe.iterable:
                raise Exhausted from None
            raise

    def _held(self) -> int:
        if not self.trial.gauge:
            return resources.anonymous_bytes()
        gauge = Gauge(resources.anonymous_bytes(), resources.unshared_bytes(), resources.open_files())
        self._note("gauges", gauge)
        return gauge.unshared

    def _use_and_fork(self) -> None:
        """Return in a child, as after a training process has looked at one sample. This process ends as that does."""
        task = pickle.loads(self.trial.legs[0].tasks[0])
        with contextlib.suppress(Exception):
            self.source.open()
            self.source.fetch(shaped_like(task, list(task)[:1]) if is_batch(task, self.recipe.batched) else task)
        if not (child := os.fork()):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
            return
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code < 0:
            os.kill(os.getpid(), -code)
        os._exit(code)
