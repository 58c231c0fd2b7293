"""Notes which file a stream's own code is at, for one batch that has killed a worker where no step named the record."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from rollcage.dataset import sample_names
from rollcage.records import messages
from rollcage.records.incident import Frame
from rollcage.worker.record_marks import RecordMarks

_MOST_LINES = 100_000


@contextlib.contextmanager
def watching(marks: RecordMarks) -> Iterator[None]:
    """Mark the latest file whose path is in a variable of the user's code, since native code opens it unseen."""
    seen: set[str] = set()
    lines = _MOST_LINES

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        nonlocal lines
        if event == "call" and not messages.is_users(Frame("", frame.f_code.co_filename)):
            return None
        if (lines := lines - 1) <= 0:  # The name would go stale from here on.
            sys.settrace(None)
            marks.name_only(None)
            return None
        with contextlib.suppress(Exception):
            for path in filter(None, map(sample_names.as_path, list(frame.f_locals.values()))):
                if path not in seen and not path.endswith(".py") and ("://" in path or os.path.isfile(path)):
                    marks.name_only(f"path={path.partition('?')[0]!r}")
                seen.add(path)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)
        marks.name_only(None)
