"""Mosaic's StreamingDataset, whose workers cannot be replaced."""

import pytest

from tests.libraries.cases import check, needs

pytestmark = [pytest.mark.processes, pytest.mark.thorough, needs("streaming")]

PROGRAM = "with_mosaic.py"


def test_without_a_death_the_batches_are_mosaics_and_its_state_resumes(tmp_path):
    check(PROGRAM, "resumes", folder=tmp_path)


@pytest.mark.parametrize("fault", ["kill", "crash"])
def test_a_death_stops_the_job_with_the_reason(fault, tmp_path):
    check(PROGRAM, f"stops:{fault}", folder=tmp_path)
