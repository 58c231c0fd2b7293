"""What happens as a loader starts an epoch, apart from loading: arming this process, and saying what to expect."""

from __future__ import annotations

from typing import Any

from rollcage import _torch
from rollcage.capture import context
from rollcage.loader import drill, quarantine
from rollcage.loader.bad_samples import BadSamples
from rollcage.loader.record import LoaderRecord
from rollcage.records import events, log, settings

_PLANS = {
    "replace": "A bad sample is replaced by another.",
    "skip": "A bad sample is skipped.",
    "raise": "A bad sample stops the job.",
}


def before_forking() -> None:
    """So that a process which a worker forks knows the job and its store too."""
    with log.guarded("watch this process"):
        context.watch_this_process(rank=_torch.rank())


def begin_epoch(ledger: LoaderRecord, dataset: Any, bad_samples: BadSamples, iterable: bool, workers: int) -> int:
    """Returns the epoch's number."""
    bad_samples.quarantined = ledger.quarantined = quarantine.keys_for(dataset, bad_samples.policy, ledger)
    if ledger.quarantined and not ledger.spare_keys:  # The very first batch may have nothing else.
        ledger.spare_keys = bad_samples.any_good_keys()
    epoch, ledger.epochs = ledger.epochs, ledger.epochs + 1
    with log.guarded("watch this process"):
        rank, loader, job = _torch.rank(), ledger.describe(dataset), settings.of_job()
        context.watch_this_process(rank=rank, loader=loader, epoch=epoch)
        report_loader(rank)
        if job.announce and not rank and log.first_time(loader):
            log.say(f"{'protecting' if workers else 'watching'} {loader}. {_plan(bad_samples, iterable, workers)}")
            if job.drill and not workers:
                drill.announce(loader, "not held: with num_workers=0 there is no worker to kill.")
    return epoch


def report_loader(rank: int | None) -> None:
    from rollcage.capture import uncaught

    if log.first_time(f"a loader on rank {rank}") and events.tell("loader", rank=rank):
        log.summarise_at_exit()
        uncaught.record_at_exit()


def _plan(bad_samples: BadSamples, iterable: bool, workers: int) -> str:
    if not workers:
        return "It has no workers, so a crash is reported but not survived."
    if iterable:
        return "It is iterable, so a dead worker is replaced if its stream can be resumed."
    if bad_samples.mode == "raise" and bad_samples.is_automatic:
        return "It is not known to shuffle, so a bad sample stops the job (--on-bad-sample replace goes on)."
    return _PLANS[bad_samples.mode]
