"""Works out from a stack what a stream's own generator was reading, where no step has named the record."""

from __future__ import annotations

import ast
import dataclasses
import os
from collections.abc import Sequence

from rollcage.capture import source_code
from rollcage.records import messages
from rollcage.records.failure import Failure
from rollcage.records.incident import Frame


def with_hints(failure: Failure) -> Failure:
    """Return the failure with a name for its record from the variables, and the loop as it would read if wrapped."""
    if failure.record is not None or failure.stage != "fetch":
        return failure
    frames = [frame for frame in reversed(failure.evidence.python_stack) if messages.is_users(frame)]
    name, line = failure.sample_name or _file_in(frames), None
    for frame in frames:
        if (loop := _loop_around(frame)) is not None:
            target, source = ast.unparse(loop.target), ast.unparse(loop.iter)
            if "samples(" not in source:
                line = f"{messages.file_name(frame.file)}:{loop.lineno}   for {target} in rollcage.samples({source}):"
            if name is None and (value := (frame.locals or {}).get(target)) is not None:
                name = f"{target}={value}"
            break
    return dataclasses.replace(failure, sample_name=name, wrapped_loop=line)


def _file_in(frames: Sequence[Frame]) -> str | None:
    for frame in frames:
        for value in (frame.locals or {}).values():
            if value[:1] in "'\"" and os.path.isfile(path := value[1:-1]):
                return f"path={path!r}"
    return None


def _loop_around(frame: Frame) -> ast.For | None:
    """Return the innermost loop that yields and has the frame's line in its body."""
    loops = [
        node
        for node in source_code.nodes_in(frame.file or "")
        if isinstance(node, ast.For)
        and node.body[0].lineno <= (frame.line or 0) <= (node.body[-1].end_lineno or 0)
        and any(isinstance(part, ast.Yield | ast.YieldFrom) for part in ast.walk(node))
    ]
    return max(loops, key=lambda loop: loop.lineno, default=None)
