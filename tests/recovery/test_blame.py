import random

import pytest

from rollcage.records.failure import Failure
from rollcage.recovery.blame import BlameRequest, blame, repeats_needed

CRASH = Failure(kind="crash", stage="fetch", signal="SIGSEGV")
OTHER = Failure(kind="crash", stage="fetch", signal="SIGBUS")
HANG = Failure(kind="hang", stage="fetch")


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
    result, rounds = tried(lambda keys, _: "s" in keys and CRASH, controls=["s", "sc"], untouched="sde")
    assert (result.blamed, rounds[:2]) == (["s"], [[["c"]], [["d"]]])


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
