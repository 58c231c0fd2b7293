import dataclasses
import random

import pytest

from rollcage.records.failure import Failure
from rollcage.recovery.blame import BlameRequest, blame, repeats_needed
from rollcage.recovery.outages import Counts, OutageCheck

CRASH = Failure(kind="crash", stage="fetch", signal="SIGSEGV")
OTHER = Failure(kind="crash", stage="fetch", signal="SIGBUS")
HANG = Failure(kind="hang", stage="fetch")
IN_COLLATION = Failure(kind="crash", stage="collate", signal="SIGSEGV")


def tried(fails, suspects=("s",), controls=(("c",),), failure=CRASH, **more):
    """`fails` gets the keys and the number of trials before this one."""
    rounds = []

    def run(batches):
        done = sum(map(len, rounds))
        rounds.append(batches)
        return [fails(keys, done + number) or None for number, keys in enumerate(batches)]

    request = BlameRequest(failure=failure, suspects=list(suspects), controls=list(map(list, controls)), **more)
    return blame(request, run), rounds


def test_suspect_and_control_alternate_with_a_control_first_and_last():
    result, rounds = tried(lambda keys, _: "s" in keys and CRASH)
    assert (result.culprit, result.alone) == (0, True)
    assert rounds == [[[key]] for key in "cscscsc"]


def test_a_hangs_trials_run_side_by_side():
    result, rounds = tried(lambda keys, _: "s" in keys and HANG, failure=HANG)
    assert result.culprit == 0
    assert list(map(len, rounds)) == [1, 6]


@pytest.mark.parametrize("odd_one", range(1, 7))
def test_one_pass_of_the_suspect_or_one_failure_of_the_control_clears_the_suspect(odd_one):
    assert tried(lambda keys, n: (("s" in keys) != (n == odd_one)) and CRASH)[0].culprit is None


def test_only_the_same_failure_counts():
    assert tried(lambda keys, _: "s" in keys and OTHER)[0].culprit is None


def test_a_control_that_is_bad_itself_is_passed_over_and_more_proof_is_asked():
    result, _ = tried(lambda keys, _: keys != ["c"] and CRASH, controls=["b", "c"])
    assert "5 times of 5" in result.text


def test_when_every_control_fails_the_cause_is_not_the_data():
    result, rounds = tried(lambda keys, _: CRASH, controls="abcde")
    assert (result.culprit, result.everything_fails, len(rounds)) == (None, True, 3)


def test_when_everything_hangs_that_takes_two_time_limits_to_learn():
    result, rounds = tried(lambda keys, _: HANG, controls="abcde", failure=HANG)
    assert (result.everything_fails, list(map(len, rounds))) == (True, [1, 2])


def test_a_suspect_is_never_its_own_control():
    result, rounds = tried(
        lambda keys, _: "s" in keys and CRASH, controls=["s", "sc"], outage_check=OutageCheck(coming="sde")
    )
    assert (result.blamed, rounds[:4]) == (["s"], [[["c"]], [["s"]], [["d"]], [["c"]]])


def test_the_result_has_every_trial():
    result, rounds = tried(lambda keys, _: "s" in keys and CRASH)
    assert [keys for keys, _ in result.trials] == [keys for (keys,) in rounds]
    assert [(row.failures, row.runs) for row in result.trial_counts()] == [(0, 4), (3, 3)]


def test_without_a_control_no_one_is_blamed():
    assert tried(lambda keys, _: CRASH, controls=[])[0].culprit is None


@pytest.mark.parametrize("failure", [CRASH, HANG])
@pytest.mark.parametrize("bad", [(0,), (17,), (31,), (0, 1), (3, 30), (2, 9, 20), (1, 5, 8, 13, 21, 22)])
def test_bisection_finds_the_last_member_of_what_fails(bad, failure):
    result, _ = tried(lambda keys, _: set(bad) <= set(keys) and failure, range(32), failure=failure)
    assert (result.culprit, result.alone) == (bad[-1], len(bad) == 1)
    assert set(result.companions) >= set(bad[:-1])
    assert len(bad) > 4 or result.companions == bad[:-1]


def test_a_collate_fn_that_crashes_on_short_batches_gets_no_one_blamed():
    assert tried(lambda keys, _: (len(keys) < 8 or 5 in keys) and CRASH, range(8))[0].culprit is None


def test_the_proof_asked_grows_with_the_rate_of_unexplained_deaths():
    assert repeats_needed(0, 1000, 1_600_000) == 3
    assert repeats_needed(1, 1_000_000, 1_600_000) == 3
    needed = repeats_needed(10, 1000, 1_600_000)
    assert 1_600_000 * 0.01 ** (needed + 1) <= 1e-4 < 1_600_000 * 0.01**needed


def test_a_one_percent_random_crash_gets_no_one_blamed_in_a_long_epoch():
    chance = random.Random(0)
    repeats = repeats_needed(1, 100, 1_600_000)
    results = [tried(lambda *_: chance.random() < 0.01 and CRASH, repeats=repeats)[0] for _ in range(16_000)]
    assert not any(result.culprit is not None for result in results)


@pytest.mark.parametrize(
    ("failing", "check", "is_outage"),
    [
        ({7}, OutageCheck(loaded=range(32)), True),
        ({7}, OutageCheck(coming=range(32), counts=Counts(10_000, 0)), False),
        ({7, 9}, OutageCheck(coming=range(32), counts=Counts(10_000, 0)), True),
        ({7, 9}, OutageCheck(coming=range(32), counts=Counts(10_000, 100)), False),
        (range(0, 32, 4), OutageCheck(coming=range(4), elsewhere=range(4, 32), counts=Counts(160, 0)), True),
        (range(1, 32, 2), OutageCheck(coming=range(32)), False),
        (range(32), OutageCheck(coming=range(32)), True),
    ],
)
@pytest.mark.parametrize("failure", [CRASH, HANG])
def test_other_samples_show_an_outage_that_spares_the_control(failing, check, is_outage, failure):
    result, _ = tried(lambda keys, _: keys[0] in ("s", *failing) and failure, failure=failure, outage_check=check)
    assert (result.everything_fails, result.blamed) == (is_outage, [] if is_outage else ["s"])


def test_one_chance_failure_of_a_sample_that_had_loaded_is_no_outage():
    result, _ = tried(lambda keys, n: (keys == ["s"] or n == 5) and CRASH, outage_check=OutageCheck(loaded=range(9)))
    assert result.blamed == ["s"]


def test_the_chance_of_many_failures_is_that_of_drawing_them_from_an_urn():
    # With no history every number of failures is equally likely, and after 98 good samples one more fails once in 100.
    assert [Counts().chance_of(n, 3) for n in range(5)] == pytest.approx([1, 0.75, 0.5, 0.25, 0])
    assert Counts(98, 0).chance_of(1, 1) == pytest.approx(0.01)


@pytest.mark.parametrize("loads_alone", [True, False])
def test_a_hang_that_was_at_work_counts_only_if_it_comes_in_a_trial_that_runs_alone(loads_alone):
    busy = dataclasses.replace(HANG, was_active=True)
    result, rounds = tried(lambda keys, n: "s" in keys and not (loads_alone and n == 7) and busy, failure=HANG)
    assert (list(map(len, rounds)), result.blamed) == ([1, 6, 1], [] if loads_alone else ["s"])


@pytest.mark.parametrize("odd", [0, 1, 7])
@pytest.mark.parametrize("control_fits", [True, False])
def test_of_two_samples_that_do_not_collate_the_odd_one_is_blamed(odd, control_fits):
    def shape(key):
        return "grey" if key == odd else "colour" if key < 8 or control_fits else "of another size"

    def fails(keys, _):
        return len(set(map(shape, keys))) > 1 and IN_COLLATION

    result, _ = tried(fails, range(8), [range(8, 16)], IN_COLLATION)
    assert (result.blamed, result.alone, result.fits_no_batch) == ([odd], True, True)


def test_no_trial_holds_a_sample_twice_while_there_are_others():
    def fails(keys, _):
        return (5 in keys or len(set(keys)) < len(keys)) and IN_COLLATION

    result, _ = tried(fails, range(8), [[8], [9, 10, 9, 11], range(12, 17)], IN_COLLATION)
    assert result.blamed == [5]
    assert all(len(set(keys)) == len(keys) for keys, _ in result.trials)
