"""Each rule in the table of docs/architecture.md, from facts to a decision."""

import re

import pytest
from msgspec.structs import replace

from rollcage.records.incident import Deadlock, Evidence
from rollcage.records.streams import BadRecord, RecordId, RecordPlace
from rollcage.recovery.bad_samples import Status
from rollcage.recovery.batch_edit import BatchEdit
from rollcage.recovery.blame import BlameResult
from rollcage.recovery.decisions import Action, NoteInexact, Publish, RestartState, Rule, StreamRestarts
from rollcage.recovery.events import (
    Closing,
    Died,
    Diverged,
    Finding,
    OpeningRepeated,
    Overdue,
    OverMemory,
    Raised,
    Rechecked,
    RecordBlamed,
    RestartDue,
    Sending,
    StartFailed,
)
from rollcage.recovery.facts import OtherSamples
from rollcage.recovery.history import MapHistory
from rollcage.recovery.questions import FatalDraws, Investigate, NoAnswer
from tests.manual.pages import text_of
from tests.recovery.situations import (
    CRASH,
    ERROR,
    KEYS,
    bad_samples,
    changed,
    decided,
    facts,
    stream,
    verdict,
    with_stand_in,
)

TERMINATED = changed(CRASH, kind="killed", signal="SIGTERM")
KILLED = changed(CRASH, kind="killed", signal="SIGKILL")
HANG = changed(CRASH, kind="hang", signal=None)
IDLE = changed(CRASH, stage="idle", position=None)
BOOTING = changed(CRASH, kind="exit", signal=None, stage="init", booting=True, position=None)
COLLATING = changed(ERROR, stage="collate", position=None)
EVERYTHING_FAILS = BlameResult(text="", everything_fails=True)
TWO_PLANS = stream(saved=b"state").plans(100, False)[:2]
ONE_BAD = {"fails": lambda keys: CRASH if 11 in keys else None}
AGAIN = {"last_death": CRASH, "samples_were_cleared": True}
DRAWS = {"draws": FatalDraws(2, None)}
ON_A_LOCK = changed(HANG, awaits_shared_lock=True)
IN_COLLATION = changed(CRASH, stage="collate", position=None)
ONE_RAISES = {"fails": lambda keys: ERROR if 11 in keys else None}
CONFIRMED = Raised(ERROR, finding=Finding.CONFIRMED)
TIMEOUT = Raised(ERROR, is_skipped=False, is_retried=True)
EITHER = Raised(ERROR, is_retried=True)
UNLISTED = Raised(COLLATING, is_skipped=False)
SKIP = {"on_bad_sample": "skip"}
RECORD = BadRecord(
    id=RecordId(1, "a", 2),
    name="a",
    at=(4, 0),
    is_unique=True,
    quarantine_key="a",
    has_stand_in=False,
    keeps_length=False,
)
ON_RECORD = changed(CRASH, record=RecordPlace(1, "a", 0))
RECORD_RAISED = Raised(changed(ERROR, record=ON_RECORD.record))
PASSED_OVER = RecordBlamed(ERROR, RECORD)
GUILTY = {"record": (BlameResult(text="", suspects=["a"], culprit=0, alone=True), RECORD)}
DEADLOCK = changed(HANG, evidence=Evidence(deadlock=Deadlock(threads=1)))
HELD = changed(HANG, evidence=Evidence(deadlock=Deadlock(threads=1, holder="thread 'a'")))
ALL_DEADLOCK = {"fails": lambda keys: DEADLOCK}
ONE_DEADLOCKS = {"fails": lambda keys: DEADLOCK if 11 in keys else None}
FORK_HAZARD = {"verdict": verdict("fork-hazard")}
CURABLE = {"verdict": replace(verdict("fork-hazard"), fix_confirmed=True)}
AUTO = {"start_method": "auto", "forks": True}
AGAIN_IN_A_FORK = {"forks": True, "count": 1, "blame": EVERYTHING_FAILS}


def died(failure=CRASH, **given):
    return facts(Died(failure), **given)


def on_stream(event, **given):
    return facts(event, history=stream(), **given)


def on_record(**given):
    return on_stream(Died(ON_RECORD), last_death=ON_RECORD, **given)


def from_state(event, plans):
    return on_stream(event, restart_state=RestartState(plans=plans, from_saved_state=True))


def restarted(**counts):
    return RestartState(stream=StreamRestarts(**counts))


# The facts, the answers, and then the rule, its action, and the questions that it asks on the way.
TABLE = [
    (died(TERMINATED, is_needed_next=False), {}, "NOT_YET WAIT"),
    (died(is_needed_next=False, has_failing_worker=True), {}, "NOT_YET WAIT"),
    (facts(OverMemory(), holds_cuda_batches=True), {}, "NOT_YET WAIT"),
    (facts(Closing(TERMINATED)), {}, "NOT_YET WAIT"),
    (died(TERMINATED), {}, "RETRY RESTART Blame Investigate"),
    (died(is_needed_next=False), {}, "RETRY RESTART Blame Investigate"),
    (facts(OverMemory()), {}, "OVER_MEMORY RESTART"),
    (died(**AUTO), CURABLE, "START_AFRESH RESTART Blame Investigate"),
    (died(**AUTO), CURABLE | ONE_BAD, "START_AFRESH RESTART Blame Investigate"),
    (on_stream(Died(CRASH), last_death=CRASH, **AUTO), CURABLE, "START_AFRESH RESTART Investigate"),
    (died(is_outdated_fork=True), ONE_BAD, "START_AFRESH RESTART"),
    (died(**AUTO), FORK_HAZARD, "RETRY RESTART Blame Investigate"),
    (died(forks=True), CURABLE, "RETRY RESTART Blame Investigate"),
    (died(DEADLOCK, forks=True), CURABLE | ALL_DEADLOCK, "RETRY RESTART Blame Investigate"),
    (died(DEADLOCK, **AGAIN_IN_A_FORK), CURABLE, "FORK_DEADLOCK STOP Investigate RenewTemplate"),
    (died(DEADLOCK, **AGAIN_IN_A_FORK), {}, "RETRY RESTART Investigate RenewTemplate"),
    (died(DEADLOCK, forks=True), FORK_HAZARD | ONE_DEADLOCKS, "FORK_DEADLOCK STOP Blame Investigate"),
    (died(DEADLOCK, forks=True), ONE_DEADLOCKS, "BAD_SAMPLE RESTART Blame Investigate"),
    (died(HELD, forks=True), FORK_HAZARD | ALL_DEADLOCK, "FORK_DEADLOCK RESTART Blame Investigate RenewTemplate"),
    (died(HELD, **AGAIN_IN_A_FORK, has_made_a_batch=True), FORK_HAZARD, "FORK_DEADLOCK STOP Investigate"),
    (facts(Died(KILLED, in_drill=True)), {}, "DRILL RESTART"),
    (died(serial=None, edit=None), {}, "NO_TASK RESTART Investigate"),
    (died(BOOTING), {}, "NEVER_BOOTED STOP"),
    (died(BOOTING, batches=1), {}, "RETRY RESTART Investigate"),
    (died(BOOTING, has_made_a_batch=True), {}, "RETRY RESTART Investigate"),
    (died(IDLE), ONE_BAD, "RETRY RESTART Investigate"),
    (died(changed(CRASH, serial=6)), ONE_BAD, "RETRY RESTART Investigate"),
    (died(edit=None, starts_epoch=True), ONE_BAD, "RETRY RESTART Investigate"),
    (died(**AGAIN), DRAWS, "FATAL_DRAWS RESTART TryOtherDraws Investigate"),
    (died(**AGAIN), {}, "RETRY RESTART TryOtherDraws Blame Investigate"),
    (died(**AGAIN), {"draws": NoAnswer.COULD_NOT_START}, "RETRY RESTART TryOtherDraws Blame Investigate"),
    (died(**AGAIN, redraw=16), DRAWS, "RETRY RESTART Blame Investigate"),
    (died(changed(CRASH, position=2), **AGAIN), DRAWS, "RETRY RESTART Blame Investigate"),
    (died(**AGAIN), {"draws": NoAnswer.OUT_OF_TIME}, "OUT_OF_TIME STOP TryOtherDraws Investigate"),
    (died(), {"blame": NoAnswer.OUT_OF_TIME}, "OUT_OF_TIME STOP Blame Investigate"),
    (facts(Overdue()), {}, "OUT_OF_TIME STOP"),
    (died(), {"blame": NoAnswer.COULD_NOT_START}, "RETRY RESTART Blame Investigate"),
    (died(), ONE_BAD, "BAD_SAMPLE RESTART Blame Investigate"),
    (died(bad_samples=bad_samples(11, excluded={11})), {}, "BAD_SAMPLE RESTART Investigate"),
    (died(shuffles=False), ONE_BAD, "BAD_SAMPLE STOP Blame Investigate"),
    (died(on_bad_sample="raise"), ONE_BAD, "BAD_SAMPLE STOP Blame Investigate"),
    (died(max_bad_samples=0), ONE_BAD, "BAD_SAMPLE STOP Blame Investigate"),
    (died(blame=EVERYTHING_FAILS, count=4), ONE_BAD, "RETRY RESTART Investigate"),
    (died(blame=EVERYTHING_FAILS, count=5), ONE_BAD, "BAD_SAMPLE RESTART Blame Investigate"),
    (died(ON_A_LOCK), {"fails": lambda keys: ON_A_LOCK if 11 in keys else None}, "RETRY RESTART Blame Investigate"),
    (died(ON_A_LOCK, has_had_a_death=True), ONE_BAD, "LOCK_LOST RESTART"),
    (died(ON_A_LOCK, has_had_a_death=True, last_death=ON_A_LOCK), {}, "LOCK_LOST STOP"),
    (on_stream(Died(ON_A_LOCK), has_had_a_death=True, last_death=ON_A_LOCK), {}, "LOCK_LOST STOP"),
    (facts(Raised(ERROR, finding=Finding.PASSED)), {}, "PASSED REPORT"),
    (facts(TIMEOUT), ONE_RAISES, "RETRY_EXCEPTION REDO"),
    (facts(TIMEOUT, raises=5, furthest_raise=0), {}, "RETRY_EXCEPTION REDO"),
    (facts(TIMEOUT, raises=5, furthest_raise=1), ONE_RAISES, "UNEXPLAINED_EXCEPTION PROPAGATE"),
    (facts(EITHER, raises=4, furthest_raise=1), ONE_RAISES, "RETRY_EXCEPTION REDO"),
    (facts(EITHER, raises=5, furthest_raise=1), ONE_RAISES, "BAD_SAMPLE REDO Blame"),
    (facts(EITHER, bad_samples=bad_samples(11, failure=ERROR)), {}, "BAD_SAMPLE REDO"),
    (on_stream(PASSED_OVER, **SKIP), {}, "BAD_RECORD REPORT"),
    (on_stream(PASSED_OVER, max_bad_samples=0, **SKIP), {}, "BAD_RECORD FAIL_TASK"),
    (on_stream(PASSED_OVER, in_process_group=True, **SKIP), {}, "BAD_RECORD FAIL_TASK"),
    (on_stream(Died(ON_RECORD), **SKIP), GUILTY, "RETRY RESTART Investigate"),
    (on_record(**SKIP), GUILTY, "BAD_RECORD RESTART BlameRecord"),
    (on_record(), GUILTY, "BAD_RECORD STOP BlameRecord"),
    (on_record(max_bad_samples=0, **SKIP), GUILTY, "BAD_RECORD STOP BlameRecord"),
    (on_record(in_process_group=True, **SKIP), GUILTY, "BAD_RECORD STOP BlameRecord"),
    (on_record(on_broken_stream="restart"), GUILTY, "SAME_PLACE RESTART Investigate"),
    (on_record(**SKIP), {}, "SAME_PLACE STOP BlameRecord Investigate"),
    (on_record(restart_state=RestartState(from_standby=True), **SKIP), {}, "RETRY RESTART BlameRecord Investigate"),
    (on_record(**SKIP), {"record": (EVERYTHING_FAILS, RECORD)}, "RETRY RESTART BlameRecord Investigate"),
    (on_record(blame=EVERYTHING_FAILS, count=4, **SKIP), GUILTY, "RETRY RESTART Investigate"),
    (on_record(blame=EVERYTHING_FAILS, count=5, **SKIP), GUILTY, "BAD_RECORD RESTART BlameRecord"),
    (on_stream(RECORD_RAISED, **SKIP), GUILTY, "BAD_RECORD REDO BlameRecord"),
    (on_stream(RECORD_RAISED, **SKIP), {}, "UNEXPLAINED_EXCEPTION REDO BlameRecord"),
    (on_stream(TIMEOUT, raises=5), {}, "BROKEN_STREAM STOP"),
    (on_stream(Died(CRASH), unrecoverable="it waits"), {}, "UNRECOVERABLE STOP"),
    (on_stream(RestartDue(), unrecoverable="it waits"), {}, "UNRECOVERABLE STOP"),
    (on_stream(OpeningRepeated(), restart_state=RestartState(plans=TWO_PLANS)), {}, "OPENING_REPEATED RESTART"),
    (on_stream(TIMEOUT, raises=3), {}, "RETRY_EXCEPTION REDO"),
    (on_stream(TIMEOUT, raises=4), {}, "RETRY_EXCEPTION PROPAGATE"),
    (facts(Raised(ERROR)), ONE_RAISES, "BAD_SAMPLE REDO Blame"),
    (facts(Raised(ERROR)), {}, "UNEXPLAINED_EXCEPTION REDO Blame"),
    (facts(Raised(ERROR)), {"fails": lambda keys: ERROR}, "UNEXPLAINED_EXCEPTION REDO Blame"),
    (facts(CONFIRMED), {}, "BAD_SAMPLE REDO"),
    (facts(Raised(ERROR, finding=Finding.UNTESTED), has_routine=True), {}, "NOW_ROUTINE REDO"),
    (facts(Raised(ERROR), has_routine=True), ONE_RAISES, "BAD_SAMPLE REDO Blame"),
    (facts(CONFIRMED, shuffles=False), {}, "BAD_SAMPLE STOP"),
    (facts(CONFIRMED, shuffles=False, now=9.0), {}, "BAD_SAMPLE STOP KeepTrying"),
    (facts(CONFIRMED, shuffles=False, now=9.0), {"keeps_failing": False}, "UNEXPLAINED_EXCEPTION REDO KeepTrying"),
    (died(shuffles=False, now=9.0), ONE_BAD | {"keeps_failing": False}, "RETRY RESTART Blame KeepTrying Investigate"),
    (
        died(max_bad_samples=1, bad_samples=bad_samples(3, due=[3], counted={3})),
        ONE_BAD,
        "RECHECKED CHECK_AGAIN Blame Recheck",
    ),
    (facts(Rechecked({11: Status.LOADS}), bad_samples=bad_samples(11)), {}, "RECHECKED REPORT"),
    (facts(UNLISTED, edit=with_stand_in()), {}, "UNEXPLAINED_EXCEPTION REDO"),
    (facts(UNLISTED, edit=with_stand_in().distrusting_stand_ins()), {}, "UNEXPLAINED_EXCEPTION PROPAGATE"),
    (died(IN_COLLATION, edit=with_stand_in()), {}, "STAND_IN_FAILED RESTART Blame"),
    (died(IN_COLLATION, edit=BatchEdit.of(KEYS).with_bad([1]).skipped(), count=5), {}, "RETRY STOP Blame"),
    (facts(Raised(COLLATING)), {"fails": lambda keys: COLLATING if 12 in keys else None}, "BAD_SAMPLE REDO Blame"),
    (facts(Raised(COLLATING)), {}, "UNEXPLAINED_EXCEPTION PROPAGATE Blame"),
    (facts(Raised(COLLATING)), {"blame": NoAnswer.OUT_OF_TIME}, "UNEXPLAINED_EXCEPTION PROPAGATE Blame"),
    (facts(Raised(ERROR), edit=with_stand_in()), {}, "UNEXPLAINED_EXCEPTION REDO"),
    (facts(Raised(ERROR), edit=with_stand_in(), raises=5, furthest_raise=1), {}, "UNEXPLAINED_EXCEPTION PROPAGATE"),
    (died(edit=with_stand_in()), {"fails": lambda keys: CRASH}, "STAND_IN_FAILED RESTART"),
    (died(edit=with_stand_in().distrusting_stand_ins()), {}, "RETRY RESTART"),
    (died(KILLED, edit=with_stand_in()), {}, "RETRY RESTART Investigate"),
    (on_stream(Died(CRASH)), {}, "RETRY RESTART Investigate"),
    (on_stream(Died(KILLED), last_death=KILLED), {}, "RETRY RESTART Investigate"),
    (on_stream(Died(IDLE), last_death=IDLE), {}, "RETRY RESTART Investigate"),
    (on_stream(Died(CRASH), last_death=CRASH), {}, "SAME_PLACE STOP Investigate"),
    (on_stream(Died(CRASH), last_death=CRASH, on_broken_stream="restart"), {}, "SAME_PLACE RESTART Investigate"),
    *(
        (
            on_stream(Died(CRASH), last_death=CRASH, on_broken_stream="restart", restart_state=restart_state),
            {},
            expected,
        )
        for restart_state, expected in [
            (restarted(place=(3, 1), at_place=4), "SAME_PLACE RESTART Investigate"),
            (restarted(place=(3, 1), at_place=5), "SAME_PLACE STOP Investigate"),
            (restarted(place=(2, 1), at_place=5), "SAME_PLACE RESTART Investigate"),
            (restarted(in_epoch=100), "SAME_PLACE STOP Investigate"),
            (restarted(in_epoch=100, epoch=1), "SAME_PLACE RESTART Investigate"),
        ]
    ),
    (died(), {"verdict": verdict("concurrency")}, "WORKERS_CLASH STOP Blame Investigate"),
    (on_stream(Died(CRASH)), {"verdict": verdict("concurrency")}, "WORKERS_CLASH STOP Investigate"),
    (died(), {"verdict": verdict("concurrency", confidence="likely")}, "RETRY RESTART Blame Investigate"),
    (died(IDLE), {"verdict": verdict("delayed-corruption", 3)}, "DELAYED_DAMAGE RESTART Investigate LookUpNames"),
    (
        died(IDLE, shuffles=False),
        {"verdict": verdict("delayed-corruption", 3)},
        "DELAYED_DAMAGE STOP Investigate LookUpNames",
    ),
    (died(), {"verdict": verdict("bad-combination", 10, 11)}, "BAD_COMBINATION RESTART Blame Investigate"),
    (died(shuffles=False), {"verdict": verdict("bad-combination", 10, 11)}, "BAD_COMBINATION STOP Blame Investigate"),
    (died(), {"verdict": verdict("bad-combination", 1, 2)}, "RETRY RESTART Blame Investigate"),
    (died(count=4), {}, "RETRY RESTART Blame Investigate"),
    (died(count=5), {}, "RETRY STOP Blame Investigate"),
    (died(HANG, forks=True), {}, "RETRY RESTART Blame Investigate"),
    (died(HANG, forks=True, count=1), {}, "RETRY RESTART Blame Investigate RenewTemplate"),
    (died(HANG, forks=True, count=1, has_made_a_batch=True), {}, "RETRY RESTART Blame Investigate"),
    (facts(Diverged()), {}, "OTHER_SEEDS RESTART"),
    (on_stream(Diverged(position_repeated=True)), {}, "POSITION_REPEATED RESTART"),
    (from_state(RestartDue(), TWO_PLANS), {}, "SAVED_STATE LAUNCH"),
    (from_state(RestartDue(), ()), {}, "SAVED_STATE REFUSE_STATE"),
    (from_state(Diverged(), TWO_PLANS), {}, "SAVED_STATE RESTART"),
    (from_state(Diverged(), TWO_PLANS[:1]), {}, "SAVED_STATE REFUSE_STATE"),
    (on_stream(Diverged(), restart_state=RestartState(plans=TWO_PLANS)), {}, "NEXT_PLAN RESTART"),
    (on_stream(Diverged(), restart_state=RestartState(plans=TWO_PLANS[:1])), {}, "BROKEN_STREAM STOP"),
    (on_stream(Diverged(), on_broken_stream="restart"), {}, "BROKEN_STREAM RESTART"),
    (on_stream(RestartDue(), restart_state=RestartState(is_unreplayable=True)), {}, "BROKEN_STREAM STOP"),
    (on_stream(RestartDue(), seconds_left=2.9), {}, "BROKEN_STREAM STOP"),
    (on_stream(RestartDue(), seconds_left=3.0), {}, "LAUNCH LAUNCH"),
    (facts(RestartDue()), {}, "LAUNCH LAUNCH"),
    (facts(StartFailed(None), forks=True), {}, "TEMPLATE_LOST RESTART RenewTemplate"),
    (facts(StartFailed(None), forks=True), {"has_renewed_template": False}, "TEMPLATE_LOST STOP RenewTemplate"),
    (facts(StartFailed(None), forks=True, has_made_a_batch=True), {}, "TEMPLATE_LOST STOP"),
    (facts(StartFailed(None), forks=True, has_renewed_template=True), {}, "TEMPLATE_LOST STOP"),
    (facts(StartFailed("no memory"), count=4), {}, "NO_PROCESS RESTART"),
    (facts(StartFailed("no memory"), count=5), {}, "NO_PROCESS STOP"),
    (facts(Sending(), bad_samples=bad_samples(quarantined=[11]), max_bad_samples=0), {}, "QUARANTINED CHECK_AGAIN"),
    (facts(Sending(), bad_samples=bad_samples(quarantined=[11]), shuffles=False), {}, "QUARANTINED FAIL_TASK"),
    (facts(Sending(), bad_samples=bad_samples(11)), {}, "RECHECKED CHECK_AGAIN Recheck"),
    (
        facts(Sending(), bad_samples=bad_samples(11)),
        {"status": NoAnswer.OUT_OF_TIME},
        "CLEARED CHECK_AGAIN Recheck",
    ),
    (facts(Sending(), bad_samples=bad_samples(11, failure=ERROR)), ONE_BAD, "CLEARED CHECK_AGAIN"),
    (facts(Sending(), bad_samples=bad_samples(11), shuffles=False), ONE_BAD, "CLEARED CHECK_AGAIN"),
    (facts(Sending(), bad_samples=bad_samples(11)), ONE_BAD, "RECHECKED CHECK_AGAIN Recheck"),
    (facts(Sending(), bad_samples=bad_samples(11, excluded={11})), {}, "KNOWN_BAD CHECK_AGAIN"),
    (facts(Sending(), bad_samples=bad_samples(11, excluded={11}), max_bad_samples=0), {}, "KNOWN_BAD FAIL_TASK"),
    (
        facts(Sending(), bad_samples=bad_samples(11, delayed=True), shuffles=False),
        {"status": NoAnswer.COULD_NOT_START},
        "KNOWN_BAD FAIL_TASK Recheck",
    ),
    (facts(Sending(), bad_samples=bad_samples(11, excluded={11}), edit=with_stand_in()), {}, "SEND SEND"),
    (facts(Closing(CRASH)), {}, "UNHANDLED_DEATH REPORT"),
]


@pytest.mark.parametrize(("given", "answers", "expected"), TABLE, ids=[row[2] for row in TABLE])
def test_the_first_matching_rule_decides(given, answers, expected):
    before = repr(given)
    decision, asked = decided(given, **answers)
    assert " ".join([decision.rule.name, decision.action.name, *(type(one).__name__ for one in asked)]) == expected
    assert repr(given) == before


def test_the_manual_has_every_rule_with_the_actions_that_the_table_above_shows():
    tested = {}
    for rule, action, *_ in (row[2].split() for row in TABLE):
        tested.setdefault(rule, set()).add(action)
    rows = re.findall(r"^\| `([A-Z_]+)` \|[^|]+\|([^|]+)\|$", text_of("docs/architecture.md"), re.M)
    documented = {rule: set(re.findall(r"`([A-Z_]+)`", result)) for rule, result in rows if rule in Rule.__members__}
    assert list(documented) == list(Rule.__members__)
    assert documented == tested


def test_a_blamed_sample_is_replaced_remembered_and_counted():
    decision, _ = decided(died(), **ONE_BAD)
    (notice,), changes = decision.notices, decision.bad_samples
    assert decision.edit.loaded_keys == [10, 10, 12, 13]
    assert (notice.action, notice.bad_samples, notice.stand_ins) == ("replaced", [11], [10])
    assert (notice.sample_name, notice.for_quarantine) == ("path='a.jpg'", [(11, "path='a.jpg'")])
    assert (changes.excluded, changes.counted, changes.new) == ([11], [11], [(11, "listed", False, 0.0)])
    assert (changes.unexplained_deaths, decision.attempts.count) == (0, 0)


@pytest.mark.parametrize(("mode", "in_group", "action"), [("skip", False, "REDO"), ("skip", True, "STOP")])
def test_a_rank_never_skips_a_whole_batch(mode, in_group, action):
    given = facts(
        Raised(changed(ERROR, position=0), finding=Finding.CONFIRMED),
        edit=BatchEdit.of([11]),
        on_bad_sample=mode,
        in_process_group=in_group,
    )
    decision, _ = decided(given)
    assert (decision.action.name, decision.edit.loaded_keys) == (action, [11] * in_group)


def test_without_a_good_sample_at_hand_nothing_stands_in():
    decision, _ = decided(
        facts(Raised(changed(ERROR, position=0), finding=Finding.CONFIRMED), edit=BatchEdit.of([11]), loaded_batches=[])
    )
    assert decision.action is Action.STOP


@pytest.mark.parametrize(("counted", "action"), [(9, Action.REDO), (10, Action.STOP)])
def test_the_automatic_budget_is_one_sample_in_a_hundred(counted, action):
    given = facts(CONFIRMED, bad_samples=bad_samples(counted=set(range(100, 100 + counted))))
    assert decided(given)[0].action is action


def test_an_exception_that_an_earlier_epoch_reported_is_left_out_in_silence():
    epoch = bad_samples(11, failure=ERROR)
    epoch.of_loader.forget([11], 0.0)
    decision, _ = decided(facts(Raised(ERROR), bad_samples=epoch))
    epoch.apply(decision.bad_samples, ERROR, None, 0.0)
    assert (decision.notices, decision.edit.bad, list(epoch.of_loader.known)) == ((), {1}, [11])


def test_a_sample_that_fails_only_with_others_is_left_out_of_that_batch_alone():
    decision, _ = decided(died(), verdict=verdict("bad-combination", 10, 11))
    assert decision.edit.loaded_keys == [10, 12, 12, 13]
    assert (decision.bad_samples.counted, decision.bad_samples.excluded, decision.bad_samples.new) == ([11], [], [])


def test_a_stand_in_that_fails_gives_way_to_one_from_another_batch():
    assert decided(died(edit=with_stand_in()))[0].edit.loaded_keys == [10, 0, 12, 13]


def test_samples_that_only_do_not_stack_are_never_blamed():
    def fails(keys):
        return COLLATING if len(set(keys)) > 1 else None

    assert decided(facts(Raised(COLLATING)), fails)[0].action is Action.PROPAGATE


@pytest.mark.parametrize("event", [Died(CRASH), CONFIRMED, Sending()])
def test_the_sampler_is_not_asked_for_its_length_without_need(event):
    given = facts(event, max_bad_samples=9, epoch_size=pytest.fail, bad_samples=bad_samples(quarantined=[13]))
    assert decided(given, **ONE_BAD)[0].edit.bad


def test_the_pauses_grow_and_add_up_to_a_minute():
    pauses = [decided(died(IDLE, count=count, max_retries=6))[0].pause for count in range(6)]
    assert (pauses == sorted(pauses), pauses[0], sum(pauses)) == (True, 0, 60)


@pytest.mark.parametrize("event", [Died(IDLE), TIMEOUT])
def test_later_retries_wait_as_long_as_the_sixth(event):
    given = [facts(event, count=used, raises=used, furthest_raise=1, max_retries=30) for used in (5, 6, 29)]
    assert [decided(one)[0].pause for one in given] == [29.5] * 3


def test_no_pause_outlasts_the_other_ranks():
    assert decided(facts(TIMEOUT, raises=4, furthest_raise=1, seconds_left=10.0))[0].pause == 5


@pytest.mark.parametrize(("age", "seconds"), [(1.0, 1.0), (3600.0, 30.5)])
def test_before_it_stops_for_a_sample_a_loader_waits_for_at_most_its_age(age, seconds):
    (question,) = decided(facts(CONFIRMED, shuffles=False, now=100.0 + age, built_at=100.0))[1]
    assert sum(question.pauses) == seconds


def test_a_sample_that_loads_again_is_taken_back_and_returns_its_place_in_the_budget():
    epoch = bad_samples(11, 12, due=[11, 12], counted={11, 12}, excluded={11, 12})
    decision, _ = decided(facts(Rechecked({11: Status.LOADS, 12: Status.STILL_BAD}), bad_samples=epoch))
    epoch.apply(decision.bad_samples, None, None, 0.0)
    assert [notice.sample.key for notice in decision.notices] == [11]
    assert (epoch.counted, epoch.excluded, list(epoch.of_loader.known), epoch.of_loader.due) == ({12}, {12}, [12], {})


def test_the_search_is_told_that_the_job_is_about_to_stop():
    actions = [decided(died(IDLE, count=count))[1][0].notice.action for count in (4, 5)]
    assert actions == ["retried", "raised"]


def test_the_samples_that_were_not_loaded_yet_guard_against_an_outage_until_that_has_lasted():
    def check(**given):
        asked = decided(died(other_samples=lambda: OtherSamples(loaded=[3], coming=[20]), **given))[1]
        return list(asked[0].request.outage_check.loaded), list(asked[0].request.outage_check.coming)

    assert check() == ([10, 3], [20, 13, 12])
    assert check(count=5) == check(bad_samples=bad_samples(damage_until=1.0)) == ([10, 3], [])
    assert decided(died(count=5, blame=EVERYTHING_FAILS), **ONE_BAD)[0].bad_samples.outage_is_lasting


@pytest.mark.parametrize(
    ("given", "may_run_trials"),
    [
        ({}, False),
        ({"count": 5}, True),
        ({"replay_has_matched": True}, True),
        ({"restart_state": RestartState(is_replaying=True)}, True),
        ({"count": 5, "replay_has_matched": True, "replay_has_diverged": True}, False),
    ],
)
def test_no_trial_reads_a_stream_that_it_might_use_up(given, may_run_trials):
    (question,) = decided(on_stream(Died(CRASH), **given))[1]
    assert isinstance(question, Investigate) and (question.no_trials is None) == may_run_trials


@pytest.mark.parametrize(("made", "found", "warns"), [(3, None, True), (0, None, False), (3, "its own", False)])
def test_damage_to_the_heap_brings_one_warning_about_the_batches_delivered(made, found, warns):
    given = died(changed(IDLE, message="free(): invalid pointer"), made=made, made_since=(1, 40))
    (notice,) = decided(given, verdict=verdict("flaky", warning=found))[0].notices
    assert isinstance(notice, Publish)
    assert ("3 batches, from batch 40 of epoch 1" in notice.explanation[0]) == warns


@pytest.mark.parametrize(
    ("given", "remakes"),
    [
        ({}, True),
        ({"restart_state": RestartState(seeds_have_changed=True)}, False),
        ({"last_death": changed(CRASH, stage="init"), "count": 2}, True),
        ({"last_death": changed(CRASH, stage="init"), "count": 3}, False),
        ({"last_death": changed(KILLED, stage="init"), "count": 3}, True),
    ],
)
def test_a_new_process_makes_its_generators_again_unless_that_has_gone_wrong(given, remakes):
    resume = decided(facts(RestartDue(), history=MapHistory(), redraw=2, **given))[0].resume
    assert (resume.remakes_generators, resume.redraw) == (remakes, 2)


def test_other_seeds_are_never_accepted_in_silence():
    assert [type(notice) for notice in decided(facts(Diverged()))[0].notices] == [NoteInexact]


def test_a_restarted_stream_begins_at_its_start_and_a_death_forgets_the_plans():
    decision, _ = decided(on_stream(Diverged(), on_broken_stream="restart"))
    assert (decision.history.position, [plan.steps for plan in decision.restart_state.plans]) == (0, [()])
    assert decided(from_state(Died(CRASH), TWO_PLANS))[0].restart_state == RestartState()


def test_quarantined_samples_are_taken_out_together():
    decision, _ = decided(facts(Sending(), bad_samples=bad_samples(quarantined=KEYS[1:]), on_bad_sample="skip"))
    assert (decision.edit.loaded_keys, decision.bad_samples.counted) == ([10], ())
