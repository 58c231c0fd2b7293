"""Starts workers under spawn and forkserver, all from one pickle that is taken at `iter(loader)`."""

from __future__ import annotations

import contextlib
import errno
import io
import mmap
import multiprocessing.context
import os
import pickle
import signal
import threading
import types
import warnings
from collections.abc import Callable, Sequence
from multiprocessing import reduction
from typing import Any

import cloudpickle
import torch

from rollcage import _stdlib, _torch
from rollcage.dataset import pickling
from rollcage.machine.processes import ExitWatch
from rollcage.records.policy import Policy
from rollcage.records.protocol import Descriptors, WorkerConfig
from rollcage.supervisor.launcher import UNKNOWN_STATUS, ProcessIdentity, poll_intervals
from rollcage.transport import forks
from rollcage.transport.memory import memory_file
from rollcage.worker import serve

Target = Callable[[Callable[[], WorkerConfig], Sequence[int]], None]
"""A new process calls this with a function that loads the dataset, and with the descriptors that it was passed."""

_KILL_SECONDS = 2.0
_NO_STATUS = 255
"""`multiprocessing` gives this exit code to every child of a fork server that has died, even one that still runs."""

_inherited: list[int] = []
"""In a worker, this has the descriptors that the pickle refers to."""


class _KeptDescriptor:
    """Stands in the pickle for a descriptor, as `reduction.DupFd`'s result does."""

    def __init__(self, index: int) -> None:
        self.index = index

    def detach(self) -> int:
        return _inherited[self.index]


class _Passed:
    """Wraps a descriptor so that it is passed to the one child whose arguments are being pickled."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __reduce__(self) -> Any:
        return _detach, (reduction.DupFd(self._descriptor),)


def _detach(handle: Any) -> int:
    descriptor: int = handle.detach()
    return descriptor


class SpawnLauncher:
    """Implements `Launcher` with a kept pickle of the dataset.

    While it pickles, it stands in for the `Popen` to which `multiprocessing` gives the descriptors that a child needs.
    """

    DupFd = _KeptDescriptor

    def __init__(self, config: WorkerConfig, context: Any, by_value: bool) -> None:
        by_value = by_value or pickling.is_interactive()
        self._context = context
        self._lock = threading.RLock()
        self._children: dict[int, Any] = {}
        self._served: dict[int, tuple[ExitWatch, ExitWatch]] = {}
        """For each child of a fork server, this watches the child and that server."""
        self._files: list[io.FileIO] = []
        self._kept: list[object] = []
        self._counted: list[torch.UntypedStorage] = []
        self._pickle = forks.not_inherited(memory_file("dataset"))
        multiprocessing.context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            with open(self._pickle.fileno(), "wb", closefd=False) as file:
                _Pickler(file, self._kept, self._counted, by_value).dump(config)
        except BaseException as error:
            self.close()
            if isinstance(error, TypeError | AttributeError | pickle.PicklingError):
                warnings.warn(
                    f"rollcage: under {context.get_start_method()}, the dataset, collate_fn and worker_init_fn "
                    "must pickle. Open files and connections in worker_init_fn; for lambdas and closures, "
                    "choose the start method with Policy(start_method=...).",
                    stacklevel=2,
                )
            raise
        finally:
            multiprocessing.context.set_spawning_popen(None)

    def duplicate_for_child(self, descriptor: int) -> int:
        self._files.append(forks.not_inherited(io.FileIO(os.dup(descriptor), "r")))
        return len(self._files) - 1

    def launch(self, descriptors: Descriptors, identity: ProcessIdentity) -> int:
        pid = self.spawn(identity, run_worker, descriptors)
        self.count_reader()
        return pid

    def spawn(self, identity: ProcessIdentity, target: Target, descriptors: Sequence[int]) -> int:
        """Start a process that calls `target`, and return its pid."""
        of_dataset = [self._pickle.fileno(), *(file.fileno() for file in self._files)]
        arguments = target, list(map(_Passed, descriptors)), list(map(_Passed, of_dataset))
        child = identity.process(self._context, _enter, arguments)
        with self._lock:
            try:
                child.start()
            except (EOFError, ConnectionError) as error:
                # The fork server dies when its fork fails, and is started again for the next try.
                raise OSError(errno.EAGAIN, "The fork server has ended; its traceback above says why") from error
            self._children[child.pid] = child
            # Otherwise any thread that starts a process would poll it, and a fork server gives a status only once.
            _stdlib.forget_child(child)
            if self._context.get_start_method() == "forkserver":
                self._served[child.pid] = ExitWatch(child.pid), ExitWatch(_stdlib.fork_server_pid() or os.getppid())
        pid: int = child.pid
        return pid

    def count_reader(self) -> None:
        """Note that one more process is about to load the pickle, which uses up a count of each shared tensor."""
        for storage in self._counted:
            _torch.count_storage_user(storage, +1)

    def kill(self, pid: int) -> None:
        """End a process from `spawn` that has not become a worker, and forget it."""
        with self._lock:
            if self.exit_code(pid) is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                any(self.exit_code(pid) is not None for _ in poll_intervals(_KILL_SECONDS))

    def exit_code(self, pid: int) -> int | None:
        with self._lock:
            code: int | None = self._children[pid].exitcode
            if code == _NO_STATUS and pid in self._served:
                child, server = self._served[pid]
                code = None if not child.is_over() else UNKNOWN_STATUS if server.is_over() else code
            if code is not None:
                self._children.pop(pid).close()
                self._served.pop(pid, None)
            return code

    def maintain(self) -> None:
        """Do nothing, as this launcher has no periodic work."""

    def close(self) -> None:
        for file in (self._pickle, *self._files):
            file.close()
        while self._counted:
            _torch.count_storage_user(self._counted.pop(), -1)
        self._kept.clear()


def _enter(target: Target, descriptors: list[int], of_dataset: list[int]) -> None:
    """Begin a new process, which `multiprocessing` has given the main script's imports."""
    source, _inherited[:] = of_dataset[0], of_dataset[1:]

    def load_config() -> WorkerConfig:
        # The file is mapped and not read, because every worker shares the descriptor's position.
        with open(source, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            config: WorkerConfig = pickle.loads(data)
        return config

    target(load_config, descriptors)


def run_worker(load_config: Callable[[], WorkerConfig], descriptors: Sequence[int]) -> None:
    serve.main(lambda _: load_config(), Descriptors(*descriptors))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles as `multiprocessing` does, and lists the objects that must stay alive for later workers."""

    def __init__(self, file: Any, kept: list[object], counted: list[torch.UntypedStorage], by_value: bool) -> None:
        # This is set first, because the C pickler reads it only in its constructor.
        self.dispatch_table = {**(cloudpickle.Pickler.dispatch_table if by_value else {}), **_torch.reducers()}
        super().__init__(file, 4)
        self._kept = kept
        self._counted = counted
        self._by_value = by_value

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, Policy):  # A Policy is reached through a collate_fn that is a method of the loader.
            return Policy, ()
        if isinstance(thing, torch.UntypedStorage):
            if thing.device.type == "cpu" and torch.multiprocessing.get_sharing_strategy() == "file_system":
                self._counted.append(thing)
        elif str(getattr(type(thing), "__module__", "")).startswith("multiprocessing."):
            self._kept.append(thing)  # A lock's name and a Value's memory last only as long as the object does.
        elif self._by_value:
            definition = isinstance(thing, type | types.FunctionType | pickling.Memoised)
            # cloudpickle copies all that `__main__` defines, and a batch of a copied class could not come back.
            if definition and pickling.comes_with_main(thing):
                return NotImplemented
            reduced = pickling.reduce_handle(thing)
            return super().reducer_override(thing) if definition and reduced is NotImplemented else reduced
        return NotImplemented
