"""A worker's standard error, passed on to ours, with its end kept."""

from __future__ import annotations

import contextlib
import io
import os
import threading

_KEPT_BYTES = 4096
_KEPT_LINES = 12


class StderrTail:
    """Has a lock of its own, so that the pipe is still read while another thread is busy with the worker."""

    def __init__(self, pipe: io.FileIO, echo: bool) -> None:
        os.set_blocking(pipe.fileno(), False)
        self.pipe = pipe
        self.echo = echo
        self.ended = False
        """Whether there is nothing more to read, because every writer has gone or the pipe is closed."""
        self._lock = threading.RLock()
        self._tail = b""

    def drain(self) -> None:
        with self._lock:
            # Bounded, so that a worker which never stops writing cannot hold the caller.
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
