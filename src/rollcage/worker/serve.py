"""Runs a worker, which sets itself up, gets to where its predecessor was, and answers tasks until told to stop."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

from rollcage import _torch
from rollcage.capture import handler, stacks
from rollcage.dataset import random_state
from rollcage.machine.processes import ExitWatch
from rollcage.records import protocol
from rollcage.records.exception_types import Origin
from rollcage.records.protocol import UNCHANGED, Descriptors, RandomState, Resume, Start, Trial, WorkerConfig
from rollcage.records.streams import WorkerWarning
from rollcage.recovery import events
from rollcage.recovery.history import batches_to_check_of
from rollcage.transport import digests, encoding
from rollcage.transport.arena import Arena
from rollcage.transport.channel import Channel, Closed
from rollcage.transport.memory import map_in_place_of
from rollcage.worker import (
    error_reply,
    exceptions,
    file_watch,
    memory_limit,
    new_generators,
    new_interpreter,
    parent_death,
    status_page,
)
from rollcage.worker.fetch import Exhausted, Fetcher, PositionRepeated
from rollcage.worker.listed_exceptions import ListedExceptions
from rollcage.worker.memory_limit import MemoryLimit
from rollcage.worker.quick_stream import QuickStreamTest, is_small
from rollcage.worker.replies import ReplyWriter
from rollcage.worker.resuming import Diverged, Resumer
from rollcage.worker.standby import StandbyMaker
from rollcage.worker.state_reports import StateReport
from rollcage.worker.status_page import IDLE, SERIAL, STAGE, STOP, WITHDRAWN, Stopped
from rollcage.worker.stream_opening import OpeningRecorder
from rollcage.worker.trial import TrialRun

_LOST_GLOBAL = (
    "The global {} does not pickle, so a new interpreter has it as importing leaves it. If loading relies on what the "
    "job has set, set it in worker_init_fn."
)
_CHEAP_SAVE = 50e-6
_WORK_PER_SAVE = 40
"""A `state_dict` that is not cheap is taken only after this many times its cost in work."""


def main(get_config: Callable[[Start], WorkerConfig], descriptors: Descriptors, start: Start | None = None) -> None:
    """Run a worker or a trial in this new process. Without `start`, read that from the channel first."""
    fetcher: Fetcher | None = None
    try:
        while True:
            channel = _take_over(descriptors)
            while start is None:
                channel.read(wait=True)
                start = pickle.loads(message) if (message := channel.take()) else None
            handler.arm_worker(descriptors.status_page, start.parent_pid, is_trial=isinstance(start.job, Trial))
            if fetcher is None:
                config = get_config(start)
                fetcher = Fetcher(config, status_page.attach(descriptors.status_page), Arena(config.num_workers))
            else:
                map_in_place_of(fetcher.status, descriptors.status_page)
            if (of_new_worker := TaskServer(config, fetcher, descriptors, channel, start).run()) is None:
                break
            descriptors, start = of_new_worker, None  # This process is now a fork of a standby copy.
    except (Closed, Stopped):
        pass
    except KeyboardInterrupt:
        # End without a traceback, as in torch, but by the signal, so that the training process can tell why.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    except BaseException as error:
        stacks.write(descriptors.status_page, stacks.of_traceback(error.__traceback__))
        if isinstance(error, SystemExit):
            raise
        # Write straight to the descriptor, because sys.stderr may be a notebook's.
        os.write(2, traceback.format_exc().encode(errors="replace"))
        sys.exit(1)


def _take_over(descriptors: Descriptors) -> Channel:
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    parent_death.kill_on_close(descriptors.parent_pipe, os.getpid())
    os.dup2(descriptors.stderr, 2)
    os.close(descriptors.stderr)
    return Channel(socket.socket(fileno=descriptors.channel))


class TaskServer:
    """Answers the training process's messages in a worker, or hands over to TrialRun in a trial."""

    def __init__(
        self, config: WorkerConfig, fetcher: Fetcher, descriptors: Descriptors, channel: Channel, start: Start
    ) -> None:
        self._config, self._fetcher, self._status, self._arena = config, fetcher, fetcher.status, fetcher.arena
        self._channel = channel
        self._channel.limit_waits(1)
        self._replies = ReplyWriter(self._channel, self._arena, self._status, config.prefetch_factor)
        self._resumer = Resumer(config, fetcher, self._replies)
        self._load: Callable[[Any], encoding.Packed] = self._fetcher.load
        if config.checker is not None:
            check = config.checker(self._fetcher, self._status)
            self._load = lambda task: encoding.Packed(check(task), [], [])
        self._listed = ListedExceptions(config, self._fetcher, self._status, self._replies)
        self._lists_exceptions = not config.iterable and bool(config.skip_exceptions or config.retry_exceptions)
        self._raised: tuple[int, bytes, Any] | None = None
        """This has the serial number of the task that has last raised, its ERROR reply, and the generators after it."""
        self._parent = ExitWatch(start.parent_pid)
        self._first_sample: int | None = None
        self._start = start
        self._descriptors = descriptors
        self._id: int = start.worker_id
        self._reported: RandomState = UNCHANGED
        self._init_error: bytes | None = None
        self._save_due = self._seconds = 0.0
        self._limit: MemoryLimit | None = None
        self._growth: str | None = None
        self._seeders_warning: str | None = None
        self._standbys: StandbyMaker | None = None
        self._quick_test: QuickStreamTest | None = None
        self._in_bulk: deque[tuple[int, bytes]] = deque()
        """These are the serial numbers and payloads of the tasks from a bulk order that have yet to be begun."""
        self._is_from_bulk = self._awaits_loop = False
        self._put_off: deque[Any] = deque()
        """These orders came while the worker was waiting for the loop."""

    def run(self) -> Descriptors | None:
        """Work until told to stop. In a new worker that a standby copy has forked, return that one's descriptors."""
        of_new_worker = None
        try:
            if isinstance(job := self._start.job, Trial):
                trial_run = TrialRun(job, self._config, self._fetcher, self._arena, self._status, self._replies)
                trial_run.run(self._start, self._descriptors)
            else:
                status_page.end_boot(self._descriptors.status_page)
                self._resume(job)
                of_new_worker = self._serve()
        except (Diverged, PositionRepeated) as problem:
            event = problem.args[0] if problem.args else events.Diverged(isinstance(problem, PositionRepeated))
            self._replies.send(protocol.DIVERGED, body=event)
            self._status[STAGE] = IDLE
            # Wait until the training process closes this worker. If it exited by itself, that would be reported as a
            # death.
            while True:
                self._receive()
        finally:
            if of_new_worker is None:
                self._finish()
        return of_new_worker

    def _finish(self) -> None:
        if self._standbys is not None:
            self._standbys.reap()
        self._fetcher.close()
        _torch.forget_worker_info()  # torch does this too, so that a dataset that was unpickled here is finalised.

    def _let_go(self) -> None:
        """In a standby copy, close all that is the worker's, so that its death is seen and its memory is freed."""
        self._channel.close()
        self._arena.forget()
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), 2)
        os.close(self._descriptors.status_page)
        os.close(self._descriptors.parent_pipe)

    def _receive(self) -> Any:
        channel = self._channel
        while not channel.received or (message := channel.take()) is None:
            # The kernel does not kill us if native code forked the training process and that child holds the pipe of
            # `parent_death`, so the parent is checked here too.
            if not channel.read(wait=True) and self._parent.is_over():
                raise Closed
        return pickle.loads(message)

    def _next_order(self) -> Any:
        """Return the next order, taking a bulk order's tasks one by one."""
        while self._awaits_loop:
            self._put_off.append(order := self._receive())
            self._awaits_loop = order[0] != protocol.GO_ON
        self._is_from_bulk = bool(self._in_bulk)
        if self._is_from_bulk:
            serial, payload = self._in_bulk.popleft()
            return protocol.TASK, serial, payload, (), False
        return self._put_off.popleft() if self._put_off else self._receive()

    def _resume(self, resume: Resume) -> None:
        """Set the worker up, and bring it to its predecessor's state. Raises Diverged."""
        fetcher, config = self._fetcher, self._config
        has_fixed_limit = isinstance(config.max_memory, int)  # Pages that a copy shares would not count towards it.
        if config.iterable and not has_fixed_limit and config.checker is None and not config.unrecoverable:
            self._standbys = StandbyMaker(self._replies.send_standby, self._let_go)
            self._quick_test = QuickStreamTest(config, self._standbys) if config.takes_bulk_orders else None
        for name in new_interpreter.lost_globals:
            self._replies.send(protocol.NOTE, body=_LOST_GLOBAL.format(name))
        fetcher.on_first_sample = None
        try:
            self._resumer.set_up(resume, self._id)
        except Exception as error:
            if resume.init_worked:
                raise
            self._init_error = error_reply.encode(error, self._id)
        else:
            self._resumer.catch_up(resume)
            for reason in fetcher.what_is_not_carried() if resume.checkpoint and not config.seeds_batches else ():
                self._replies.send(protocol.NOTE, body=reason)
            self._first_sample, fetcher.on_first_sample = resume.first_sample, self._tell_first_sample
        if self._first_sample is None:
            self._report_seeds()
        if resume.watches_files:
            self._load = self._load_watching_files

    def _report_seeds(self) -> None:
        """Add this process's seeds to the log. That must wait until it is known to give the same data."""
        self._fetcher.steps.seeds.report_to(functools.partial(self._replies.send, protocol.SEEDED, 0))

    def _load_watching_files(self, task: Any) -> encoding.Packed:
        self._load = self._fetcher.load
        with file_watch.watching(self._fetcher.steps.guards.marks):
            return self._load(task)

    def _tell_first_sample(self, digest: int) -> None:
        expected, self._first_sample = self._first_sample, None
        if expected not in (None, digest):
            raise Diverged
        self._report_seeds()
        self._replies.send(protocol.FIRST_SAMPLE, body=digest)

    def _serve(self) -> Descriptors | None:
        status = self._status
        ignoring: int | None = None  # While this is set, every message is ignored until one of this kind comes.
        # The generators go back to this state after a sample has raised. The training process learns it with the first
        # reply.
        state = self._random_state()
        warn = functools.partial(self._replies.send, protocol.NOTE, 0)
        self._limit = memory_limit.limit_for(self._config, status, self._fetcher.stateful, warn)
        self._report_state(protocol.READY)
        while True:
            status[STAGE] = IDLE
            kind, serial, payload, freed, renew = self._next_order()
            if status[STOP]:
                return None
            if freed:
                self._arena.give_back(freed)
                if self._config.seeds_batches:
                    self._arena.give_up_spare_slots(self._config.prefetch_factor + 1)
            if renew:
                self._arena.renew()
            if ignoring not in (None, kind):
                continue
            ignoring = None
            if kind == protocol.REWIND:  # Every task that is sent again is wanted.
                status[WITHDRAWN] = 0
                continue
            if kind == protocol.TASKS:
                serials, task = payload
                self._in_bulk.extend((one, task) for one in serials)
                continue
            if kind == protocol.GO_ON:  # `_next_order` has acted on it, or it was meant for an earlier process.
                continue
            if not serial:
                (self._listed.set_routine if kind == protocol.ROUTINE else self._listed.recheck)(payload)
                continue
            if status[WITHDRAWN] and status_page.is_withdrawn(status, serial) and serial != status[SERIAL]:
                continue
            status[SERIAL] = serial
            if kind == protocol.EPOCH:
                self._begin_epoch(serial, payload)
                state = self._random_state()
            else:
                answer = self._answer(serial, payload, state, kind)
                if answer == protocol.RAISED:
                    self._resumer.note_new_generators(self._listed.edited or payload, state)
                    self._listed.restore((state, {}))
                    ignoring = protocol.REWIND
                else:
                    state = self._reported
                    ignoring = protocol.EPOCH if answer == protocol.END else None
                    if answer == protocol.OVER_MEMORY:
                        self._replies.send(answer, body=events.OverMemory(self._growth or ""))
                        ignoring = answer  # No message is of that kind, so all are ignored from now on.
                    elif self._standbys is not None and answer == protocol.END:
                        self._standbys.end_all()
                    elif self._standbys is not None and answer == protocol.BATCH:
                        status[STAGE] = IDLE
                        if descriptors := self._standbys.after_batch(self._seconds, batches_to_check_of(payload)):
                            return descriptors

    def _begin_epoch(self, serial: int, shared_seed: int | None) -> None:
        saved = self._save(with_iterator=False)
        self._first_sample = self._fetcher.opening = None
        self._report_seeds()
        self._replies.send(protocol.READY, serial, None, self._random_changes(), saved)
        self._init_error = None
        if self._standbys is not None:
            self._standbys.end_all()
        try:
            self._fetcher.open(shared_seed)
        except Exception as error:
            self._init_error = error_reply.encode(error, self._id)
        self._report_state(protocol.READY)

    def _report_state(self, after: int) -> None:
        """Send the state that goes with this kind of reply, if the loader has asked for it."""
        if (request := self._config.state_request) is None:
            return
        if self._init_error is not None:
            self._replies.send(protocol.NOTE, body=StateReport(True, None, error="It has failed to start."))
        elif after in (protocol.READY, protocol.END) or (after == protocol.BATCH and request.after_batches):
            self._replies.send(protocol.NOTE, body=self._fetcher.report_state(is_start=after == protocol.READY))

    def _answer(self, serial: int, task: bytes, before: RandomState, order: int) -> int:
        """Do one task, send the reply, and return its kind."""
        fetcher, began = self._fetcher, time.perf_counter()
        body: Any
        if self._init_error is not None:
            self._replies.send(protocol.ERROR, serial, self._init_error)
            return protocol.ERROR
        try:
            if order == protocol.TASK_UNFILTERED and self._raised is not None and self._raised[0] == serial:
                kind, body = protocol.ERROR, self._raised[1]
                self._listed.restore(self._raised[2])
            elif self._lists_exceptions or self._config.seeds_batches:
                kind, body = protocol.BATCH, encoding.place_buffers(self._make(serial, task, order), self._arena)
            else:
                kind, body = protocol.BATCH, encoding.place_buffers(self._load(pickle.loads(task)), self._arena)
        except Exhausted:
            kind, body = protocol.END, None
        except Exception as error:
            kind, body = self._answer_to(error, serial, self._listed.edited or task, before, order)
            if kind == protocol.RAISED:
                self._save_due = 0.0  # A replay would not repeat this attempt's effect on the dataset.
                self._replies.send(kind, serial, body)
                return kind
        seconds = self._seconds = time.perf_counter() - began
        self._save_due -= seconds
        fetcher.redrawn = 0
        saved: bytes | None = None
        self._growth = self._limit.check(seconds) if self._limit is not None and kind == protocol.BATCH else None
        if not fetcher.stateful:
            saved = None if self._config.iterable else b""
        elif self._growth or (kind == protocol.BATCH and self._save_due <= 0):
            # No state is saved after an error, because that finishes a generator, which the state would not show.
            saved = self._save()
        if new_generators.made:
            self._resumer.note_new_generators(self._listed.edited or task, before)
        if self._first_sample is not None:  # No first sample has come to be compared.
            self._report_seeds()
        if fetcher.opening is not None:
            self._report_opening(fetcher.opening)
        while fetcher.steps.warnings:
            self._replies.send(protocol.NOTE, body=fetcher.steps.warnings.pop())
        while fetcher.steps.blamed:
            self._replies.send(protocol.FOUND, body=fetcher.steps.blamed.popleft())
        if kind == protocol.BATCH and (self._quick_test is not None or self._is_from_bulk):
            self._note_pace(serial, body, seconds)
        self._report_state(kind)
        self._replies.send(kind, serial, body, self._random_changes(), saved, digests.reported(fetcher.digest), seconds)
        return protocol.OVER_MEMORY if self._growth and saved is not None else kind

    def _make(self, serial: int, task: bytes, order: int) -> encoding.Packed:
        """Make a batch of a map-style dataset whose policy lists exceptions, or seeds each batch."""
        fetcher, listed = self._fetcher, self._listed

        def load() -> encoding.Packed:  # If it is called again, the samples that it has left out stay out.
            fetch = functools.partial(listed.fetch, serial, order == protocol.TASK and listed.edited is None)
            return fetcher.load(pickle.loads(listed.edited or task), fetch if self._lists_exceptions else None)

        listed.edited = None
        packed = fetcher.seeded(task, load)
        if (summary := fetcher.generators_at_start) is not None and self._config.worker_init_fn is not None:
            fetcher.generators_at_start = None
            self._replies.send(protocol.GENERATORS, body=summary)
        if fetcher.seeder is not None and fetcher.seeder.warning != self._seeders_warning:
            self._seeders_warning = fetcher.seeder.warning
            self._replies.send(protocol.NOTE, body=WorkerWarning(self._seeders_warning or ""))
        return packed

    def _note_pace(self, serial: int, batch: encoding.SentBatch, seconds: float) -> None:
        if self._is_from_bulk:
            if not is_small(batch):
                self._awaits_loop = True
                self._replies.send(protocol.LARGE, body=serial)
        elif self._quick_test is not None and (is_quick := self._quick_test.after_batch(batch, seconds)) is not None:
            self._quick_test = None
            if is_quick:
                self._replies.send(protocol.QUICK)

    def _report_opening(self, opening: OpeningRecorder) -> None:
        while opening.reports:
            self._replies.send(protocol.NOTE, body=opening.reports.pop(0))
        if opening.is_done:
            self._fetcher.opening = None

    def _answer_to(
        self, error: Exception, serial: int, task: bytes, before: RandomState, order: int
    ) -> tuple[int, Any]:
        """Return ERROR for an exception that goes to the training loop, or RAISED for one that needs a decision."""
        config = self._config
        keys = [] if config.iterable else exceptions.keys_of(task, config.batched)
        failure = self._fetcher.describe(error, keys)
        reported = None if exceptions.is_control_flow(error, config.dataset, keys) else failure
        origin = self._origin_in_stream(failure.stage) if config.iterable else Origin.NO_WORKER
        reply = error_reply.encode(error, self._id, reported, before, origin)
        if config.iterable:
            is_skipped, is_retried = self._fetcher.steps.needs_new_process(error, failure)
        else:
            is_skipped, is_retried = (
                isinstance(error, kinds) for kinds in (config.skip_exceptions, config.retry_exceptions)
            )
        event = events.Raised(failure, is_skipped, is_retried, self._listed.take_finding())
        may_be_own_doing = failure.position is None and (order == protocol.TASK_EDITED or bool(self._listed.edited))
        needs_decision = (event.is_skipped or event.is_retried or may_be_own_doing) and failure.stage != "send"
        if order == protocol.TASK_UNFILTERED or not needs_decision:
            return protocol.ERROR, reply
        self._raised = serial, reply, self._listed.capture()
        return protocol.RAISED, event

    def _origin_in_stream(self, stage: str) -> Origin:
        if stage == "fetch" and self._fetcher.can_step_over():
            return Origin.STEPS_OF_A_RANK if self._config.in_process_group else Origin.STEPS
        return Origin.ELSEWHERE

    def _save(self, with_iterator: bool = True) -> bytes | None:
        began = time.perf_counter()
        saved = None if self._config.iterable else b""
        with contextlib.suppress(Exception):  # torch never calls state_dict, so a broken one must not break the job.
            saved = self._fetcher.save(with_iterator)
        cost = time.perf_counter() - began
        self._save_due = 0.0 if cost < _CHEAP_SAVE or self._config.always_save else cost * _WORK_PER_SAVE
        return saved

    def _random_state(self) -> RandomState:
        return UNCHANGED if self._config.seeds_batches else self._fetcher.generators.capture_with_global()

    def _random_changes(self) -> RandomState:
        before, self._reported = self._reported, self._random_state()
        return random_state.changes(before, self._reported)
