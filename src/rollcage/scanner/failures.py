"""Decides which sample of a scan is to blame for a failure, with the same trials that a loader uses."""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

import msgspec

from rollcage.capture import guard_pages, stream_hints
from rollcage.dataset import labels, samplers
from rollcage.diagnose import damage_reports
from rollcage.diagnose.sample_trials import SampleTrials
from rollcage.records import messages, words
from rollcage.records.damage import OVERRUN, USE_AFTER_FREE, Damage, Guard
from rollcage.records.descriptions import A_SCAN, LoaderDescription
from rollcage.records.exception_types import sounds_transient
from rollcage.records.failure import Failure
from rollcage.records.incident import Incident
from rollcage.records.keys import identity, plain
from rollcage.records.protocol import UNCHANGED, Checkpoint, Trial, WorkerConfig
from rollcage.records.quarantine import key_cell
from rollcage.records.scan import FailedSample, Group, PartialScan, SampleWarning
from rollcage.records.streams import PARTLY_DELIVERED, BadRecord
from rollcage.recovery.blame import BlameRequest, Keys, repeats_needed
from rollcage.recovery.events import RecordBlamed
from rollcage.recovery.outages import DAMAGE_SECONDS, SETTLED_SECONDS, SURVEYED, Counts, OutageCheck
from rollcage.recovery.record_rules import RAISED_EACH_TIME
from rollcage.scanner.plan import Plan
from rollcage.scanner.stream_records import StreamRecords
from rollcage.supervisor.pool import Pool
from rollcage.supervisor.trials import run_trials
from rollcage.transport.tasks import TaskPickler

QUICK = Guard(is_quick=True)
"""A scan uses guard pages with these settings."""
_PROBES, _PROBES_OF_A_HANG = 16, 3
_MOST_DEATHS = 6
"""After this many deaths at one position that no trial confirmed, the scan reports it and goes on."""
_REPEATS = 3
_COMPARISON_SAMPLES = 5
"""When two samples fail together, each is tried with this many others."""
_FITS_NO_BATCH = "It fails in a batch with samples that load together."
_INCIDENTS_PER_ERROR = 3
_CANNOT_GO_ON = "A stream cannot be read past an item that fails, unless rollcage.samples() marks its record."
_NO_GUARD = "--guard cannot be used: {}. A scan without it still finds the samples that crash."
_LOADS_AGAIN = "It loaded at the end of the scan, so it is no longer blamed. Its storage may have had an outage."


class CannotScan(RuntimeError):
    """The scan cannot go on, and no single sample is at fault. The message says what to do."""


def require_guard_pages() -> None:
    """Raise CannotScan if guard pages cannot be used on this machine."""
    try:
        guard_pages.require()
    except guard_pages.Unavailable as why:
        raise CannotScan(_NO_GUARD.format(why)) from None


def _try_guard_pages(_: WorkerConfig) -> None:
    guard_pages.switch_on(QUICK)


def _cause(incident: Incident) -> str:
    """Say how and where a sample failed. Samples that fail in the same way get the same text."""
    damage = Damage.of(incident)
    return messages.cause(incident) if damage is None else damage_reports.in_brief(damage, incident)


class Outage(Exception):
    """Other samples fail too."""


@dataclass
class ScanUpdate:
    """Holds new results to add to a scan, and the incidents to store with them."""

    part: PartialScan = field(default_factory=PartialScan)
    incidents: list[Incident] = field(default_factory=list)
    taken_back: set[int] = field(default_factory=set)
    """These are the positions of earlier findings whose samples have loaded since."""

    def add(self, other: ScanUpdate) -> None:
        self.part.add(other.part)
        self.part.take_back(other.taken_back)
        self.incidents += other.incidents


class FailureClassifier:
    """Turns the failures of a scan's workers into bad samples, warnings, or a reason to stop."""

    def __init__(self, plan: Plan, pool: Pool) -> None:
        self.controls: Keys = []
        self.scanned = 0
        self.most_in_a_row = 0
        """A worker may confirm so many exceptions in a row by itself."""
        self._raised_at: set[int] = set()
        self._plan, self._pool = plan, pool
        self._guard = QUICK if plan.guard else None
        self._pickler = TaskPickler()
        self.records = StreamRecords(pool, plan.batched)
        self._deaths: Counter[int] = Counter()
        self._errors: Counter[str] = Counter()
        self.loaded: deque[Any] = deque(maxlen=SURVEYED)
        self._damage_until = self._timeouts_until = -math.inf
        self._unsettled: list[tuple[FailedSample, Incident | None]] = []
        """These are the findings that an outage could explain, each with its incident if that was stored."""

    def note_loaded(self, positions: range, raised: set[int]) -> None:
        self.scanned += len(positions)
        if self._plan.keys is not None:
            self.loaded.extend(self._plan.key_at(at) for at in positions[-SURVEYED:] if at not in raised)

    def take_for_damage(self) -> bool:
        """Stop taking it for an outage that many new samples fail. Returns False if that has been done already."""
        was_outage = time.monotonic() >= self._damage_until
        self._damage_until = time.monotonic() + DAMAGE_SECONDS
        return was_outage

    def _outage_check(self, after: int) -> OutageCheck:
        """Return the samples that rule out an outage, for a failure before this position."""
        rest = range(after, self._plan.total or 0) if time.monotonic() >= self._damage_until else None
        return OutageCheck(
            loaded=list(self.loaded)[::-1],
            coming=list(map(self._plan.key_at, samplers.spread(rest, SURVEYED))),
            counts=Counts(self.scanned, self._errors.total()),
        )

    def _sample_trials(self, worker: int) -> SampleTrials:
        return SampleTrials(self._pool, worker, Checkpoint(random=UNCHANGED), self._plan.task_of, self._pickler, None)

    @property
    def has_recent_timeouts(self) -> bool:
        """Whether a sample has lately been blamed for an error that sounds like an outage."""
        return bool(self._unsettled) and time.monotonic() < self._timeouts_until

    def recheck(self) -> ScanUpdate:
        """Try the findings once more, and take back those that load. No worker may be running."""
        update, (unsettled, self._unsettled) = ScanUpdate(), (self._unsettled, [])
        keys = [self._plan.key_at(sample.position) for sample, _ in unsettled]
        for (sample, incident), failure in zip(unsettled, self._sample_trials(0).survey(keys, math.inf), strict=False):
            if failure is not None and sample.kind == "exception" and sounds_transient(sample.message):
                self._unsettled.append((sample, incident))
            elif failure is None:
                update.taken_back.add(sample.position)
                warning = SampleWarning(sample.position, sample.key, sample.name, f"{sample.cause}, and loaded later")
                update.part.unsteady.add(Group(1, [warning]))
                changes: dict[str, Any] = {"bad_samples": [], "quarantine": [], "explanation": [_LOADS_AGAIN]}
                update.incidents += [msgspec.structs.replace(incident, action="retried", **changes)] if incident else []
        return update

    def _trial(self, keys: Keys, times: int = 1, **options: Any) -> Trial:
        return Trial.of(self._pickler.dumps(self._plan.task_of(keys)), times, **options)

    def _spread(self) -> Keys:
        """Return some keys from all over the dataset."""
        positions = dict.fromkeys([0, *samplers.spread(range(self._plan.total or 0), _PROBES - 1)])
        return list(map(self._plan.key_at, positions))

    def find_controls(self) -> None:
        """Find up to two samples that load, from all over the dataset. Raises CannotScan if there is none."""
        plan, failures = self._plan, list[Failure]()
        if plan.guard and (errors := run_trials(self._pool, [Trial(call=_try_guard_pages)], None)[0].set_up_errors):
            raise CannotScan(_NO_GUARD.format(errors[0]))
        if plan.keys is None:
            return
        for key in self._spread():
            trial = self._trial([key] * plan.batch_size, collate=plan.collate_fn is not None, guard=self._guard)
            if (failure := run_trials(self._pool, [trial], None)[0].failure) is None:
                self.controls.append(key)
            else:
                failures.append(failure)
            if len(self.controls) == 2 or sum(one.kind == "hang" for one in failures) >= _PROBES_OF_A_HANG:
                break
        if not self.controls:
            raise CannotScan(
                self.set_up_fault(failures[0], f"all {len(failures)} samples tried, from all over the dataset,")
            )

    def set_up_fault(self, failure: Failure, which: str) -> str:
        """Return the message for a scan that stops because the samples described by `which` all failed."""
        incident = (failure := self._at_the_write(failure, self._spread()[:1])).incident()
        lines = [f"the set-up is at fault, not the data: {which} failed. The first {_cause(incident)}"]
        lines += messages.place_lines(incident) + [f"said  {line}" for line in failure.message.splitlines()[-2:]]
        if (damage := Damage.of(incident)) is not None:
            seen = damage_reports.in_full(damage, incident)
            lines.append(f"{seen} The bug is in that code, whatever the sample: repair it, or scan without --guard.")
        elif failure.stage == "init" and self._plan.start_method != "fork":
            lines.append(
                f'With {self._plan.start_method}, a script must call scan() under `if __name__ == "__main__":`.'
            )
        elif failure.kind == "exception":
            lines.append("Check the dataset's paths and arguments, and name its loader if it needs a worker_init_fn.")
        else:
            lines.append("If building the dataset used that library, try --start-method spawn, or ask `rollcage why`.")
        return "\n  ".join(map(words.printable, lines))

    def _at_the_write(self, failure: Failure, keys: Keys) -> Failure:
        """If guard pages have noticed an overrun only afterwards, load the samples again to stop the write itself."""

        def run_again(size: int, in_python: bool) -> Failure | None:
            if self._plan.keys is None:
                return None
            guard = QUICK._replace(exact_size=size, exact_in_python=in_python)
            trial = self._trial(keys, collate=failure.stage != "fetch", guard=guard)
            return run_trials(self._pool, [trial], None)[0].failure

        return damage_reports.at_the_write(failure, run_again)

    def raised(self, position: int, failure: Failure) -> ScanUpdate:
        """Return the update for an exception that the worker has confirmed."""
        self._raised_at.add(position)
        return self._report_bad(
            position, failure, failure.sample_name, "It raised the same again, where another sample loads."
        )

    def classify(self, span: range, failure: Failure, worker: int) -> ScanUpdate:
        """Find out what caused a failure within these positions. Raises Outage or CannotScan.

        The positions that the update does not list as done have yet to be scanned.
        """
        if self._plan.keys is None:
            return self._classify_in_stream(span, failure)
        plan, keys = self._plan, [self._plan.key_at(position) for position in span]
        sample_trials = self._sample_trials(worker)
        repeats = repeats_needed(self._deaths.total(), self.scanned // len(span) + 100, (plan.total or 0) // len(span))
        request = BlameRequest(
            failure=failure,
            suspects=keys,
            controls=[[key] for key in self.controls],
            outage_check=self._outage_check(span.stop),
            repeats=repeats,
        )
        result, name = sample_trials.blame(request)
        own_name = failure.sample_name if len(keys) == 1 else None
        if result.everything_fails:
            raise Outage
        if result.culprit is None:
            compared = plan.uniform and len(keys) == 1 and failure.stage == "collate"
            if compared and failure.is_like(self._failure_of([self.controls[0], *keys])):
                return self._classify_against_control(span.start, failure, sample_trials.listed_name(keys[0]))
            return self._unconfirmed(span, failure, name.text, result.text)
        if result.alone and failure.kind == "exception":
            self._raised_at.add(position := span[result.culprit])
            in_a_row = next(count for count in itertools.count(1) if position - count not in self._raised_at)
            self.most_in_a_row = max(self.most_in_a_row, 2 * in_a_row)
        if result.alone and not (result.fits_no_batch and plan.grouped):
            return self._report_bad(span[result.culprit], failure, name.text or own_name, result.text)
        # If two samples fail together, as when their shapes differ, the one that fits no other sample is at fault.
        members = [*result.companions, result.culprit]
        if (
            len(members) == 2
            and not plan.grouped
            and (odd := self._odd_one([keys[at] for at in members], failure)) is not None
        ):
            return self._report_bad(
                span[members[odd]], failure, sample_trials.listed_name(keys[members[odd]]), _FITS_NO_BATCH
            )
        rest = [at for at in range(len(keys)) if at != result.culprit]
        companions = [plain(keys[at]) for at in (rest if result.fits_no_batch else result.companions)]
        return self._report_bad(
            span[result.culprit], failure, name.text, result.text, alone=False, companions=companions
        )

    def fails_at_random_in(self, span: range) -> bool:
        """Return whether there have been failures at several of these positions that no trial confirmed."""
        return sum(position in span for position in self._deaths) > 1

    def _failure_of(self, keys: Keys) -> Failure | None:
        return run_trials(self._pool, [self._trial(keys)], None)[0].failure

    def _odd_one(self, pair: Keys, failure: Failure) -> int | None:
        """Return which of the two fails with samples from all over the dataset, while the other loads with most."""
        others = [key for key in self._spread() if identity(key) not in map(identity, pair)][:_COMPARISON_SAMPLES]
        comparisons = list(itertools.islice(itertools.cycle(others), _COMPARISON_SAMPLES))
        outcomes = [[self._failure_of([other, key]) for other in comparisons] for key in pair]
        for at in (0, 1):
            fails = sum(map(failure.is_like, outcomes[at])) >= _REPEATS and outcomes[at].count(None) <= 1
            if fails and outcomes[1 - at].count(None) > _COMPARISON_SAMPLES // 2:
                return at
        return None

    def _classify_against_control(self, position: int, failure: Failure, name: str | None) -> ScanUpdate:
        """Decide on a sample that collates alone but not with the control. Either of the two may be the odd one."""
        key, control = self._plan.key_at(position), self.controls[0]
        if (odd := self._odd_one([key, control], failure)) is None:
            return self._report_bad(position, failure, name, "It fails with another sample.", False, [plain(control)])
        if odd == 0:
            return self._report_bad(position, failure, name, _FITS_NO_BATCH)
        self.controls[:] = [key]
        return ScanUpdate()

    def _classify_in_stream(self, span: range, failure: Failure) -> ScanUpdate:
        """Decide on a failure in a stream. Unless its record can be tried alone, the stream is replayed up to it."""
        if failure.record is not None and failure.record.number != PARTLY_DELIVERED:
            is_damage = time.monotonic() < self._damage_until
            result, record = self.records.blame(span.start, failure, self._deaths.total(), is_damage)
            if record is not None:
                return self._report_record(span.start, failure, record, result.text)
            if result.everything_fails and span.start:
                raise Outage
        collating, size = failure.stage == "collate", self._plan.batch_size
        trial = (
            self._trial([None] * size, span.start // size + 1, log=self.records.log)
            if collating
            else self._trial([None], span.stop, collate=False, log=self.records.log)
        )
        for _ in range(_REPEATS):
            (outcome,) = run_trials(self._pool, [trial], None)
            if not failure.is_like(outcome.failure) or outcome.begun != trial.task_runs[0].times:
                return self._unconfirmed(span, failure, None, "A replay of the stream did not fail there.")
        if not span.start:
            raise CannotScan(self.set_up_fault(failure, "the stream's very first item"))
        text = f"It failed there in {_REPEATS} replays of {_REPEATS}."
        return self._give_up_on(span, failure, text, alone=len(span) == 1)

    def passed_over(self, position: int, event: RecordBlamed) -> ScanUpdate:
        """Return the update for a record of a stream that the worker has left out for an exception."""
        return self._report_record(position, event.failure, event.record, RAISED_EACH_TIME)

    def _report_record(self, position: int, failure: Failure, record: BadRecord, text: str) -> ScanUpdate:
        """Report a record that the stream steps over. It has no position of its own, so it gets that of the next."""
        key = record.quarantine_key
        if not self.records.is_new(record.name, key and key_cell(key)):
            return ScanUpdate(PartialScan(stream_log=self.records.log))
        update = self._report_bad(position, failure, record.name, text, quarantine_key=key)
        update.part.done, update.part.stream_log = [], self.records.log
        return update

    def _unconfirmed(self, span: range, failure: Failure, name: str | None, text: str) -> ScanUpdate:
        """Record a failure that the trials did not repeat, so that its positions are tried again."""
        self._deaths[span.start] += 1
        if self._deaths[span.start] >= _MOST_DEATHS:
            text = (
                f"Workers failed here {_MOST_DEATHS} times, but no trial confirmed it. `rollcage why` finds the cause."
            )
            return self._give_up_on(span, failure, text, alone=False)
        failure = damage_reports.at_the_write(failure, lambda *_: None)
        incident = self._incident(failure, span, "retried", text, sample_name=name)
        detail = f"{_cause(incident)}; `rollcage why` can look into incident {incident.id}"
        warning = SampleWarning(span.start, plain(self._plan.key_at(span.start)), name, detail)
        return ScanUpdate(PartialScan(unsteady=Group(1, [warning])), [incident])

    def _give_up_on(self, span: range, failure: Failure, text: str, alone: bool) -> ScanUpdate:
        """Report these positions as failing together, and mark them as done."""
        companions = [plain(self._plan.key_at(position)) for position in span[1:]]
        name = stream_hints.with_hints(failure).sample_name if self._plan.keys is None else None
        update = self._report_bad(span.start, failure, name, text, alone, companions)
        update.part.done = [(span.start, span.stop)]
        if self._plan.keys is None and failure.stage != "collate":
            update.part.end, update.part.stopped = span.stop, _CANNOT_GO_ON
        return update

    def _report_bad(
        self,
        position: int,
        failure: Failure,
        name: str | None,
        text: str,
        alone: bool = True,
        companions: Keys | None = None,
        quarantine_key: str | None = None,
    ) -> ScanUpdate:
        """Return the update that reports a bad sample. Only one that fails `alone` gets a quarantine entry."""
        key = self._plan.key_at(position)
        failure = self._at_the_write(failure, [key])
        kind, message = failure.kind, failure.message[-500:]
        if (damage := damage_reports.damage_in(failure)) is not None:
            kind, message = USE_AFTER_FREE if damage.is_freed else OVERRUN, damage.text()
            text = f"{damage_reports.in_full(damage, failure.evidence)} {text}"
        incident = self._incident(failure, range(position, position + 1), "skipped", text, sample_name=name)
        cause = _cause(incident) + ("" if alone else ", but not alone")
        is_stream, entry = self._plan.keys is None, None
        if alone and (quarantine_key or not is_stream):
            entry = list(labels.entry_for(self._plan.dataset, quarantine_key if is_stream else key, name, cause))
        incident = msgspec.structs.replace(
            incident, bad_samples=[plain(key)] * alone, quarantine=[entry] if entry else []
        )
        self._errors[cause] += 1
        stored = failure.kind != "exception" or self._errors[cause] <= _INCIDENTS_PER_ERROR
        sample = FailedSample(
            key=plain(key),
            position=position,
            name=name,
            kind=kind,
            cause=cause,
            message=message,
            alone=alone,
            companions=companions or [],
            incident=incident.id if stored else None,
            entry=entry,
        )
        limit = self._plan.hang_timeout  # The trials of a long hang have outlasted a short outage by themselves.
        is_settled = failure.kind == "hang" and not (isinstance(limit, int | float) and limit < SETTLED_SECONDS / 2)
        if entry is not None and failure.stage == "fetch" and not (is_settled or is_stream):
            self._unsettled.append((sample, incident if stored else None))
            if failure.kind == "exception" and sounds_transient(failure.message):
                self._timeouts_until = time.monotonic() + SETTLED_SECONDS / 2
        return ScanUpdate(PartialScan(done=[(position, position + 1)], findings=[sample]), [incident] * stored)

    def _incident(self, failure: Failure, span: range, action: str, text: str, **fields: Any) -> Incident:
        samples = [plain(self._plan.key_at(position)) for position in span]
        loader = LoaderDescription(labels.described(self._plan.dataset), A_SCAN).text()
        incident = failure.incident(loader=loader, worker=0, samples=samples)
        return msgspec.structs.replace(incident, action=action, explanation=[text], **fields)
