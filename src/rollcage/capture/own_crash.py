"""Makes the incident for a crash outside our workers, as in a training process or in one of torch's workers."""

from __future__ import annotations

import ast
import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import Any

import msgspec

from rollcage.capture import evidence, profiles
from rollcage.capture.context import Context, batches_noted, random_noted
from rollcage.capture.report import Report
from rollcage.capture.snapshot import Snapshot
from rollcage.records import events, messages, replay
from rollcage.records.incident import Evidence, Incident, new_incident
from rollcage.records.replay import Replay, StoredTaskRun
from rollcage.records.store import Store

_FETCHER = "/torch/utils/data/_utils/fetch.py"


def publish(report: Report) -> None:
    """Store and print the incident, and attach what `rollcage why` needs to repeat the last batches."""
    context = report.record("context", Context)
    incident, store = _incident(report, context), Store(Path(context.store))
    stored = False
    with contextlib.suppress(OSError, ValueError):
        store.save(incident)
        stored = True
    events.tell_of(incident, stored, own=True)
    sys.stderr.buffer.write(f"rollcage: {messages.describe(incident, stored)}\n".encode(errors="replace"))
    sys.stderr.flush()
    if stored:
        with contextlib.suppress(OSError):
            if incident.worker is None and incident.batch is not None:
                store.attach(incident.id, replay.SUFFIX, _replay(report, context, incident.batch).encode())
            store.save(profiles.with_profile(incident, store.directory))


def _incident(report: Report, context: Context) -> Incident:
    numbers, worker = report.numbers, context.worker
    found = evidence.gather(report, whole_stack=worker is None)
    # Another Python thread's crash is not about the sample that happened to be loading.
    loading_thread = numbers.get("loading_thread")
    loading = bool(loading_thread) and (loading_thread == numbers["thread"] or "Current thread" not in report.python)
    stage, samples = _from_torchs_frames(report)
    if loading and worker is None and not context.iterable:
        samples = _from_batch_notes(report) or samples
    if worker is not None:
        outcome = "This loader is only watched, so the worker is not replaced."
    elif loading:
        outcome = "A loader without workers cannot survive a crash. With num_workers=1 or more it can."
    else:
        outcome = "Only a loader's workers can be replaced, so this process ends."
    return new_incident(
        job=context.job,
        pid=numbers["pid"],
        rank=context.rank,
        worker=worker,
        loader=context.loader if loading or worker is not None else None,
        epoch=context.epoch if loading else None,
        batch=numbers["batch"] if loading else None,
        kind="crash",
        signal=signal.Signals(numbers["signal"]).name,
        message=report.text("message").strip() or _cpp_exception_text(),
        stage="main" if worker is None else stage,
        samples=samples,
        sample_name=_file_being_loaded(found) if len(samples) == 1 else None,
        action="died",
        explanation=[outcome],
        **msgspec.structs.asdict(found),
    )


def _cpp_exception_text() -> str:
    """Return the text of an uncaught C++ exception. It goes only to standard error, so that has to be a file."""
    with contextlib.suppress(OSError):
        if os.path.isfile("/proc/self/fd/2"):
            with open("/proc/self/fd/2", "rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - 1000))
                _, found, rest = log.read().decode(errors="replace").rpartition("terminate called")
                return (found + rest).strip() if found and rest.count("\n") <= 3 else ""
    return ""


def _from_batch_notes(report: Report) -> list[Any]:
    """Return the key of the sample that a loader without workers was fetching, or else those of its batch."""
    batches, position = batches_noted(report), report.numbers["position"]
    keys = [key[0] if isinstance(key, list) else key for batch in batches[-1:] for key in batch]
    return [keys[position]] if position < len(keys) else keys


def _replay(report: Report, context: Context, batch: int) -> Replay:
    """Return the recent batches as a Replay.

    Only the last has the generators' states, because the training loop draws from the same generators in between.
    """
    batches, position = batches_noted(report), report.numbers["position"]
    sources = [", ".join(key[0] if isinstance(key, list) else repr(key) for key in keys) for keys in batches]
    tasks = [f"[{source}]" if context.batched else source for source in sources]
    if context.iterable:
        task_runs = [StoredTaskRun(tasks=tasks[-1:], times=batch + 1)]
    else:
        task_runs = [StoredTaskRun(tasks=tasks[:-1]), StoredTaskRun(tasks=tasks[-1:], random=random_noted(report))]
    return Replay(
        task_runs=[task_run for task_run in task_runs if task_run.tasks],
        position=position if batches and position < len(batches[-1]) else None,
        batched=context.batched,
        default_collate=context.default_collate,
        samples_loaded=(batch + 1) * len(batches[-1] if batches else ()),
    )


def _from_torchs_frames(report: Report) -> tuple[str, list[Any]]:
    """Return the stage and the samples in one of torch's own iterators, read from the variables of its fetcher."""
    wanted = report.numbers["thread"] if "Current thread" in report.python else report.numbers["pid"]
    if _FETCHER not in report.python:
        return "init" if " in _worker_loop" in report.python and "/queues.py" not in report.python else "idle", []
    thread = Snapshot.of(report).thread(wanted)
    fetcher = [frame for frame in thread.python if frame.file.endswith(_FETCHER)] if thread else []
    variables = {name: value for frame in fetcher for name, value in frame.variables.items()}
    stage = "collate" if "data" in variables and not variables.get("_") else "fetch"
    with contextlib.suppress(KeyError, ValueError, SyntaxError):
        if stage == "fetch" and "idx" in variables:
            return stage, [ast.literal_eval(variables["idx"])]
        task = ast.literal_eval(variables["possibly_batched_index"])
        return stage, [key for key in (task if isinstance(task, list) else [task]) if key not in (None, ...)]
    return stage, []


def _file_being_loaded(found: Evidence) -> str | None:
    """Name a variable of `__getitem__` that holds the path of an existing file, with that path."""
    for frame in found.python_stack:
        for name, value in (frame.locals or {}).items() if frame.function == "__getitem__" else ():
            if value.startswith('"') and os.path.isfile(path := value.strip('"')):
                return f"{name}={path!r}"
    return None
