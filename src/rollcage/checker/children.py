"""Runs functions in forked processes within a time limit, and keeps what each had yielded before it ended.

A check runs all of the user's code in such processes, so that nothing it does reaches the caller's objects. They are
not rollcage's workers, which cure some of the very faults that a check looks for.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import faulthandler
import gc
import math
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, TypeVar

import torch

from rollcage.dataset import random_state
from rollcage.records import words
from rollcage.transport import memory
from rollcage.worker import fork_safety, inherited_files, parent_death

T = TypeVar("T")

_OUT_OF_TIME = "was stuck or too slow"
_DEFAULT_SIGNALS = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT", "SIGTRAP", "SIGTERM", "SIGCHLD")
_LEAST_PATIENCE, _PATIENCE = 3.0, 5

_to_parent: Connection | None = None
"""This is set in each process of a check, and is None in the caller's."""


@dataclasses.dataclass
class Outcome(Generic[T]):
    """Holds what one function yielded."""

    values: list[T] = dataclasses.field(default_factory=list)
    ending: str | None = _OUT_OF_TIME
    """This is None if the function returned. Otherwise it continues a sentence, as in "crashed (SIGSEGV)"."""


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:300]}".removesuffix(": ")


def run_all(jobs: Sequence[Callable[[], Iterable[T]]], seconds: float, impatient: bool = False) -> list[Outcome[T]]:
    """Run the functions at once, each in a process of its own, and end those that take longer than `seconds`.

    With `impatient`, the wait also ends once all have been silent for several times as long as any value has taken.
    """
    outcomes = [Outcome[T]() for _ in jobs]
    running: dict[Any, tuple[Any, Outcome[T]]] = {}
    latest = began = time.monotonic()
    longest_gap, patience = 0.0, math.inf
    with contextlib.ExitStack() as stack:
        for job, outcome in zip(jobs, outcomes, strict=True):
            reader, writer = multiprocessing.Pipe(duplex=False)
            stack.enter_context(reader)
            with writer:
                arguments = (
                    job,
                    writer,
                    os.getpid(),
                    random_state.capture(),
                    multiprocessing.get_start_method(allow_none=True),
                )
                process = multiprocessing.get_context("fork").Process(target=_serve, args=arguments)
                process.start()
            stack.callback(_end, process)
            running[reader] = process, outcome
        while running and (left := min(began + seconds, latest + patience) - time.monotonic()) > 0:
            ready = wait(list(running), min(left, 0.5))
            for reader, (process, outcome) in list(running.items()):
                # A process that the user's code has forked may hold the pipe of one that has died.
                if (reader in ready or not process.is_alive()) and not _receive(reader, process, outcome):
                    del running[reader]
            if ready and impatient and any(outcome.values for outcome in outcomes):
                longest_gap, latest = max(longest_gap, time.monotonic() - latest), time.monotonic()
                patience = max(_LEAST_PATIENCE, _PATIENCE * longest_gap)
    return outcomes


def _receive(reader: Connection, process: Any, outcome: Outcome[Any]) -> bool:
    """Take in one message, and return whether more may come."""
    with contextlib.suppress(EOFError, OSError):
        if reader.poll():
            is_last, value = reader.recv()
            if is_last:
                outcome.ending = value
            else:
                outcome.values.append(value)
            return not is_last
    process.join(1)
    code = process.exitcode or 0
    outcome.ending = f"crashed ({words.signal_name(-code)})" if code < 0 else f"exited with status {code}"
    return False


def _end(process: Any) -> None:
    if _to_parent is None:  # Its group has all that it has started, such as a stream's `curl`.
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join(2)
    with contextlib.suppress(ValueError):  # A process that waits for storage may outlast SIGKILL.
        process.close()


def _serve(
    job: Callable[[], Iterable[Any]], writer: Connection, parent: int, generators: Any, start_method: str | None
) -> None:
    global _to_parent
    ending = None
    try:
        gc.freeze()  # A child that collected the parent's dead CUDA events or pinned tensors would abort.
        parent_death.kill_with_forking_thread()
        if os.getppid() != parent:
            os._exit(0)
        if _to_parent is None:
            _leave_the_caller()
        else:
            _to_parent.close()
        _to_parent = writer
        random_state.restore(generators)  # Python seeds `random` anew in a fork.
        multiprocessing.set_start_method(start_method, force=True)  # The user's module may yet choose one.
        for value in job():
            writer.send((False, value))
    except BaseException as error:
        ending = f"raised {described(error)}"
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        with contextlib.suppress(Exception):
            writer.send((True, ending))
        os._exit(0)  # The caller's exit handlers and buffered files are not this process's to finish.


def _leave_the_caller() -> None:
    """Make sure that what happens in this process and its forks is neither reported as the job's nor felt by it."""
    os.setpgid(0, 0)
    faulthandler.disable()
    for name in _DEFAULT_SIGNALS:
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    torch.set_num_threads(1)  # OpenMP's threads have not survived the fork.
    stop_sharing(inherited_files.read_positions())


def stop_sharing(positions: dict[int, int]) -> None:
    """Give this process, with its later forks, its own positions in these files and its own shared counters."""
    inherited_files.make_private(positions)
    for address, size in fork_safety.small_shared_memory():
        if (content := fork_safety.content_of([(address, size)])) is not None:
            with contextlib.suppress(OSError), tempfile.TemporaryFile(buffering=0, dir="/dev/shm") as file:
                file.write(content)
                memory.map_in_place_of(memoryview((ctypes.c_char * size).from_address(address)), file.fileno())


def silence() -> None:
    """Discard this process's output, since the experiments load the same samples many times."""
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 1)
    os.dup2(null, 2)
    sys.stdout = sys.stderr = os.fdopen(null, "w")
