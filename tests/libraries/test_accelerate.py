"""Accelerate's loaders, with torchdata's inside or over a shard of a stream."""

import pytest

from tests.libraries.cases import check, needs

pytestmark = [pytest.mark.processes, pytest.mark.thorough, needs("accelerate", "torchdata", "datasets")]

PROGRAM = "with_accelerate.py"


def test_a_stateful_loader_gives_the_same_batches_after_a_death_and_its_states_load_both_ways(tmp_path):
    assert "left alone" not in check(PROGRAM, "resumes:rows", "resumes:stream", folder=tmp_path)


def test_a_bad_sample_is_named_and_replaced(tmp_path):
    check(PROGRAM, "replaces", folder=tmp_path)


def test_our_loader_keeps_its_protection_when_it_is_made_stateful_or_sharded(tmp_path):
    cases = [f"keeps_our_protection:{case}" for case in ("rows:stateful", "stream:plain", "stream:stateful")]
    assert "left alone" not in check(PROGRAM, *cases, folder=tmp_path)
