"""Defines `rollcage.check`, which builds the target in other processes, and runs the experiments there."""

from __future__ import annotations

import functools
import math
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rollcage import _torch
from rollcage.checker import children, process_group, ranks, script, traces
from rollcage.checker.experiments import Experiments, NothingLoads, Untested
from rollcage.checker.kinds import (
    cloned_generator,
    duplicated_stream,
    growing_memory,
    repeated_epoch,
    shared_file_offset,
    uneven_ranks,
)
from rollcage.checker.pipeline import Pipeline
from rollcage.checker.process_group import Questions
from rollcage.checker.rank_record import Rank
from rollcage.dataset import labels, samplers
from rollcage.dataset.target import TargetError, is_built_by_resolving, resolve
from rollcage.records.check import CheckResult, Finding

_SECONDS = 45.0
"""This leaves the command time to import torch, and to end within a minute."""
_LEAST_SECONDS = 20.0
"""The experiments get this long, however long the target has taken to build."""
_SHARE_OF_RANKS = 0.45
_DEFAULT_RANKS, _MOST_RANKS = 2, 8
_IN_ONE_PROCESS = (shared_file_offset, duplicated_stream, cloned_generator, repeated_epoch, growing_memory)
_AMONG_RANKS = (uneven_ranks, duplicated_stream, cloned_generator)

_Entry = Finding | str


class CannotCheck(RuntimeError):
    """The check could not be done. The text says why."""


class _Built(NamedTuple):
    """Describes the target once it has been built."""

    dataset: str
    deadline: float
    seconds: float
    """Building it took this long."""
    seems_distributed: bool
    """This is true if something other than a question for the rank shows that the job is distributed."""
    why_no_ranks: str | None
    seeds_batches: bool


def check(target: Any) -> CheckResult:
    """Find, by experiment, the faults of a data pipeline that give no error. It takes under a minute.

    All of the user's code runs in other processes, so the target and this process are left as they were.

    Args:
        target: A loader; a dataset, which is tried with two workers; a function that returns one; or a name such as
            "train.py:make_loader". Ranks can be simulated only with a function or a name.

    Raises:
        ValueError: The target cannot be used.
        RuntimeError: Building the target fails, or no sample loads.
    """
    if multiprocessing.current_process().daemon:
        raise CannotCheck("a daemonic process cannot start the processes of a check. Run `rollcage check` by itself.")
    began, size = time.monotonic(), _world_size()
    with tempfile.TemporaryDirectory(prefix="rollcage-check-") as scratch:
        folder = Path(scratch)
        questions = Questions(folder)
        built, entries = _alone(target, began, questions, folder, size)
        is_meant = built.seems_distributed or questions.has_asked("user")
        if size != 1 and (is_meant or questions.has_asked("library")):
            entries += _with_ranks(target, built, folder, size or _DEFAULT_RANKS, is_meant)
    findings = {one.message: one for one in entries if isinstance(one, Finding)}
    untested = dict.fromkeys(one for one in entries if isinstance(one, str))
    return CheckResult(dataset=built.dataset, findings=list(findings.values()), untested=list(untested))


def _world_size() -> int | None:
    """Return the number of ranks that the user has asked for, if any."""
    if not (text := os.environ.get("WORLD_SIZE", "")) or _torch.in_process_group():
        return None
    if not text.isdecimal() or not 1 <= int(text) <= _MOST_RANKS:
        raise TargetError(f"WORLD_SIZE is {text!r}. Unset it, or give a number of ranks from 1 to {_MOST_RANKS}.")
    return int(text)


def _results(kind: str, examine: Callable[[], Iterable[_Entry]]) -> Iterator[_Entry]:
    """Yield an experiment's findings, and its reasons for not testing as whole sentences that begin with the kind."""
    try:
        for entry in examine():
            yield entry if isinstance(entry, Finding) else f"{kind}: {entry}."
    except Untested as reason:
        yield f"{kind}: {reason}."
    except Exception as error:
        yield f"{kind}: the experiment failed with {children.described(error)}."


def _alone(
    target: Any, began: float, questions: Questions, folder: Path, size: int | None
) -> tuple[_Built, list[_Entry]]:
    """Run the experiments of a job with one process."""
    for in_group in (False, True):
        job = functools.partial(_examine, target, began, questions, folder / f"alone-{in_group}", size, in_group)
        outcome = children.run_all([job], math.inf)[0]
        first, *entries = outcome.values or [CannotCheck(f"the process that built the target {outcome.ending}.")]
        if isinstance(first, _Built):
            ended = [f"The process that ran the experiments {outcome.ending}."] * (outcome.ending is not None)
            return first, entries + ended
        # A target that asks for its rank may work only in a process group.
        if not questions.has_asked("user") or _torch.in_process_group():
            break
    raise first


def _examine(
    target: Any, began: float, questions: Questions, store: Path, size: int | None, in_group: bool
) -> Iterator[Any]:
    """Run in a new process. Yields a `_Built` and then the results, or else an exception."""
    in_real_group, start = _torch.in_process_group(), time.monotonic()
    if in_group:
        process_group.join(store, 0, 1)
    elif not in_real_group:
        process_group.stay_alone(store, questions)
    questions.listen()
    try:
        is_rebuilt = is_built_by_resolving(target)
        built = Pipeline.of(resolve(target))
        seconds, questions.counts_libraries = time.monotonic() - start, True
        deadline = max(began + _SECONDS, time.monotonic() + _LEAST_SECONDS)
        experiments = Experiments(built, deadline)
    except TargetError as error:
        yield error
        return
    except NothingLoads as reason:
        yield CannotCheck(f"no sample could be loaded: {reason}. `rollcage scan` names the samples that fail.")
        return
    except Exception:
        yield CannotCheck(f"building the target failed.\n{traceback.format_exc().rstrip()}")
        return
    file = script.of(target, built)
    is_asked = questions.has_asked("user") or questions.has_asked("library")
    takes_rank = file.has_parameters or _has_shares(built)
    is_distributed = size != 1 and bool(size or _has_shares(built) or (file.starts_ranks and built.iterable))
    if in_real_group:
        why_no_ranks: str | None = "this process is in a process group already; run the check by itself"
    elif not is_rebuilt and (is_distributed or not built.iterable):
        why_no_ranks = "the target is built already; give a function that builds it, so that each rank can call that"
    else:
        why_no_ranks = _why_no_ranks(built, file, questions.has_asked("user") or (is_asked and not takes_rank))
    if size != 1 and why_no_ranks is None and (is_distributed or is_asked):
        experiments.deadline -= _SHARE_OF_RANKS * experiments.seconds_left
    yield _Built(labels.described(built.dataset), deadline, seconds, is_distributed, why_no_ranks, built.seeds_batches)
    for kind in _IN_ONE_PROCESS:
        yield from _results(kind.KIND, functools.partial(kind.examine, experiments))
    yield from _results(repeated_epoch.KIND, functools.partial(repeated_epoch.forgotten_set_epoch, built, file))


def _has_shares(built: Pipeline) -> bool:
    return any(hasattr(layer, "num_replicas") for layer in samplers.layers_of(built.index_sampler))


def _why_no_ranks(built: Pipeline, file: script.Script, is_asked: bool) -> str | None:
    """Say why simulated ranks could be unlike the job's real ones, if there is a reason."""
    if built.has_own_iterator and not built.is_wrapped:
        return "the loader has an iterator of its own, which may divide the batches among them"
    if file.has_default_rank:
        return "the target takes its rank as an argument; name a function that passes `torch.distributed.get_rank()`"
    if not is_asked and (_has_shares(built) or file.may_be_given_rank):
        return "the target never asks for its rank; have it read `torch.distributed.get_rank()` or RANK"
    return None


def _with_ranks(target: Any, built: _Built, folder: Path, size: int, is_meant: bool) -> list[_Entry]:
    """Run the experiments of a job with several ranks. `is_meant` is false if only a library has asked for the rank."""
    why, seconds = built.why_no_ranks, built.deadline - time.monotonic()
    if why is None and seconds < built.seconds + 2:
        why = "the time ran out"
    if why is None:
        jobs = [
            functools.partial(ranks.observe, target, number, size, folder / "ranks", built.deadline - 1)
            for number in range(size)
        ]
        outcomes = children.run_all(jobs, seconds + 1)
        why = next((f"rank {number} {one.ending}" for number, one in enumerate(outcomes) if not one.values), None)
    if why is not None:
        kinds = ", ".join(kind.KIND for kind in _AMONG_RANKS)
        return [f"{kinds}: ranks were not compared, because {why.rstrip('.')}."] * is_meant
    found: list[Rank] = [outcome.values[-1] for outcome in outcomes]
    if not is_meant and not _are_divided(found):
        return []
    entries = list(_results(repeated_epoch.KIND, lambda: found[0].about_order))
    for kind in _AMONG_RANKS:
        if not (kind is cloned_generator and built.seeds_batches):
            entries += _results(kind.KIND, functools.partial(kind.among_ranks, found))
    return entries


def _are_divided(found: list[Rank]) -> bool:
    """Return whether the ranks have different records, as they do when a library has been told to divide them."""
    one, other = ({r for trace in (rank.epochs or [[]])[0] for r in traces.loaded(trace)} for rank in found[:2])
    return bool(one or other) and not one & other
