"""One epoch of a loader, and what is done as it begins: arming this process, and saying what to expect."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from typing import Any

from rollcage import _torch
from rollcage.capture import context, uncaught
from rollcage.dataset import random_state, samplers
from rollcage.loader import drill, quarantine
from rollcage.loader.read_ahead import ReadAhead
from rollcage.loader.record import LoaderRecord
from rollcage.records import events, log, settings
from rollcage.records.policy import Policy
from rollcage.recovery.bad_samples import EpochBadSamples, mode_of
from rollcage.recovery.facts import LoaderFacts
from rollcage.recovery.outages import SURVEYED
from rollcage.recovery.record_rules import steps_over
from rollcage.transport.tasks import keys_in

_PLANS = {
    "replace": "A bad sample is replaced by another.",
    "skip": "A bad sample is skipped.",
    "raise": "A bad sample stops the job.",
}


class Epoch:
    """What the recovery rules need to know about an epoch."""

    def __init__(
        self,
        number: int,
        policy: Policy,
        record: LoaderRecord,
        index_sampler: Any = (),
        batched: bool = True,
        dataset: Any = (),
    ) -> None:
        self.number = number
        self.bad_samples = EpochBadSamples(record.bad_samples)
        self.tasks = 0
        """How many tasks the sampler has given so far."""
        self.read_ahead: ReadAhead | None = None
        """The iterator of a loader with `seeding="batch"` sets this."""
        self._policy, self._record = policy, record
        self._index_sampler, self._batched, self._dataset = index_sampler, batched, dataset

    def count_task(self) -> int:
        """Count one more task of the sampler's, and return its number."""
        self.tasks += 1
        return self.tasks - 1

    def continue_after(self, tasks: int) -> None:
        self.tasks = tasks

    def neighbours(self, number: int) -> list[list[Any]]:
        """Return the keys of the batches around this one, if the sampler is read far enough ahead to tell."""
        return [keys_in(task, self._batched) for task in self.read_ahead.neighbours(number)] if self.read_ahead else []

    @functools.cached_property
    def _shuffles(self) -> bool:
        return self._policy.on_bad_sample == "auto" and samplers.shuffles(self._index_sampler)

    @functools.cached_property
    def _size(self) -> int | None:
        with random_state.kept():  # A sampler may shuffle in order to count its batches.
            return samplers.samples_per_epoch(self._index_sampler, self._batched, self._dataset)

    @functools.cached_property
    def length(self) -> int | None:
        """The number of tasks that the sampler will give, if it says so."""
        with random_state.kept(), contextlib.suppress(Exception):
            return len(self._index_sampler)
        return None

    @functools.cached_property
    def keys_from_all_over(self) -> list[Any]:
        """Some keys from all over the dataset, or none if the sampler's keys are not known."""
        with log.guarded("list the sampler's keys"):
            return samplers.spread(samplers.known_keys(self._index_sampler, self._dataset), SURVEYED)
        return []

    @property
    def mode(self) -> str:
        return mode_of(self._policy, self._shuffles)

    def facts(self, **others: Any) -> LoaderFacts:
        return LoaderFacts(
            bad_samples=self.bad_samples,
            epoch=self.number,
            shuffles=self._shuffles,
            epoch_size=lambda: self._size,
            tasks_in_epoch=self.tasks,
            batches=self._record.batches,
            now=time.monotonic(),
            built_at=self._record.made_at,
            left_out=self._record.samples_left_out,
            in_process_group=_torch.in_process_group(),
            **others,
        )


def begin(record: LoaderRecord, policy: Policy, iterator: Any, iterable: bool) -> Epoch:
    """Begin the next epoch of one of our iterators, whose attributes are those of torch's base class."""
    dataset, index_sampler, workers = iterator._dataset, iterator._index_sampler, iterator._num_workers
    index_sampler = samplers.one_pass_of(index_sampler)
    quarantine.match(dataset, policy, record)
    if not workers:
        quarantine.warn_without_workers(dataset, policy, record)
    bad_samples = record.bad_samples
    if bad_samples.quarantined and not bad_samples.spare_keys:  # The very first batch may have no other stand-in.
        keys = samplers.known_keys(index_sampler, dataset) or ()
        bad_samples.set_spare_keys(list(itertools.islice(itertools.filterfalse(bad_samples.in_quarantine, keys), 8)))
    epoch = Epoch(record.count_epoch(dataset), policy, record, index_sampler, iterator._auto_collation, dataset)
    with log.guarded("watch this process"):
        rank, loader, job = _torch.rank(), record.describe(dataset), settings.of_job()
        context.watch_this_process(rank=rank, loader=loader, epoch=epoch.number)
        report_loader(rank)
        if job.announce and not rank and log.first_time(loader):
            log.say(f"{'protecting' if workers else 'watching'} {loader}. {_plan(epoch, policy, iterable, workers)}")
            if job.drill and not workers:
                drill.announce(loader, "not held: with num_workers=0 there is no worker to kill.")
    return epoch


def before_forking() -> None:
    """Arm this process before it has workers, so that whatever they fork knows the job and its store too."""
    with log.guarded("watch this process"):
        context.watch_this_process(rank=_torch.rank())


def report_loader(rank: int | None) -> None:
    """Tell `rollcage run` that this process has a loader, so that its summary counts the process as a rank."""
    if log.first_time(f"a loader on rank {rank}") and events.tell("loader", rank=rank):
        log.summarise_at_exit()
        uncaught.record_at_exit()


def _plan(epoch: Epoch, policy: Policy, iterable: bool, workers: int) -> str:
    if not workers:
        return "It has no workers, so a crash is reported but not survived."
    if iterable:
        bad = (
            "is stepped over if it can be named"
            if steps_over(policy)
            else "stops the job (--on-bad-sample skip goes on)"
        )
        return f"It is iterable, so a dead worker is replaced if its stream can be resumed. A bad record {bad}."
    if epoch.mode == "raise" and policy.on_bad_sample == "auto":
        return "It is not known to shuffle, so a bad sample stops the job (--on-bad-sample replace goes on)."
    return _PLANS[epoch.mode]
