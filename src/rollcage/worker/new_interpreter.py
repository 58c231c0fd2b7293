"""Turns a fork into a new interpreter, which has nothing of the training process but the dataset.

It is done by `exec` from a fork, not by spawn: the fork has the dataset as it was at `iter(loader)`, any
`__getstate__` of the user's runs outside the training process, and the script is not run again. Trials
start in this way, and so do workers once `start_method="auto"` has found that forks fail.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import multiprocessing
import multiprocessing.spawn
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from rollcage import _stdlib
from rollcage.capture import guard_pages, resources
from rollcage.dataset import pickling
from rollcage.records import events, settings
from rollcage.records.damage import Guard
from rollcage.records.protocol import Descriptors, Start, StartMode, Trial, WorkerConfig
from rollcage.transport.memory import memory_file
from rollcage.worker import module_state, shared_tensors

_GLOBALS = "globals"
_ENTRY = (
    "import os, sys; sys.path[:] = {path!r}; from rollcage.worker import new_interpreter, serve; "
    "serve.main(*new_interpreter.read_arguments({descriptor})); os._exit(0)"
)


lost_settings: list[str] = []
"""In the new interpreter, this names the settings of the user's modules that differ from the training process's."""
lost_globals: list[str] = []
"""In a worker, this names the globals that did not pickle, and that importing has given another kind of value."""


def plain_environment() -> dict[str, str]:
    """Return our environment, without the variables that make a Python process part of the job."""
    return {name: value for name, value in os.environ.items() if name not in (settings.VARIABLE, events.VARIABLE)}


def _guard_of(start: Start) -> Guard | None:
    return start.job.guard if isinstance(start.job, Trial) else None


def _globals_in_use() -> tuple[module_state.Settings, module_state.Settings]:
    """Return the globals that the user's functions name, such as a vocabulary that the job has filled.

    A worker needs them to make the batches that a fork would. Of those that do not pickle, such as a connection that is
    opened on first use, the second result has the names of their classes.
    """
    named, room = module_state.named_by_functions(), resources.available_bytes() // 4
    lost = {key: type(value).__name__ for key, value in named.items() if not pickling.pickles(value, room)}
    return {key: value for key, value in named.items() if key not in lost}, lost


def exec_new(config: WorkerConfig, start: Start | None, descriptors: Descriptors, start_mode: StartMode) -> NoReturn:
    """Replace this process with a new interpreter that runs the same trial. Raises NotPortable or Unavailable.

    Without `start`, the new interpreter reads that from its channel, and so may be a worker.
    """
    environment = plain_environment()
    if start is not None and _guard_of(start) is not None:
        guard_pages.require(in_new_interpreter=True)
        environment["LD_PRELOAD"] = guard_pages.preload_without_allocators()
    parts = config.users_parts
    if start is None:
        shared_tensors.pickle_by_reference()
        parts[_GLOBALS] = _globals_in_use()
        parts |= {"skip_exceptions": config.skip_exceptions, "retry_exceptions": config.retry_exceptions}
    blanks: dict[str, Any] = dict.fromkeys(config.users_parts, len)
    bare_config = dataclasses.replace(config, skip_exceptions=(), retry_exceptions=(), reachable=None, **blanks)
    with (
        io.BufferedRandom(memory_file("trial")) as arguments_file,
        io.BufferedRandom(memory_file("dataset")) as dataset_file,
    ):
        # Until the exec there are two copies of the dataset, and after it there are three.
        needs_main = pickling.dump(parts, dataset_file, resources.available_bytes() // 4, may_import=True)
        preparation = multiprocessing.spawn.get_preparation_data(multiprocessing.current_process().name)
        unwanted = ("authkey",) if needs_main else ("authkey", "init_main_from_path", "init_main_from_name")
        preparation = {name: value for name, value in preparation.items() if name not in unwanted}
        descriptors = descriptors._replace(stderr=os.dup(2))
        identity = _stdlib.process_identity(multiprocessing.current_process())
        pickle.dump(
            (
                preparation,
                identity,
                bare_config,
                start,
                descriptors,
                dataset_file.fileno(),
                module_state.read(),
                start_mode,
            ),
            arguments_file,
        )
        arguments_file.seek(0)
        dataset_file.seek(0)
        for descriptor in (*descriptors, arguments_file.fileno(), dataset_file.fileno()):
            os.set_inheritable(descriptor, True)
        code = _ENTRY.format(path=list(map(str, sys.path)), descriptor=arguments_file.fileno())
        os.execve(sys.executable, [sys.executable, "-c", code], environment)


def read_arguments(descriptor: int) -> tuple[Callable[[Start], WorkerConfig], Descriptors, Start | None]:
    """Return the arguments for `serve.main`. The new interpreter calls this."""
    with open(descriptor, "rb") as arguments_file:
        preparation, identity, bare_config, start, descriptors, dataset_file, module_settings, start_mode = pickle.load(
            arguments_file
        )

    def get_config(start: Start) -> WorkerConfig:
        multiprocessing.spawn.prepare(preparation)
        _stdlib.set_process_identity(multiprocessing.current_process(), identity)
        if guard := _guard_of(start):  # The dataset's own buffers are then guarded too, which a fork's are not.
            with contextlib.suppress(guard_pages.Unavailable):  # The trial tries again, and reports that.
                guard_pages.switch_on(guard)
        with open(dataset_file, "rb") as file:
            parts = pickle.load(file)
        carried, not_carried = parts.pop(_GLOBALS, ({}, {}))
        lost_globals[:] = module_state.of_another_class(not_carried)
        config: WorkerConfig = dataclasses.replace(bare_config, **parts)
        lost_settings[:] = module_state.differing(module_settings)
        if start_mode == "configured":
            module_state.adopt(module_settings | carried)
        return config

    return get_config, descriptors, start
