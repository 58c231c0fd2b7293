"""Defines what a running process tells `rollcage top`, and the address at which it can be asked.

Each process that has loaders listens on a Unix socket in Linux's abstract namespace, whose name is made from the path
of the store. Such a socket is no file: it ends with its process, and other hosts cannot see it. Files in the store were
rejected, because they outlast a killed job, need a store that can be written, and cost writes while nobody looks.
"""

from __future__ import annotations

import hashlib
import os
import socket
import struct
from pathlib import Path

import msgspec

from rollcage.records.statistics import Statistics

FORMAT_VERSION = 1
PREFIX = "rollcage-top-"
_CREDENTIALS = struct.Struct("iII")


class WorkerActivity(msgspec.Struct, frozen=True, kw_only=True):
    """Says what one worker is doing, or the training process if the loader has no workers."""

    worker: int | None
    pid: int
    state: str
    """A job gives "starting", "loading", "idle" or "recovering". For "loading", `top` has "computing" or "waiting"."""
    sample: str | None
    seconds: float
    memory_bytes: int


class LoaderActivity(msgspec.Struct, frozen=True, kw_only=True):
    """Says how one loader of a running job is getting on. docs/waiting.md has the fields."""

    job: str
    pid: int
    rank: int | None
    loader: str
    epoch: int
    in_epoch: bool
    seconds_waiting: float
    seconds_unused: float
    statistics: Statistics
    workers: list[WorkerActivity]


class Activity(msgspec.Struct, frozen=True, kw_only=True):
    """Holds the loaders of one process, or of all those that `top` has asked."""

    version: int = FORMAT_VERSION
    loaders: list[LoaderActivity] = []
    unanswered: list[int] = []


def prefix_for(store: Path) -> str:
    """Return how the names of the sockets of this store's jobs begin. The pid and a random part follow."""
    return f"{PREFIX}{hashlib.sha256(os.fsencode(os.path.realpath(store))).hexdigest()[:16]}-"


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """Return the pid and the user's id of the process at the other end. The pid is 0 if we cannot see that process."""
    pid, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return pid, user
