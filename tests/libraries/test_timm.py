"""timm's MultiEpochsDataLoader and samplers."""

import pytest

from tests.libraries.cases import check, needs

pytestmark = [pytest.mark.processes, pytest.mark.thorough, needs("timm")]

PROGRAM = "with_timm.py"


def test_the_batches_are_the_same_after_a_death_and_there_is_no_state_to_resume(tmp_path):
    assert "left alone" not in check(PROGRAM, "survives", "has_no_state", folder=tmp_path)


def test_a_bad_sample_is_named_and_replaced_where_the_sampler_shuffles(tmp_path):
    check(PROGRAM, "replaces", "knows_samplers", folder=tmp_path)


def test_each_epoch_has_a_budget_of_its_own_that_fits_its_size(tmp_path):
    cases = "renews:2:unreadable", "renews:2:segfault", "renews:0:unreadable", "sizes_the_budget"
    check(PROGRAM, *cases, folder=tmp_path)
