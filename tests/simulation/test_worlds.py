"""A slice of the worlds that `make simulation` runs."""

from collections import Counter

import pytest

from tests.simulation.job import outcome_of
from tests.simulation.world import KINDS, World


def grades(kind, worlds):
    return Counter(outcome_of(World(seed))[0] for seed in range(KINDS.index(kind), worlds * len(KINDS), len(KINDS)))


@pytest.mark.parametrize("kind", KINDS)
def test_no_good_sample_stays_blamed_and_most_jobs_finish(kind):
    counts = grades(kind, 100)
    assert counts["wrong"] == counts["wrong, with a warning"] == 0
    assert counts["right"] >= 95


def test_the_worlds_do_catch_rules_that_blame_too_soon(monkeypatch):
    monkeypatch.setattr("rollcage.recovery.blame.sign_of_outage", lambda *_: None)
    monkeypatch.setattr("rollcage.recovery.bad_samples.BadSamples.note_failure", lambda *_: None)
    assert grades("partial outage", 100)["wrong"] > 0


@pytest.mark.parametrize("seed", [54895, 67033])
def test_batches_that_fail_by_chance_get_no_combination_blamed(seed):
    assert outcome_of(World(seed))[0] in ("right", "unknown")
