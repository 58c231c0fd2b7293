"""Makes a process one rank of a simulated job, and notices when the user's code asks for its rank.

That question is the sign that a job is meant to be distributed. The group uses gloo, meets through a file and talks on
loopback, whatever the user's own call of `init_process_group` says.
"""

from __future__ import annotations

import datetime
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, Literal

import torch.distributed as dist

from rollcage.dataset import reachable
from rollcage.records import messages
from rollcage.records.incident import Frame

Asker = Literal["user", "library"]

_VARIABLES = frozenset({"RANK", "WORLD_SIZE", "LOCAL_RANK"})
_QUESTIONS = ("get_rank", "get_world_size", "is_initialized")
_PASSES_ON = ("os", "collections.abc", "_collections_abc")
_COUNTS_AS_THE_USERS = ("torch.utils.data.distributed",)
_TIMEOUT = datetime.timedelta(seconds=30)
_init_process_group = getattr(dist, "init_process_group", None)


class Questions:
    """Records who has asked for the rank. It does so in files, since the question may come in any later fork."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._noted: set[Asker] = set()
        self.counts_libraries = False
        """Many libraries ask as they are imported, so this is set only once the target has been built."""

    def has_asked(self, asker: Asker) -> bool:
        return (self._folder / asker).exists()

    def listen(self) -> None:
        """Record the questions of this process and of its forks."""
        for name in _QUESTIONS if dist.is_available() else ():
            replace(name, self._noting(getattr(dist, name), lambda *_, **__: True))
        environment: Any = type(os.environ)
        environment.__getitem__ = self._noting(environment.__getitem__, lambda _, key: key in _VARIABLES)

    def _noting(self, function: Callable[..., Any], is_question: Callable[..., bool]) -> Callable[..., Any]:
        @functools.wraps(function)
        def noting(*arguments: Any, **options: Any) -> Any:
            if is_question(*arguments, **options):
                self._note_caller(sys._getframe(1))
            return function(*arguments, **options)

        return noting

    def _note_caller(self, frame: FrameType) -> None:
        while frame.f_back is not None and frame.f_globals.get("__name__") in _PASSES_ON:
            frame = frame.f_back
        module = str(frame.f_globals.get("__name__"))
        if module in _COUNTS_AS_THE_USERS or messages.is_users(Frame("", frame.f_code.co_filename)):
            self.note("user")
        elif self.counts_libraries and module.partition(".")[0] not in ("rollcage", "torch"):
            self.note("library")

    def note(self, asker: Asker) -> None:
        if asker not in self._noted:
            self._noted.add(asker)
            (self._folder / asker).touch()


def replace(name: str, function: Callable[..., Any]) -> None:
    """Replace a function of `torch.distributed`, also where a module of the user's has imported it by name."""
    original = getattr(dist, name)
    for module in [dist, *list(sys.modules.values())]:
        scope = reachable.attributes_of(module)
        if scope.get(name) is original and (module is dist or messages.is_users(Frame("", scope.get("__file__")))):
            setattr(module, name, function)


def join(store: Path, rank: int, size: int) -> None:
    """Give this process the variables that torchrun sets, and a process group."""
    assert _init_process_group is not None
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    _init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size, timeout=_TIMEOUT)
    replace("init_process_group", lambda *_, **__: None)


def stay_alone(store: Path, questions: Questions) -> None:
    """Have a call of `init_process_group` make a group of one, so that it neither waits nor connects to anything."""

    def init_process_group(*_: object, **__: object) -> None:
        questions.note("user")
        join(store, 0, 1)

    for name in _VARIABLES:
        os.environ.pop(name, None)
    if dist.is_available():
        replace("init_process_group", init_process_group)
