"""What the policy makes of bad samples during one epoch."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from rollcage import _torch
from rollcage.dataset import samplers
from rollcage.loader.amendment import Amendment
from rollcage.records import words
from rollcage.records.incident import WorkerError
from rollcage.records.keys import identity
from rollcage.records.policy import Policy
from rollcage.records.quarantine import key_cell

_OPTIONS = (
    "To go on without it, use Policy(on_bad_sample='replace') or `rollcage run --on-bad-sample replace`, which "
    "repeats another sample in its place, or 'skip', which shortens the batch."
)


@dataclass(frozen=True)
class Ruling:
    action: str
    """As in an Incident."""
    explanation: tuple[str, ...]


def auto_budget(samples: int) -> int:
    return max(5, min(1000, samples // 100))


class BadSamples:
    def __init__(self, policy: Policy, index_sampler: Any, batched: bool, dataset: Any) -> None:
        self.convicted: set[Hashable] = set()
        """Known to be bad for the whole of this epoch."""
        self.quarantined: dict[str, Any] = {}
        self.tasks_seen = 0
        self.outage_is_lasting = False
        self.policy = policy
        self._sampling = index_sampler, batched, dataset
        self.charged: set[Hashable] = set()

    @property
    def is_automatic(self) -> bool:
        return self.policy.on_bad_sample == "auto"

    @functools.cached_property
    def mode(self) -> str:
        if not self.is_automatic:
            return self.policy.on_bad_sample
        return "replace" if samplers.shuffles(self._sampling[0]) else "raise"

    @functools.cached_property
    def _known_size(self) -> int | None:
        return samplers.samples_per_epoch(*self._sampling)

    def epoch_size(self, batch_size: int) -> int:
        """The number of samples or, if the sampler does not say, the number so far."""
        return self._known_size or self.tasks_seen * batch_size

    def leave_out(self, batch: Amendment, position: int, alone: bool, spares: Sequence[Any]) -> Ruling:
        """Rule on one bad sample of `batch`, and amend the batch unless the ruling is to raise."""
        key = batch.keys[position]
        batch.bad |= batch.positions_of(key) if alone else {position}
        if (refusal := self.convict([key], len(batch.keys), alone)) is not None:
            return refusal
        if (obstacle := self.amend(batch, spares)) is not None:
            return obstacle
        verb, action = ("Replaced", "replaced") if self.mode == "replace" else ("Skipped", "skipped")
        scope = "" if alone else " in this batch"
        count = f"{len(self.charged):,} of {self._budget(len(batch.keys)):,} allowed"
        return Ruling(action, (f"{verb} it{scope} ({count}); training goes on.",))

    def is_out(self, key: Any) -> bool:
        return identity(key) in self.convicted or self.in_quarantine(key)

    def in_quarantine(self, key: Any) -> bool:
        return bool(self.quarantined) and key_cell(key) in self.quarantined

    def any_good_keys(self) -> list[Any]:
        keys = samplers.known_keys(self._sampling[0], self._sampling[2]) or ()
        return list(itertools.islice(itertools.filterfalse(self.in_quarantine, keys), 8))

    def keep_out(self, batch: Amendment, spares: Sequence[Any]) -> WorkerError | None:
        """Amend a batch that has samples in quarantine, or return the error to raise. They use up no budget."""
        batch.bad |= {position for position, key in enumerate(batch.keys) if self.in_quarantine(key)}
        ruling = self.convict([], len(batch.keys)) or self.amend(batch, spares)
        held = words.samples([key for key in batch.keys if self.in_quarantine(key)])
        lines = [words.printable(f"the quarantine has {held}"), *(ruling.explanation if ruling else ())]
        return None if ruling is None else WorkerError("\n  ".join(lines))

    def _budget(self, batch_size: int) -> int:
        given = self.policy.max_bad_samples
        return auto_budget(self.epoch_size(batch_size)) if given == "auto" else given

    def convict(self, keys: Sequence[Any], batch_size: int, alone: bool = True) -> Ruling | None:
        """Count these samples as bad. Returns a ruling to raise if the policy does not go on without them."""
        if alone:
            self.convicted.update(map(identity, keys))
        if self.mode == "raise":
            why = "Policy.on_bad_sample is 'raise'"
            if self.is_automatic:
                why = "this loader is not known to shuffle, so your code may rely on each row's position"
            return Ruling("raised", (f"Stopped: {why}.", f"Repair or remove the sample. {_OPTIONS}"))
        self.charged.update(map(identity, keys))
        if len(self.charged) > (budget := self._budget(batch_size)):
            why = f"Stopped: that is more bad samples than the {budget:,} allowed in one epoch."
            advice = "Check the data and its storage, or raise Policy(max_bad_samples=N) or --max-bad-samples."
            return Ruling("raised", (why, advice))
        return None

    def amend(self, batch: Amendment, spares: Sequence[Any]) -> Ruling | None:
        """Lay out the batch's rows again. Returns a ruling to raise if that cannot be done."""
        if self.mode == "replace":
            if batch.replace([key for key in spares if not self.is_out(key)]):
                return None
            return Ruling("raised", ("Stopped: no good sample is at hand to put in its place.", "Repair or remove it."))
        batch.skip()
        if batch.rows or not _torch.in_process_group():
            return None
        why = "Stopped: skipping it leaves an empty batch, and a rank with fewer batches would hang the others."
        return Ruling("raised", (why, "Use Policy(on_bad_sample='replace')."))
