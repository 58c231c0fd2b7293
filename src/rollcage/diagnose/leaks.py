"""Names what leaks in a worker: the container and the line for Python objects, and the library for native memory."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable

from rollcage.diagnose import damage_reports
from rollcage.diagnose.leak_watcher import Leak, LeakWatcher
from rollcage.records import messages, words
from rollcage.records.protocol import Trial
from rollcage.supervisor.trials import Outcome

_SPARE_TASKS = 4
_MOST_FRAMES = 8
_TRIAL_FAILED = (
    "The trial that looked for what holds the memory failed too. That search takes memory of its own, so "
    "`rollcage why` may get further under a higher limit."
)


def find(
    run: Callable[[Trial], Outcome], trial: Trial, most_growth: float, seconds: float, counts_mapped: bool = False
) -> Leak:
    """Have `run` run the trial with a watcher, and return what that could show. It may be nothing.

    The trial's tasks should all differ, as a cache does not grow on a key that it has. It grows by about `most_growth`
    bytes and loads for about `seconds`, to which the search adds a few. With `counts_mapped`, untouched memory counts.
    """
    tasks = sum(len(task_run.tasks) * task_run.times for task_run in trial.task_runs)
    watched = dataclasses.replace(
        trial,
        watcher=LeakWatcher(tasks, most_growth, seconds, counts_mapped),
        rounds_until=tasks + _SPARE_TASKS,
        most_seconds=math.inf,
        hang_seconds=max(60.0, seconds),
        checksums=False,
    )
    outcome = run(watched)
    answers: list[Leak] = outcome.answers
    return answers[-1] if answers else Leak(missing=_TRIAL_FAILED if outcome.failure else None)


def _place(leak: Leak) -> str | None:
    return f"{messages.file_name(leak.line.file)}:{leak.line.line}" if leak.line else None


def _libraries(leak: Leak) -> str:
    """Return words such as "libavutil.so, called by libdecoder.so (decoder 1.0)"."""
    names = dict.fromkeys(os.path.basename(frame.module or "") for frame in leak.native_stack)
    return ", called by ".join(names) + (f" ({leak.package})" if leak.package else "")


def library(leak: Leak) -> str | None:
    """Return the path of the library that leaks, unless there are several and it may be any of them."""
    paths = {frame.module for frame in leak.native_stack}
    return paths.pop() if len(paths) == 1 else None


def summary(leak: Leak) -> str | None:
    """Return a sentence that names what leaks, or None if nothing was shown."""
    place = _place(leak)
    if leak.container:
        return f"It is kept in {leak.container}" + (f", which {place} adds to." if place else ".")
    if leak.native_stack:
        return f"It is native memory that {_libraries(leak)} allocates" + (f" when {place} calls it." if place else ".")
    return f"It is allocated at {place}; what keeps it was not found." if place else None


def evidence(leak: Leak) -> list[str]:
    """Return the sentences that say how the leak was found, or what is missing for that."""
    if leak.missing:
        return [leak.missing]
    grew = f"While a trial grew by {words.size(leak.grown)}"
    if leak.container:
        entries = words.counted(leak.entries, "entry", "entries")
        return [f"{grew}, {leak.container} gained {entries}. Taking those out gave {words.size(leak.explained)} back."]
    if leak.native_stack or leak.line:
        no_owner = " No Python objects piled up with it." * bool(leak.native_stack)
        return [f"{grew}, {words.size(leak.explained)} was allocated there and not freed.{no_owner}"]
    return []


def stack(leak: Leak) -> list[str]:
    """Return the code that leaks as lines of text, innermost first."""
    lines = [damage_reports.frame_line(frame) for frame in leak.native_stack[:_MOST_FRAMES]]
    return lines + ([messages.frame_line(leak.line)] if leak.line else [])


def cure(leak: Leak) -> str | None:
    """Return the change to make, without a full stop, or None if nothing was shown."""
    place = _place(leak)
    if leak.container:
        return f"Give {leak.container} a bound, or stop adding to it" + (f" at {place}" if place else "")
    if leak.native_stack:
        return (
            f"Close or free what {place or 'the dataset'} gets from {_libraries(leak)}. If there is nothing to close, "
            "the leak is that code's own: try another version, and report it"
        )
    return f"Bound or drop whatever keeps the results of {place}" if place else None
