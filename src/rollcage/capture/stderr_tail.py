"""Passes a worker's standard error on to ours, and keeps its last lines for the incident."""

from __future__ import annotations

import contextlib
import io
import os
import threading

_KEPT_BYTES = 4096
_KEPT_LINES = 12


class StderrTail:
    """Reads the pipe of one worker. Its own lock lets it do so while another thread is busy with that worker."""

    def __init__(self, pipe: io.FileIO, echo: bool) -> None:
        os.set_blocking(pipe.fileno(), False)
        self.pipe = pipe
        self.echo = echo
        self.ended = False
        """This is true when there is nothing more to read, because every writer has gone or the pipe is closed."""
        self._lock = threading.RLock()
        self._tail = b""

    def drain(self) -> None:
        """Read what is in the pipe now, without waiting."""
        with self._lock:
            # The loop is bounded, so that a worker which never stops writing cannot hold up the caller.
            for _ in range(32):
                chunk = b"" if self.pipe.closed else self.pipe.read(1 << 16)
                if not chunk:
                    self.ended = chunk is not None
                    return
                self._tail = (self._tail + chunk)[-_KEPT_BYTES:]
                with contextlib.suppress(OSError):
                    while self.echo and chunk:
                        chunk = chunk[os.write(2, chunk) :]

    def copy(self) -> io.FileIO | None:
        """Return another descriptor for the pipe, or None if it has ended. Raises OSError."""
        with self._lock:
            return None if self.ended else io.FileIO(os.dup(self.pipe.fileno()), "r")

    def close(self) -> None:
        with self._lock:
            self.ended = True
            self.pipe.close()

    def text(self) -> str:
        return "\n".join(self._tail.decode(errors="replace").strip().splitlines()[-_KEPT_LINES:])
