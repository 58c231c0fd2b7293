"""Recovery for map-style datasets, where a failure may be one sample's fault."""

from __future__ import annotations

import contextlib
import pickle
from typing import Any

from rollcage.diagnose.sample_trials import SampleTrials
from rollcage.loader.amendment import Amendment
from rollcage.loader.bad_samples import BadSamples
from rollcage.loader.history import MapHistory
from rollcage.loader.lane import DROPPED, FAILED, Item, Lane, Trouble
from rollcage.loader.record import KnownBadSample
from rollcage.loader.recovery import Recovery
from rollcage.records import protocol, words
from rollcage.records.failure import Failure
from rollcage.records.incident import Incident
from rollcage.records.keys import identity
from rollcage.records.protocol import Reply, Resume
from rollcage.recovery.blame import BlameRequest, BlameResult, Keys, repeats_needed
from rollcage.recovery.questions import SampleName
from rollcage.supervisor.launcher import TemplateLost
from rollcage.supervisor.trials import OutOfTime
from rollcage.transport.tasks import TaskPickler, keys_in

LISTED_EXCEPTION = "Policy.skip_exceptions marks that as a bad sample."

_OTHER_SEEDS = (
    "The dataset now gives a generator another seed than before, as from the epoch or the clock, so it is left to "
    "seed that one afresh. If it does so once in each epoch, and this one had not begun, nothing has changed."
)


class MapRecovery(Recovery):
    bad_samples: BadSamples
    pickler: TaskPickler

    def needs_trial(self, task: Any) -> bool:
        """Whether `screen` may have to recheck a sample."""
        names = set(map(identity, keys_in(task, self._config.batched))) - self.bad_samples.convicted
        return not names.isdisjoint(self._ledger.convictions)

    def screen(self, item: Item, task: Any) -> None:
        """Before an item is ordered, take out of it the samples that are known to be bad."""
        convictions, epoch = self._ledger.convictions, self.bad_samples
        keys = keys_in(task, self._config.batched)
        if epoch.quarantined and any(map(epoch.in_quarantine, keys)):
            if refusal := epoch.keep_out(self._batch(item), self._spares(item)):
                item.lane.settle(item, FAILED, refusal)
                return
            self._rewrite(item)
            keys = [row.key for row in self._batch(item).rows]
        for key in keys if convictions else ():
            if (conviction := convictions.get(name := identity(key))) is None:
                continue
            batch = self._batch(item)
            if name not in epoch.convicted and not self._still_guilty(item, conviction):
                del convictions[name]
            elif positions := batch.positions_of(key) - batch.bad:
                ruling = epoch.leave_out(batch, min(positions), True, self._spares(item))
                if ruling.action == "raised":
                    error = self._reporter.revise(conviction.incident, "raised", ruling.explanation)
                    item.lane.settle(item, FAILED, error)
                    return
                self._rewrite(item)

    def _still_guilty(self, item: Item, conviction: KnownBadSample) -> bool:
        """An exception is cheaper to meet again than to try, and with "raise" nothing is left out anyway."""
        if not conviction.delayed and (conviction.failure.kind == "exception" or self.bad_samples.mode == "raise"):
            return False
        try:
            sample_trials = self._tribunal(item)
            if conviction.delayed:  # Alone it would pass, damaged or not.
                return sample_trials.listed_name(conviction.key) == conviction.listed_name
            return sample_trials.recheck(conviction.key, conviction.failure, conviction.listed_name)
        except (OutOfTime, OSError, TemplateLost):
            return conviction.delayed

    def _keys(self, task: bytes) -> Keys:
        return keys_in(pickle.loads(task), self._config.batched)

    def _batch(self, item: Item) -> Amendment:
        trouble = item.trouble = item.trouble or Trouble()
        trouble.batch = trouble.batch or Amendment(pickle.loads(item.payload), self._config.batched)
        return trouble.batch

    def _rewrite(self, item: Item) -> None:
        batch = self._batch(item)
        if batch.rows:
            item.payload = self.pickler.dumps(batch.task)
        else:
            item.lane.settle(item, DROPPED)

    def _tribunal(self, item: Item) -> SampleTrials:
        history = item.lane.history
        assert isinstance(history, MapHistory)
        return SampleTrials(
            self._pool, item.lane.id, history.latest(), self._batch(item).task_of, self.pickler, self.deadline
        )

    def _other_batches(self, item: Item) -> list[Keys]:
        """Those that have loaded, starting with this worker's last, and then those that are yet to."""
        lanes = sorted(self._lanes, key=lambda lane: lane is not item.lane)
        made = [self._keys(lane.last_good) for lane in lanes[:3] if lane.last_good]
        waiting = [other for lane in lanes for other in lane.pending if other is not item and other.number is not None]
        coming = [self._keys(other.payload) for other in waiting[-3:]]
        convicted = self._ledger.convictions
        batches = [*made, self._ledger.spare_keys, *coming]
        return [good for keys in batches if (good := [key for key in keys if identity(key) not in convicted])]

    def _spares(self, item: Item) -> Keys:
        return [key for keys in self._other_batches(item) for key in keys]

    def _after_death(self, lane: Lane, item: Item, failure: Failure, incident: Incident) -> None:
        if item.number is None or failure.serial != item.serial or failure.stage in ("init", "idle"):
            self._retry(lane, item, failure, incident)
        elif not self._redraws(lane, item, failure, incident):
            if (found := self._blame(lane, item, failure, incident)) is None:
                return
            batch = self._batch(item)
            rows = batch.rows if failure.position is None else batch.rows[failure.position : failure.position + 1]
            first_change = not batch.borrowing
            involved = failure.kind != "killed" and any(row.stand_in for row in rows)
            if involved and self._change_stand_ins(item) and first_change:
                self._publish(lane, incident, "retried", [*found, "Took its stand-in from another batch instead."])
            else:
                self._retry(lane, item, failure, incident, found)

    def _redraws(self, lane: Lane, item: Item, failure: Failure, incident: Incident) -> bool:
        """After a second death at one place that was no sample's fault: is it the random draws'?"""
        trouble = item.trouble
        assert trouble is not None
        previous = trouble.last_failure
        again = previous is not None and failure.is_like(previous) and previous.position == failure.position
        if not again or not trouble.acquitted or trouble.redraw > 3 * self._policy.max_retries:
            return False
        try:
            fatal = self._tribunal(item).test_draws(
                [row.key for row in self._batch(item).rows],
                failure,
                trouble.redraw,
                self._repeats(item, whole_batch=True),
            )
        except (OSError, TemplateLost):
            return False
        if fatal is None:
            return False
        trouble.redraw = fatal.redraw
        lines = ["In fresh workers the batch fails with the random draws that it got, and loads with others."]
        if fatal.last_file:
            lines.append(f"With those draws it reaches {fatal.last_file!r} and gets no further.")
        lines.append("It is redone with other draws, and no sample is left out; training goes on.")
        self._publish(lane, incident, "retried", lines)
        return True

    def _repeats(self, item: Item, whole_batch: bool) -> int:
        size = len(self._batch(item).keys)
        per_attempt = size if whole_batch else 1
        attempts, per_epoch = (self._ledger.batches + 1) * size, self.bad_samples.epoch_size(size)
        return repeats_needed(self._ledger.unexplained_deaths, attempts // per_attempt, per_epoch // per_attempt)

    def _after_reply(self, lane: Lane, reply: Reply) -> None:
        """A new worker has used other seeds, or a batch was rejected for one of the policy's exceptions."""
        if reply.kind == protocol.DIVERGED:
            self.dismiss(lane)
            lane.seeds_have_changed = True
            lane.report_inexact(_OTHER_SEEDS)
            return
        item, failure = lane.pending[0], reply.body
        self._batch(item)
        assert item.trouble is not None
        try:
            unexplained = self._blame(lane, item, failure, self._reporter.draft_in(lane, failure)) is not None
        except OutOfTime:
            unexplained = True
        if unexplained:
            item.trouble.deaths += 1
            if item.trouble.deaths > self._policy.max_retries or not self._change_stand_ins(item):
                item.order = protocol.TASK_UNFILTERED  # No sample is at fault: it propagates, as in torch.
        if not lane.retired:
            self._screen_pending(lane)
            lane.rewind()

    def _change_stand_ins(self, item: Item) -> bool:
        batch = self._batch(item)
        if not batch.has_stand_ins:
            return False
        batch.distrust_stand_ins()
        self.bad_samples.amend(batch, self._spares(item))
        self._rewrite(item)
        return True

    def _blame(self, lane: Lane, item: Item, failure: Failure, incident: Incident) -> list[str] | None:
        """Convict a sample and act on that, or else return what was found."""
        batch, trouble = self._batch(item), item.trouble
        assert trouble is not None
        if failure.position is None:
            positions = [row.position for row in batch.rows if not row.stand_in]
        else:
            positions = [own] if (own := batch.answerable_for(failure.position)) is not None else []
        if not positions:
            return ["It was standing in for a bad sample, and a stand-in is never blamed."]
        suspects = [batch.keys[position] for position in positions]
        known = [n for n, key in enumerate(suspects) if identity(key) in self.bad_samples.convicted]
        name = SampleName()
        if known:  # It was ordered before its conviction in another batch.
            blame_result = BlameResult(
                text="It holds a sample already found to be bad.", culprit=known[0], alone=True, suspects=suspects
            )
        elif failure.kind == "exception" and failure.position is not None:
            blame_result = BlameResult(text=LISTED_EXCEPTION, culprit=0, alone=True, suspects=suspects)
            name = SampleName(failure.sample_name)
        elif trouble.everything_fails and trouble.deaths < self._policy.max_retries:
            return []  # One more round comes before giving up, in case an outage has hidden a bad sample.
        else:
            try:
                blame_result, name = self._try(item, failure, suspects)
            except (OSError, TemplateLost):
                return ["No trial could be started, so no sample was blamed."]
        trouble.blame_result, finding = blame_result, blame_result
        trouble.everything_fails, trouble.sample_name = finding.everything_fails, name.text
        trouble.acquitted = finding.culprit is None and not finding.everything_fails
        if finding.control:
            self._ledger.spare_keys = finding.control
        if finding.culprit is None:
            return [finding.text]
        batch.distrust([suspects[index] for index in finding.companions])
        self._sentence(item, positions[finding.culprit], finding, failure, incident, name)
        return None

    def _try(self, item: Item, failure: Failure, suspects: Keys) -> tuple[BlameResult, SampleName]:
        batch, position, trouble = self._batch(item), failure.position, item.trouble
        assert trouble is not None
        guilty = {identity(key) for key in suspects}
        controls = [[row.key] for row in batch.rows[: position or 0][-1:]] + self._other_batches(item)
        controls += [[row.key] for row in batch.rows[-2:] if position is not None or len(batch.rows) > 1]
        if position is None:  # A batch that shares a sample with this one is still another batch.
            controls = [keys for keys in controls if list(map(identity, keys)) != list(map(identity, suspects))]
        else:
            controls = [[key for key in keys if identity(key) not in guilty] for keys in controls]
        # An outage that has outlasted every retry once in this epoch is taken for damage from then on.
        self.bad_samples.outage_is_lasting |= trouble.deaths >= self._policy.max_retries
        untouched = [] if self.bad_samples.outage_is_lasting or position is None else self._untouched(item, position)
        case = BlameRequest(
            failure=failure,
            suspects=suspects,
            controls=controls,
            untouched=[key for key in untouched if identity(key) not in guilty],
            repeats=self._repeats(item, whole_batch=position is None),
        )
        return self._tribunal(item).blame(case)

    def _untouched(self, item: Item, position: int) -> Keys:
        """Samples that the dead worker had yet to come to, the furthest and so least related first."""
        later = [key for other in list(item.lane.pending)[1:] if other.number for key in self._keys(other.payload)]
        keys = [*(row.key for row in self._batch(item).rows[position + 1 :] if not row.stand_in), *later][::-1]
        return [key for key in keys[:: len(keys) // 3 or 1] if identity(key) not in self._ledger.convictions]

    def _sentence(
        self, item: Item, position: int, finding: BlameResult, failure: Failure, incident: Incident, name: SampleName
    ) -> None:
        lane, batch, ledger = item.lane, self._batch(item), self._ledger
        key = batch.keys[position]
        sample = identity(key)
        news = sample not in self.bad_samples.convicted
        ruling = self.bad_samples.leave_out(batch, position, finding.alone, self._spares(item))
        if failure.kind == "exception" and ruling.action != "raised" and (sample in ledger.reported or not news):
            if sample in ledger.reported:
                ledger.convictions[sample] = ledger.reported[sample]
            self._rewrite(item)
            return
        lines = [finding.text, *ruling.explanation]
        if failure.stage == "collate" and finding.alone:
            lines.insert(1, "The damage may lie in data that collate_fn holds, which this sample only reaches.")
        error = self._publish(
            lane,
            incident,
            ruling.action,
            lines,
            bad_samples=[key] if news else [],
            stand_ins=[row.key for row in batch.rows if row.stand_in and row.position == position],
            sample_name=name.text,
            quarantine=self._reporter.entries(incident, [key] if news and finding.alone else [], name.text),
        )
        if finding.alone and news and error.incident is not None:
            ledger.convictions[sample] = KnownBadSample(key, failure, error.incident, name.listed)
            if failure.kind == "exception":
                ledger.reported[sample] = ledger.convictions[sample]
        if ruling.action == "raised":
            self._give_up(lane, item, error)
        else:
            self._rewrite(item)

    def _enforce(self, lane: Lane, item: Item, failure: Failure, incident: Incident) -> bool:
        if item.number is None:  # The order to start an epoch has no samples to leave out.
            return super()._enforce(lane, item, failure, incident)
        verdict, batch = incident.verdict, self._batch(item)
        assert verdict is not None
        if verdict.cause == "delayed-corruption":
            self._keep_out(item, verdict.culprits, failure, incident)
        elif verdict.cause == "bad-combination" and (positions := batch.positions_of(verdict.culprits[-1]) - batch.bad):
            batch.distrust(verdict.culprits[:-1])
            finding = BlameResult(text="It fails in a batch with certain others.")
            self._sentence(item, max(positions), finding, failure, incident, SampleName(incident.sample_name))
        else:
            return super()._enforce(lane, item, failure, incident)
        return True

    def _keep_out(self, item: Item, culprits: Keys, failure: Failure, incident: Incident) -> None:
        """These have been delivered already, unless they are in this very batch, which the restart screens."""
        lane, news = item.lane, [key for key in culprits if identity(key) not in self._ledger.convictions]
        ruling = self.bad_samples.convict(culprits, len(self._batch(item).keys))
        goes_on = f"Keeps {words.samples(culprits)} out from now on. A new worker redoes the batch; training goes on."
        action, lines = (ruling.action, ruling.explanation) if ruling else ("retried", (goes_on,))
        error = self._publish(
            lane, incident, action, lines, bad_samples=news, quarantine=self._reporter.entries(incident, news, None)
        )
        for key in news:
            name = None
            with contextlib.suppress(OutOfTime, OSError, TemplateLost):
                name = self._tribunal(item).listed_name(key)
            self._ledger.convictions[identity(key)] = KnownBadSample(
                key, failure, error.incident or incident, name, True
            )
        if ruling:
            self._give_up(lane, item, error)

    def _screen_pending(self, lane: Lane) -> None:
        """Items that were ordered before a conviction are about to be sent again."""
        for item in list(lane.pending) if self._ledger.convictions else []:
            if item.number is not None:
                self.screen(item, pickle.loads(item.payload))

    def _resume(self, lane: Lane) -> Resume | None:
        self._screen_pending(lane)
        return super()._resume(lane) if lane.pending else None
