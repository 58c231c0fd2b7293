"""A running job, and all that it has told so far."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections import defaultdict

import msgspec

STUCK_SECONDS = 180
"""With no batch. The waits between the retries of one add up to 60 s, and so may a search for the cause."""


class Stuck(Exception):
    pass


class Watch:
    def __init__(self, plan, *arguments, folder=None, **options):
        self.batches = defaultdict(list)
        self.events = defaultdict(list)
        self.resource_use = []
        """What the job held at the end of each epoch."""
        self._folder, self._count = folder, 0
        self._news = threading.Condition()
        command = [sys.executable, "-X", "faulthandler", "-m", "tests.soak.job", msgspec.json.encode(plan), *arguments]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True, **options)
        self.pid = self._process.pid
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self._process.stdout as lines:
            for kind, *fields in map(json.loads, lines):
                with self._news:
                    if kind == "batch":
                        self.batches[fields[0]].append(fields[1:])
                        self._count += 1
                    elif kind == "epoch":
                        self.resource_use.append(fields[0] | {"deaths": len(self.events["death"])})
                    else:
                        self.events[kind].append(fields)
                    self._news.notify_all()

    def is_running(self):
        return self._process.poll() is None

    def await_batches(self, count):
        with self._news:
            wanted = self._count + count
            silent = 0
            while self._count < wanted and self.is_running():
                before = self._count
                silent = 0 if self._news.wait_for(lambda before=before: self._count > before, 0.2) else silent + 0.2
                if silent > STUCK_SECONDS:
                    raise Stuck

    @contextlib.contextmanager
    def lingering(self):
        """The training loop stays in its step, as for a checkpoint."""
        (flag := self._folder / "linger").touch()
        try:
            yield
        finally:
            flag.unlink()

    def finish(self):
        """Returns the exit status."""
        while self.is_running():
            self.await_batches(1)
        return self._process.returncode

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        self._reader.join()
