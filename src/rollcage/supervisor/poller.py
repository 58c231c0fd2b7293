"""Waits for the replies and the deaths of child processes. Loaders, trials and scans all wait here."""

from __future__ import annotations

import select

from rollcage.records.failure import Failure
from rollcage.records.protocol import Reply
from rollcage.supervisor.process import WorkerProcess

News = tuple[WorkerProcess, list[Reply], Failure | None]
"""This holds a process, its new replies in order, and its failure if it has ended after those."""


class Poller:
    """Waits on the channels of several processes at once."""

    def __init__(self) -> None:
        self.is_waiting = False
        """This is true only during the wait itself, when an exception from a signal handler loses no reply."""
        self._poll = select.poll()
        self._processes: dict[int, WorkerProcess] = {}

    def add(self, process: WorkerProcess) -> None:
        self._processes[descriptor := process.channel.fileno()] = process
        self._poll.register(descriptor, select.POLLIN)

    def remove(self, process: WorkerProcess) -> None:
        """Stop listening to a process, if it was listened to. Call this before the process is closed."""
        if self._processes.pop(descriptor := process.channel.fileno(), None) is not None:
            self._poll.unregister(descriptor)

    def wait(self, seconds: float | None) -> list[News]:
        """Wait until some process has sent something or has ended, and return the news of each that has.

        A process that has sent only part of a reply is listed with no replies.
        """
        self.is_waiting = True
        ready = self._poll.poll(None if seconds is None else seconds * 1000)
        self.is_waiting = False
        news = []
        for descriptor, _ in ready:
            news.append(self._processes[descriptor].receive())
        return news
