"""Turns a trial's process into a new interpreter, which has nothing of the training process but the dataset.

It is done by `exec` from a fork, not by spawn: the fork has the dataset as it was at `iter(loader)`, any
`__getstate__` of the user's runs outside the training process, and the script is not run again.
"""

from __future__ import annotations

import dataclasses
import io
import multiprocessing
import multiprocessing.spawn
import os
import pickle
import platform
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from rollcage import _stdlib
from rollcage.capture import resources
from rollcage.dataset import pickling
from rollcage.records import events, settings
from rollcage.records.protocol import Descriptors, Start, StartMode, WorkerConfig
from rollcage.transport.memory import memory_file
from rollcage.worker import module_state

_USERS_PARTS = ("dataset", "collate_fn", "worker_init_fn")
_ENTRY = (
    "import os, sys; sys.path[:] = {path!r}; from rollcage.worker import new_interpreter, serve; "
    "serve.main(*new_interpreter.read_arguments({descriptor})); os._exit(0)"
)
_OTHER_ALLOCATOR = re.compile("lib(jemalloc|tcmalloc|mimalloc|tbbmalloc)")
_SANITISER = re.compile(r"lib(clang_rt\.)?(a|hwa|l|m|t)san\b")


lost_settings: list[str] = []
"""In the new interpreter, this names the settings of the user's modules that differ from the training process's."""


def plain_environment() -> dict[str, str]:
    """Return our environment, without the variables that make a Python process part of the job."""
    return {name: value for name, value in os.environ.items() if name not in (settings.VARIABLE, events.VARIABLE)}


def exec_new(config: WorkerConfig, start: Start, descriptors: Descriptors, start_mode: StartMode) -> NoReturn:
    """Replace this process with a new interpreter that runs the same trial. Raises NotPortable."""
    environment = plain_environment() | (_heap_checks() if start_mode == "checked" else {})
    parts = {name: getattr(config, name) for name in _USERS_PARTS}
    blanks: dict[str, Any] = dict.fromkeys(_USERS_PARTS, len)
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


def read_arguments(descriptor: int) -> tuple[Callable[[Start], WorkerConfig], Descriptors, Start]:
    """Return the arguments for `serve.main`. The new interpreter calls this."""
    with open(descriptor, "rb") as arguments_file:
        preparation, identity, bare_config, start, descriptors, dataset_file, module_settings, start_mode = pickle.load(
            arguments_file
        )

    def get_config(_: Start) -> WorkerConfig:
        multiprocessing.spawn.prepare(preparation)
        _stdlib.set_process_identity(multiprocessing.current_process(), identity)
        with open(dataset_file, "rb") as file:
            config: WorkerConfig = dataclasses.replace(bare_config, **pickle.load(file))
        lost_settings[:] = module_state.differing(module_settings)
        if start_mode == "configured":
            module_state.adopt(module_settings)
        return config

    return get_config, descriptors, start


def _heap_checks() -> dict[str, str]:
    """Return the environment variables that turn on glibc's heap checks, or raise NotPortable.

    glibc then puts a guard byte after each block and checks it on `free`, and fills unused memory with a pattern.
    """
    name, version = platform.libc_ver()
    if name != "glibc":
        raise pickling.NotPortable("heap checks need glibc")
    preloaded = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    # A sanitiser has to be loaded first, and cannot be left out.
    if any(_SANITISER.match(os.path.basename(path)) for path in preloaded):
        raise pickling.NotPortable("glibc's heap checks cannot run beside the sanitiser in LD_PRELOAD")
    # What another allocator hands out would pass unchecked.
    preloaded = [path for path in preloaded if not _OTHER_ALLOCATOR.match(os.path.basename(path))]
    # A tunable overrides its MALLOC_ variable, and the last mention of it counts.
    tunables = [os.environ.get("GLIBC_TUNABLES"), "glibc.malloc.check=3", "glibc.malloc.perturb=165"]
    variables = {
        "MALLOC_CHECK_": "3",
        "MALLOC_PERTURB_": "165",
        "GLIBC_TUNABLES": ":".join(filter(None, tunables)),
        "PYTHONMALLOC": "malloc",
        "LD_PRELOAD": " ".join(preloaded),
    }
    if [int(part) for part in version.split(".")[:2]] < [2, 34]:
        return variables
    # From 2.34 on, the checks lie in a library of their own.
    mapped = [Path(line.split(maxsplit=5)[-1]) for line in Path("/proc/self/maps").read_text().splitlines()]
    checks = next((path.with_name("libc_malloc_debug.so.0") for path in mapped if path.name == "libc.so.6"), None)
    if checks is None or not checks.exists():
        raise pickling.NotPortable("glibc's libc_malloc_debug.so.0 is not installed")
    return variables | {"LD_PRELOAD": " ".join([str(checks), *preloaded])}
