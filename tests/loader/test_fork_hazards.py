"""Real thread pools that do not survive a fork, with and without `start_method="auto"`."""

import json

import pytest

from tests.marks import thorough
from tests.support import run_program

pytestmark = pytest.mark.processes


def outcome_of(*arguments):
    job = run_program("fork_hazards.py", *arguments)
    assert job.returncode == 0, job.stderr
    return json.loads(job.stdout), job.stderr


@pytest.mark.parametrize(
    "arguments",
    ["openmp map persistent", thorough("openmp map raising"), thorough("openmp stream"), thorough("polars map")],
)
def test_auto_goes_on_in_new_interpreters_with_the_same_batches(arguments):
    library, *others = arguments.split()
    outcome, log = outcome_of(library, "auto", *others)
    assert (outcome["is_same"], outcome["verdicts"], outcome["blamed"]) == (True, [["fork-hazard", "proven"]], []), log
    assert outcome["deaths"] <= 4 and log.count("start as new interpreters") == 1
    assert log.count("The global READER does not pickle") == 1


@pytest.mark.thorough
@pytest.mark.parametrize(("library", "file"), [("openmp", "libgomp"), ("polars", "polars")])
def test_otherwise_the_job_stops_with_the_cause_and_blames_no_sample(library, file):
    outcome, log = outcome_of(library, "none", "map")
    assert (outcome["is_same"], outcome["verdicts"], outcome["blamed"]) == (None, [["fork-hazard", "proven"]], []), log
    assert file in outcome["library"] and "--start-method auto" in log
