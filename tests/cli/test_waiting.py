"""The advice on waiting as a pure function, its wording, and the summary of real jobs."""

import os

import msgspec
import pytest
from msgspec.structs import replace

from rollcage.cli.views import waiting
from rollcage.cli.waiting_advice import Change, Reason, advise
from rollcage.records.waiting import Looks, Setup, WaitReport, Waits
from tests.support import run_job

LINE = "data.py:31 in __getitem__   frames = decode(path)"
BUSY = WaitReport(
    loader="Clips",
    seconds=100,
    setup=Setup(num_workers=4, can_seed_batches=True),
    waits=Waits(total=50, first_start=1, first_batches=1, batches=1000, starts=1, loaders=1),
    looks=Looks(count=500, seconds=48, loading=46, computing=95, blocked=5, most_workers=4),
    cores=4,
    free_cores=0.1,
    lines={LINE: 90, "": 10},
    stacks=100,
    slowest={"sample 7": 0.5},
)
"""The workers of this job keep all its cores busy. Each case changes some fields of it, or of its parts."""
BLOCKED = {"computing": 5, "blocked": 95}
TAIL = {"loading": 20, "held_up": 26, **BLOCKED}
STREAM = {"iterable": True, "can_seed_batches": False}
SCALING = {"seeds_batches": True, "max_workers": "auto"}
STARTS = {"later_starts": 40, "starts": 20}


def report(**changes):
    def changed(record, **more):
        return replace(record, **more, **{key: changes[key] for key in changes.keys() & set(record.__struct_fields__)})

    looks = replace(changed(BUSY.looks), seconds=changes.get("looked", BUSY.looks.seconds))
    return changed(BUSY, setup=changed(BUSY.setup), waits=changed(BUSY.waits), looks=looks)


CASES = {
    "all cores decode": ({}, Reason.CORES_BUSY, Change.COMPUTE_LESS_OR_ADD_CORES),
    "cores are free": ({"free_cores": 8}, Reason.CORES_FREE, Change.SCALE_WORKERS),
    "free cores are not known": ({"free_cores": None}, Reason.UNKNOWN, None),
    "half computing on busy cores": ({"computing": 50, "blocked": 50}, Reason.UNKNOWN, None),
    "storage": (BLOCKED, Reason.BLOCKED, Change.SCALE_WORKERS),
    "storage under a stream": (BLOCKED | STREAM, Reason.BLOCKED, Change.MORE_WORKERS),
    "storage while scaling": (BLOCKED | SCALING, Reason.BLOCKED, Change.WAIT_LESS),
    "free cores while scaling": (SCALING | {"free_cores": 8}, Reason.CORES_FREE, Change.COMPUTE_LESS),
    "at max_workers": (BLOCKED | SCALING | {"max_workers": 4}, Reason.BLOCKED, Change.RAISE_MAX_WORKERS),
    "below max_workers": (BLOCKED | SCALING | {"max_workers": 9}, Reason.BLOCKED, Change.WAIT_LESS),
    "a heavy tail": (TAIL, Reason.SLOW_BATCHES, Change.SEED_BY_BATCH),
    "a heavy tail, seeded already": (TAIL | {"seeds_batches": True}, Reason.SLOW_BATCHES, Change.PREFETCH_MORE),
    "a heavy tail in a stream": (TAIL | STREAM, Reason.SLOW_BATCHES, Change.PREFETCH_MORE),
    "a heavy tail on busy cores": ({"loading": 20, "held_up": 26}, Reason.CORES_BUSY, Change.COMPUTE_LESS_OR_ADD_CORES),
    "too few shards": (BLOCKED | STREAM | {"loading": 12, "ended": 36}, Reason.STREAMS_ENDED, Change.SPLIT_STREAM),
    "no workers": ({"num_workers": 0}, Reason.NO_WORKERS, Change.USE_WORKERS),
    "no workers, one core": ({"num_workers": 0, "cores": 1}, Reason.CORES_BUSY, Change.COMPUTE_LESS_OR_ADD_CORES),
    "no workers, a slow sampler": ({"num_workers": 0, "lines": {"": 90}}, Reason.UNKNOWN, None),
    "pauses between retries": (BLOCKED | {"lines": {"": 90}}, Reason.UNKNOWN, None),
    "starting each epoch": (STARTS, Reason.STARTS, Change.PERSISTENT_WORKERS),
    "a new loader each epoch": (STARTS | {"loaders": 20}, Reason.STARTS, Change.ONE_LOADER),
    "persistent already": (STARTS | {"keeps_workers": True}, Reason.STARTS, None),
    "filling a shuffle buffer": ({"first_batches": 40}, Reason.FIRST_BATCHES, None),
    "epochs left early": ({"unused_batches": 40}, Reason.UNUSED_BATCHES, Change.SHORTER_SAMPLER),
    "recovery": (BLOCKED | {"seconds_lost": 40}, Reason.RECOVERY, None),
    "recovery at the starts": ({"later_starts": 30, "seconds_lost": 22}, Reason.UNKNOWN, None),
    "idle workers": ({"loading": 10}, Reason.TRAINING_PROCESS, None),
    "few batches": ({"batches": 3}, Reason.UNKNOWN, None),
    "few looks": ({"count": 3}, Reason.UNKNOWN, None),
    "seldom seen waiting for workers": ({"looked": 5, "loading": 5}, Reason.UNKNOWN, None),
}


def event(one, pid=1):
    return {"event": "waiting", "pid": pid, "reports": [msgspec.to_builtins(one)]}


def said(*events):
    return "\n".join(waiting.summary(events))


@pytest.mark.parametrize("case", CASES)
def test_the_change_follows_from_what_was_measured(case):
    changes, reason, change = CASES[case]
    assert advise(report(**changes)) == (reason, change)
    assert ("\n  try   " in said(event(report(**changes)))) == (change is not None)


def test_the_cases_cover_every_reason_and_change():
    assert {part for _, *parts in CASES.values() for part in parts} == {*Reason, *Change, None}


@pytest.mark.parametrize(
    "changes",
    [{"total": 9}, {"total": 2.5, "seconds": 3}, {"first_start": 49}, {"seconds_lost": 48}, {"version": 2}],
    ids=["under a tenth", "a short job", "one slow start", "only recovery", "a later release"],
)
def test_nothing_is_said_of(changes):
    assert said(event(report(**changes))) == ""


def test_a_line_is_named_only_if_the_stacks_bear_it_out():
    assert "Make data.py:31 cheaper" in said(event(BUSY))
    for changes in [{"lines": {LINE: 40}}, {"lines": {LINE: 4}, "stacks": 4}, {"unread_stacks": 80}]:
        assert "Make the loading cheaper" in said(event(report(**changes)))


def test_the_rank_that_waited_longest_speaks_and_its_latest_report_counts():
    text = said(event(report(rank=0, total=90)), event(report(rank=0, total=20)), event(report(rank=1), pid=2))
    assert text.startswith("rollcage: rank 1 waited for data 50% of its time (50.0 s of 100.0 s). So did 1 other")


def test_a_short_lived_process_does_not_speak_for_a_long_job():
    assert said(event(BUSY), event(report(seconds=10_000), pid=2)) == ""


def test_a_users_text_is_escaped():
    assert "slow  1.0 s  a\\x1b[2J" in said(event(report(slowest={"a\x1b[2J": 1.0})))


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        ({"on_other_thread": True}, "If it only fetches ahead"),
        ({"first_start": 15, "later_starts": 5}, "20.0 s of the waiting went into starting workers"),
        ({"unused_batches": 20}, "20.0 s of the waiting went into finishing epochs"),
        ({"seconds_stopped": 30}, "30.0 s in which the job was suspended"),
    ],
)
def test_what_the_reason_leaves_out_gets_a_note(changes, note):
    assert note in said(event(report(**changes))).partition("\n  note  ")[2]
    assert "  note  " not in said(event(BUSY))


def test_slow_first_batches_without_workers_come_with_their_line():
    assert LINE in said(event(report(first_batches=40, num_workers=0)))
    assert LINE not in said(event(report(first_batches=40)))


@pytest.mark.processes
@pytest.mark.parametrize(
    ("arguments", "change"),
    [
        ([1], "--max-workers auto"),
        pytest.param([0], "num_workers=4", marks=pytest.mark.thorough),
        pytest.param([1, "spawn"], "--max-workers auto", marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_the_summary_names_the_line_the_sample_and_the_change_and_no_sleep_is_interrupted(arguments, change):
    done = run_job("waiting.py", "slow", *arguments)
    assert done.returncode == 0, done.stderr
    rows = {line[2:6].strip(): line for line in reversed(done.stderr.splitlines())}
    assert "the loop waited for data" in done.stderr and change in rows["try"], done.stderr
    assert "waiting.py:" in rows["time"] and "usleep" in rows["time"], done.stderr
    assert "sample 21, path='photos/0021" in rows["slow"] and "\x1b" not in done.stderr


@pytest.mark.processes
@pytest.mark.thorough
@pytest.mark.parametrize("obstacle", ["HANDLES_SIGCHLD", "UNREADABLE"])
def test_where_no_stack_may_be_read_the_summary_says_so_and_gives_the_rest(obstacle, native):
    done = run_job("waiting.py", "slow", 0, prefix=[native / "no_ptrace"], env={**os.environ, obstacle: "1"})
    assert done.returncode == 0, done.stderr
    assert all(words in done.stderr for words in ("stacks could not be read", "sample 21", "num_workers=4")), (
        done.stderr
    )


@pytest.mark.processes
def test_time_that_goes_into_starting_workers_calls_for_persistent_ones():
    said = run_job("waiting.py", "starts", 1).stderr
    assert "started 5 times" in said and "persistent_workers=True" in said, said


@pytest.mark.processes
def test_finishing_the_batches_of_epochs_left_early_counts_as_waiting():
    said = run_job("waiting.py", "left early", 1).stderr
    assert "Epochs were left early" in said and "lower prefetch_factor" in said, said


@pytest.mark.processes
def test_naming_a_slow_sample_does_not_move_the_datasets_file(tmp_path):
    done = run_job("waiting.py", "one file", 0, cwd=tmp_path)
    assert done.returncode == 0 and "  slow  " in done.stderr, done.stderr
