"""Datasets and transforms from libraries that keep generators, positions or data behind `state_dict`."""

import importlib.util

import pytest

from tests.support import run_program

pytestmark = pytest.mark.processes

LIBRARIES = ["albumentations", "datasets", "monai", "tensordict"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return run_program("libraries.py", *LIBRARIES, cwd=tmp_path_factory.mktemp("libraries"))


@pytest.mark.parametrize("library", LIBRARIES)
def test_three_epochs_are_torchs_after_a_death_and_a_resume_and_a_bad_sample_is_skipped(library, job):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    assert f"{library} []" in job.stdout.splitlines(), job.stdout + job.stderr
