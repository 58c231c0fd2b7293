"""Represents one worker or trial in the training process.

The thread that iterates reads its replies. The pool's thread passes on its standard error and watches
for its death. Everything that both use is behind one lock. The pool's thread serves every worker, so it never waits
for that lock, and it leaves a snapshot, which can take many seconds, to a thread made for the purpose.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Sequence

import psutil

from rollcage.capture import blocking, deadlock, evidence, handler, inspector, report
from rollcage.capture.fork_threads import ThreadAtFork
from rollcage.capture.report import Report
from rollcage.capture.resources import MemoryHistory
from rollcage.capture.stderr_tail import StderrTail
from rollcage.records import log
from rollcage.records.failure import Failure
from rollcage.records.incident import Frame
from rollcage.records.protocol import Descriptors, Reply, Start, Trial
from rollcage.supervisor import failures, stderr_relay
from rollcage.supervisor.deaths import Deaths
from rollcage.supervisor.hangs import Activity, HangClock, HangLimits
from rollcage.supervisor.launcher import Launcher, ProcessIdentity, poll_intervals
from rollcage.transport import forks
from rollcage.transport.channel import Channel, Closed, socket_pair
from rollcage.worker import parent_death, record_marks, standby, status_page
from rollcage.worker.replies import ReplyReader
from rollcage.worker.status_page import BLOCKED, CRASHING, IDLE, INIT, SERIAL, STAGE, StatusPage

_KILL_SECONDS = 2.0
"""This is how long to wait after SIGKILL. A process in uninterruptible sleep may never end."""
_RESTING_SECONDS = 2.0
"""For a worker that has nothing to do, /proc is read only this often."""
SNAPSHOT_THREAD = "rollcage-snapshot"


def _pipe() -> tuple[io.FileIO, io.FileIO]:
    read_end, write_end = os.pipe()
    return io.FileIO(read_end, "r"), io.FileIO(write_end, "w")


class WorkerProcess:
    """Starts one child process, exchanges messages with it, and finds out how it failed."""

    def __init__(
        self,
        launcher: Launcher,
        identity: ProcessIdentity,
        start: Start,
        limits: HangLimits,
        snapshotted: list[int],
        deaths: Deaths,
        threads_at_fork: Sequence[ThreadAtFork] = (),
    ) -> None:
        self._threads_at_fork = threads_at_fork
        self.is_fork = bool(threads_at_fork)
        """This says whether the process has the memory of the training process."""
        self._snapshotted = snapshotted
        self._deaths = deaths
        self.worker_id = start.worker_id
        self.is_trial = isinstance(start.job, Trial)
        self._tries_records = isinstance(start.job, Trial) and bool(start.job.records)
        self._is_guarded = isinstance(start.job, Trial) and start.job.guard is not None
        self.failure: Failure | None = None
        """This says how the process ended. It is None while it runs, and if it was asked to stop."""
        self.failed_at = 0.0
        self.closed = False
        self.has_moved = True
        """This says whether the process had gone on to another step when it was last checked."""
        self.task_seconds = 0.0
        """This says for about how long the process has been working on its present task."""
        self.clock = HangClock(limits)
        self._launcher = launcher
        self._lock = threading.RLock()
        self._exit_code: int | None = None
        self._place: tuple[int, ...] = ()
        self._moved_at = time.monotonic()
        self._stopping = False
        self._memory = MemoryHistory()
        self._signatures_told = 0
        self._crashing_seconds = 0.0
        self._rested = 0.0
        self._snapshot_thread: threading.Thread | None = None
        self._warning_due = False
        self._slow_stack: tuple[Frame, ...] | None = None
        self._stack_read: tuple[tuple[int, ...], tuple[Frame, ...]] | None = None
        self._blocked_on: str | None = None
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:

            def own(end: io.FileIO) -> io.FileIO:
                return ours.enter_context(forks.not_inherited(end))

            our_socket, their_socket = socket_pair()
            theirs.enter_context(their_socket)
            self.channel = forks.not_inherited(Channel(our_socket))
            ours.callback(self.channel.close)
            self.replies = ReplyReader(self.channel)
            ours.callback(self.replies.close)
            self._status_page = StatusPage()
            own(self._status_page.file)
            self._tell_known()
            read_end, stderr = _pipe()
            theirs.enter_context(stderr)
            self.stderr_tail = StderrTail(own(read_end), echo=not self.is_trial)
            ours.callback(self.stderr_tail.close)
            parent_pipe, write_end = _pipe()
            theirs.enter_context(parent_pipe)
            own(write_end)
            descriptors = Descriptors(
                their_socket.fileno(), self._status_page.file.fileno(), stderr.fileno(), parent_pipe.fileno()
            )
            self.pid = launcher.launch(descriptors, identity)
            # The worker does this too, but a spawned one only after its imports.
            parent_death.kill_on_close(parent_pipe.fileno(), self.pid)
            self._resources = ours.pop_all()
        self._process: psutil.Process | None = None
        with contextlib.suppress(psutil.Error, OSError):
            self._process = psutil.Process(self.pid)
        self.channel.post(pickle.dumps(start))

    def _tell_known(self) -> None:
        """Tell the worker's crash handler of any further crashes that need no snapshot."""
        if self._signatures_told != len(self._snapshotted):
            self._signatures_told = len(self._snapshotted)
            self._status_page.list_known(self._snapshotted)

    def order(self, kind: int, serial: int, payload: object) -> None:
        """Send a message, together with the slots of the worker's arena that are free again."""
        leases = self.replies.leases
        freed, renew = (leases.collect(), leases.needs_renewal()) if leases else ((), False)
        self.channel.post(pickle.dumps((kind, serial, payload, freed, renew), 4))

    def receive(self) -> tuple[WorkerProcess, list[Reply], Failure | None]:
        """Read without waiting. Returns this process, its new replies, and its failure if it has ended."""
        channel, replies = self.channel, []
        try:
            channel.read(wait=False)
            while channel.received and (reply := self.replies.take()) is not None:
                replies.append(reply)
        except Closed:
            return self, replies, self.await_failure()
        return self, replies, None

    def reject_reply(self) -> Failure:
        """End a process that has sent a reply which was not due, and return that as its failure."""
        self.replies.garbled = True
        return self.await_failure()

    @property
    def is_in_snapshot(self) -> bool:
        return self._snapshot_thread is not None and self._snapshot_thread.is_alive()

    @property
    def is_live(self) -> bool:
        """Return whether the process is neither known to have ended nor asked to."""
        return not (self.closed or self._stopping or self.failure)

    @property
    def was_in_dataset(self) -> bool:
        """Return whether the process was starting or loading when it was last checked."""
        return not self._place or self._place[STAGE] < BLOCKED

    def place(self) -> tuple[tuple[int, ...], float]:
        """Return the fields of the status page, and for how long the checks have found them so.

        This and the next two methods take no lock, so that any thread can look at a process that is being inspected.
        Raises ValueError, OSError or struct.error if the process has been closed.
        """
        place = self._status_page.fields()
        return place, time.monotonic() - self._moved_at if place == self._place else 0.0

    def record_in_hand(self) -> str | None:
        """Return the name of the record that a stream's worker has marked, if any."""
        place = record_marks.read(self._status_page.file.fileno(), None, is_fetching=True)
        return None if place is None else place.name

    def memory_bytes(self) -> int:
        return self._memory.latest_unshared(self.pid) if self.is_live else 0

    def end_as_hung(self) -> None:
        """Begin to end the process as a hang, unless it has moved on since it was last checked."""
        if not self.is_in_snapshot:
            self._on_own_thread(self._end_hang)

    def stack_if_read(self) -> tuple[Frame, ...] | None:
        """Return the Python stack at the process's present step, or begin to read it and return None."""

        def read() -> None:
            self._stack_read = place, ()  # If the reading fails, it is not tried again.
            self._stack_read = place, self._read_stack()

        place = self._place
        if self.is_in_snapshot:
            return None
        if self._stack_read is not None and self._stack_read[0] == place:
            return self._stack_read[1]
        self._on_own_thread(read)
        return None

    def check(self, seconds: float, awaited: bool, may_read_stack: bool) -> tuple[Frame, ...] | None:
        """Notice a death, or begin to end a hang. Return the worker's stack when it is time to warn that it is slow.

        `seconds` have passed since the last call. `awaited` says whether we are waiting for its reply. Without
        `may_read_stack` a warning is put off, since reading a stack takes a process and all workers may be slow at
        once.
        """
        if self.is_in_snapshot or not self._lock.acquire(blocking=False):
            return None
        try:
            if not self.is_live:
                return None
            stack, self._slow_stack = self._slow_stack, None
            if stack is not None:
                return stack
            self._check_progress(seconds, awaited, may_read_stack)
            return None
        finally:
            self._lock.release()

    def _check_progress(self, seconds: float, awaited: bool, may_read_stack: bool) -> None:
        self._tell_known()
        place = self._status_page.fields()
        is_in_same_task = bool(self._place) and place[SERIAL] == self._place[SERIAL] and INIT < place[STAGE] < BLOCKED
        self.task_seconds = self.task_seconds + seconds if is_in_same_task else 0.0
        moved, self._place = place != self._place, place
        self.has_moved = moved
        if moved:
            self._moved_at = time.monotonic()
        resting = not moved and place[STAGE] in (IDLE, BLOCKED) and not awaited
        # A death closes the stderr pipe, which ends this rest. Only if a child of the worker holds the pipe is the
        # death noticed late.
        self._rested = self._rested + seconds if resting and not self.stderr_tail.ended else 0.0
        if moved or resting:
            self.clock.reset()
            self._warning_due = False
        if 0 < self._rested < _RESTING_SECONDS:
            return
        self._rested = 0.0
        self._memory.sample(self.pid, resting, self._status_page.has_made_a_batch())
        status = None if moved else self._status()
        if status == psutil.STATUS_ZOMBIE and self._has_ended():
            self._record_failure()
        elif moved or resting or self._status_page.is_booting():
            self.clock.reset()
        elif place[CRASHING] == 1 and self._crashing_seconds < handler.settings.hold_seconds:
            self._crashing_seconds += seconds  # Its crash handler is keeping it alive for a snapshot.
        elif status not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            due = self.clock.advance(seconds, self._activity(), in_init=place[STAGE] == INIT)
            self._warning_due |= due == "warn" and not self.is_trial
            if due == "kill" or self._is_deadlocked(seconds):
                self._on_own_thread(self._end_hang)
            elif self._warning_due and may_read_stack:
                self._warning_due = False
                self._on_own_thread(self._read_slow_stack)

    def _is_deadlocked(self, seconds: float) -> bool:
        if not self.clock.is_deadlocked(seconds, deadlock.standstill(self.pid)):
            return False
        if self._has_children():  # Listing those is slow, so it is done only when the other conditions have held.
            self.clock.forget_standstill()
            return False
        return True

    def _has_children(self) -> bool:
        """Return whether the worker has started a process, which may wake it by a signal."""
        for process in self._with_descendants()[1:]:
            with contextlib.suppress(psutil.Error):
                if process.name() != standby.NAME and process.status() != psutil.STATUS_ZOMBIE:
                    return True
        return False

    def _proof_of_deadlock(self) -> deadlock.Proof | None:
        return None if self._has_children() else deadlock.proof(self.pid)

    def _on_own_thread(self, action: Callable[[], None]) -> None:
        """Run the action under the lock, unless the worker has moved on or ended by then."""
        place = self._place

        def run() -> None:
            with log.guarded("look at a worker that hangs"), self._lock:
                if self.is_live and self._status_page.fields() == place:
                    action()

        thread = threading.Thread(target=run, name=SNAPSHOT_THREAD, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # The system has no thread to give, and the hang has to end all the same.
            run()
        else:
            self._snapshot_thread = thread

    def _status(self) -> str | None:
        try:
            return self._process.status() if self._process else psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return psutil.STATUS_ZOMBIE
        except (psutil.Error, OSError):
            return None

    def _with_descendants(self) -> list[psutil.Process]:
        """Return the worker and whatever it started, such as an ffmpeg that does its work or is stuck."""
        if self._process is None:
            return []
        try:
            return [self._process, *self._process.children(recursive=True)]
        except (psutil.Error, OSError):
            return [self._process]

    def _activity(self) -> Activity:
        cpu_seconds, io_bytes = 0.0, 0
        # Listing descendants reads all of /proc, which is too much for every slow sample.
        for process in self._with_descendants() if self.clock.seconds > 5 else filter(None, [self._process]):
            with contextlib.suppress(psutil.Error, OSError, AttributeError, ValueError):
                cpu_seconds += sum(process.cpu_times()[:4])
                counters = process.io_counters()
                io_bytes += counters.read_chars + counters.write_chars + counters.read_bytes
                # Growth stands in for a download, as the counters leave out recv().
                io_bytes += process.memory_info().rss
        return Activity(cpu_seconds, io_bytes)

    def _ask_for_report(self) -> Report:
        """Have the hung worker write a report, and wait up to a second for it."""
        self._status_page.forget_dump()
        handler.ask_for_report(self.pid)
        dump = b""
        for _ in range(50):
            time.sleep(0.02)
            if (
                dump == (dump := self._status_page.dump())
                and dump
                and (not handler.is_built() or "end" in Report(dump))
            ):
                break
        return Report(dump)

    def _read_slow_stack(self) -> None:
        self._slow_stack = self._read_stack()

    def _read_stack(self) -> tuple[Frame, ...]:
        self._status_page.forget_dump()
        inspector.inspect_worker("slow", self.pid, self._status_page.file.fileno())
        stack = evidence.gather(Report(self._status_page.dump()), whole_stack=False).python_stack
        self._status_page.forget_dump()
        return tuple(stack)

    def _end_hang(self) -> None:
        """Collect the evidence of a hang, and kill the process."""
        # Hang up first, so that nothing made after our signal has interrupted the worker can be taken for a batch.
        self.channel.hang_up()
        proof = self._proof_of_deadlock()
        awaits_lock = blocking.shared_lock_awaited(self.pid) is not None
        where = dataclasses.replace(
            self.current_step(), was_active=not self.clock.is_quiet, awaits_shared_lock=awaits_lock
        )
        try:
            if self.is_trial:
                return
            self._blocked_on = blocking.file_awaited(self.pid) if self.clock.is_quiet else None
            signature = self._ask_for_report().numbers.get("signature")
            if signature in self._snapshotted or len(self._snapshotted) >= status_page.MOST_KNOWN:
                report.append(self._status_page.file.fileno(), "repeat", "")
            else:
                # Note it now, so that other workers which hang at the same place take no snapshot.
                self._note_snapshot(signature)
                inspector.inspect_worker("hung", self.pid, self._status_page.file.fileno())
        finally:
            self.kill()
            self._record_failure(where, proof)

    def _note_snapshot(self, signature: int | None) -> None:
        if signature and signature not in self._snapshotted:
            self._snapshotted.append(signature)

    def _has_ended(self) -> bool:
        if self._exit_code is None:
            self._exit_code = self._launcher.exit_code(self.pid)
        return self._exit_code is not None

    def wait(self, seconds: float) -> bool:
        """Wait for the process to end, and return whether it did so in time."""
        for _ in poll_intervals(seconds):
            with self._lock:
                if self.closed or self._has_ended():
                    return True
                self.stderr_tail.drain()
        return False

    def kill(self) -> None:
        with self._lock:
            if self.closed or self._has_ended():
                return
            descendants = self._with_descendants()[1:]
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            for process in descendants:
                with contextlib.suppress(psutil.Error):
                    if process.name() != standby.NAME:  # The next worker may come from that one.
                        process.kill()
            self.wait(_KILL_SECONDS)
            self._deaths.count += 1

    def await_failure(self) -> Failure:
        """Return how the process failed, after its channel has closed or has carried a garbled reply."""
        with self._lock:
            if self.failure is None:
                self._await_snapshot()
                if not self.wait(0 if self.replies.garbled else _KILL_SECONDS):
                    self.kill()
                self._record_failure()
            assert self.failure is not None
            return self.failure

    def _await_snapshot(self) -> None:
        if self.is_live and self._status_page.fields()[CRASHING] == 1:
            self.wait(handler.settings.hold_seconds)

    def has_failed(self) -> bool:
        with self._lock:
            self._await_snapshot()  # Otherwise the snapshot and the incident would be lost.
            if self.is_live and self._has_ended():
                self._record_failure()
            return self.failure is not None

    def withdraw(self, begun: int, last: int) -> bool:
        """Take back the tasks after `begun`, up to `last`, if the worker is at `begun`. It may still do them."""
        with self._lock:
            if self.closed or self._status_page.fields()[SERIAL] != begun:
                return False
            self._status_page.withdraw(last)
            return True

    def growth(self) -> int:
        """Measure how many bytes the process has gained since its first batch."""
        return self._memory.growth(self.pid)

    def ask_to_make_room(self, growth: int) -> None:
        """Have the worker ask for a replacement after its present batch, unless it is being ended already."""
        if self._lock.acquire(timeout=0.1):
            try:
                if self.is_live:
                    self._status_page.ask_to_make_room(growth)
            finally:
                self._lock.release()

    def holds_id(self, worker_id: int) -> bool:
        """Return whether this is the loader's worker with that id, and may yet make a batch."""
        return self.worker_id == worker_id and not self.is_trial and self.is_live

    def is_at_work(self) -> bool:
        with self._lock:
            return not (
                self.closed or self._stopping or self.has_failed() or self._status_page.fields()[STAGE] >= BLOCKED
            )

    def current_step(self) -> Failure:
        """Return what the process is doing, as the Failure that a hang at this moment would be."""
        stage, serial, position, replayed = self._status_page.fields()[:4]
        return Failure(
            kind="hang",
            stage="init" if replayed else status_page.stage_name(stage),
            pid=self.pid,
            serial=serial or None,
            position=position if stage == status_page.FETCH and position >= 0 and not replayed else None,
            booting=self._status_page.is_booting(),
        )

    def _record_failure(self, hang: Failure | None = None, proof: deadlock.Proof | None = None) -> None:
        """Set `failure` from all that the ended process has left."""
        self.stderr_tail.drain()
        failure = dataclasses.replace(hang or self.current_step(), message=self.stderr_tail.text())
        if hang is None:
            failure = failures.with_manner(failure, self._exit_code, self._status_page, self.replies.garbled)
        self.failed_at = time.monotonic()
        if not self.is_trial or self._is_guarded:
            with log.guarded("read a worker's crash report"):
                written = Report(self._status_page.dump())
                if "snapshot" in written:
                    self._note_snapshot(written.numbers.get("signature"))
                failure = failures.with_evidence(failure, written, self._memory, self._blocked_on)
                thread = written.numbers.get("thread") if failure.kind == "crash" else None
                place = record_marks.read(self._status_page.file.fileno(), thread, failure.stage == "fetch")
                failure = failures.with_record(failure, place)
        elif self._tries_records:
            place = record_marks.read(self._status_page.file.fileno(), None, failure.stage == "fetch")
            failure = dataclasses.replace(failure, record=place)
        if proof is not None:
            failure = failures.with_deadlock(failure, proof, () if self.is_trial else self._threads_at_fork)
        self._deaths.add(None if self.is_trial else self.worker_id, failure)
        self.failure = failure
        self.channel.hang_up()  # This wakes the thread that waits for a reply.

    def ask_to_stop(self) -> None:
        with self._lock:
            if self.closed or self._stopping:
                return
            self._stopping = True
            self._status_page.ask_to_stop()
            self.channel.hang_up()
            if self._status_page.is_booting():  # It has nothing to finish, and seconds of imports ahead.
                self.kill()

    def close(self, grace: float = 0.0) -> None:
        self.ask_to_stop()
        try:
            if not self.wait(grace):
                self.kill()
        finally:
            with self._lock, self._resources:
                self.closed = True
                self.stderr_tail.drain()
                stderr_relay.pass_on(self.stderr_tail)
            if self._snapshot_thread is not None:
                self._snapshot_thread.join(_KILL_SECONDS)
