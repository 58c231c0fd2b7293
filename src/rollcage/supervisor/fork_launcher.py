"""Starts workers under fork, from a template process, and keeps a spare template in case that one is killed.

Only a template can make another, since every other process has moved on from `iter(loader)`. So the spare has to exist
beforehand. It is made once the iterator has lasted a while, as the extra fork would slow a short epoch.
"""

from __future__ import annotations

import contextlib
import threading
import time

from rollcage.capture.fork_threads import ThreadAtFork
from rollcage.records.protocol import Descriptors, WorkerConfig
from rollcage.supervisor.immortal import Marking
from rollcage.supervisor.launcher import ProcessIdentity, TemplateLost, TemplateReplaced, retry_start
from rollcage.supervisor.template import Template

SPARE_AFTER_SECONDS = 2.0


class ForkLauncher:
    """Implements `Launcher` by asking a template to fork."""

    def __init__(self, config: WorkerConfig, marking: Marking | None) -> None:
        self.starts_afresh = False
        """If this is true, each fork turns into a new interpreter."""
        self._lock = threading.RLock()
        self._templates = [retry_start(lambda: Template.take(config, marking))]
        """The first template is the one in use, and the second is the spare."""
        self._former: list[Template] = []
        """These templates are no longer used. They stay open, because closing one would kill its workers."""
        self._parents: dict[int, Template] = {}
        self._spare_due = time.monotonic() + SPARE_AFTER_SECONDS

    @property
    def threads_at_fork(self) -> list[ThreadAtFork]:
        """The threads that the training process had when the present template was forked."""
        return next((template.threads_at_fork for template in list(self._templates)), [])

    def launch(self, descriptors: Descriptors, identity: ProcessIdentity) -> int:
        with self._lock:
            if not self._templates:
                raise TemplateLost
            try:
                pid = self._templates[0].launch(descriptors, identity, self.starts_afresh)
                self._parents[pid] = self._templates[0]
            except TemplateLost:
                self._former.append(self._templates.pop(0))
                raise TemplateReplaced from None
            return pid

    def exit_code(self, pid: int) -> int | None:
        if (code := self._parents[pid].exit_code(pid)) is not None:
            del self._parents[pid]
        return code

    def renew(self, config: WorkerConfig) -> None:
        """Replace the template with a new fork of the training process as it is now."""
        template = Template.take(config)
        with self._lock:
            self._former, self._templates = self._former + self._templates, [template]

    def maintain(self) -> None:
        """Forget the templates that have died, and make a spare when one is due."""
        with self._lock:
            for templates in (self._templates, self._former):
                for dead in [template for template in templates if template.has_died()]:
                    templates.remove(dead)
                    dead.close()
            if len(self._templates) == 1 and time.monotonic() >= self._spare_due:
                try:
                    self._templates.append(self._templates[0].copy())
                except (OSError, TemplateLost):
                    self._spare_due = time.monotonic() + SPARE_AFTER_SECONDS

    def close(self) -> None:
        with self._lock, contextlib.ExitStack() as stack:  # The newest is closed first, so that its parent reaps it.
            for template in self._former + self._templates:
                stack.callback(template.close)
            self._former, self._templates = [], []
