"""What `rollcage run` and `rollcage why` say about an exception from a sample."""

import pytest

import rollcage
from rollcage import DataLoader
from rollcage.records import log
from tests.loader.test_exceptions import Clips, Photos, errors_of
from tests.support import run_job, run_rollcage, stored

pytestmark = pytest.mark.processes


@pytest.fixture
def no_scripts(monkeypatch):
    """Running the script that reproduces a failure takes a new interpreter, and so most of the time."""
    monkeypatch.setattr("rollcage.diagnose.reproduction.write", lambda *_: "script.py")


def test_uncaught_exception_is_one_incident_and_its_sample_is_named_last(store):
    job = run_job("raises.py")
    assert "worker 0 raised ZeroDivisionError on sample 5" in job.stderr.partition("The first failure: ")[2]
    assert [incident.samples for incident in stored(store)] == [[5]]


def test_caught_exception_is_not_taken_for_the_jobs_failure():
    first, *_, last = run_job("raises.py", "catch").stderr.partition("The first failure: ")[2].splitlines()
    assert first.endswith("raised KeyError")
    assert "1 exception reached the training loop: worker 0 raised ZeroDivisionError on sample 5" in last


@pytest.mark.usefixtures("no_scripts")
@pytest.mark.parametrize(
    ("dataset", "size", "workers", "culprit"),
    [(Clips(), 4, 2, 5), (Clips(), None, 0, 5), (Photos(8), 8, 2, 8), (Photos(9), 2, 0, 9)],
)
def test_why_finds_the_sample_and_its_file(dataset, size, workers, culprit):
    errors_of(loader := DataLoader(dataset, size, num_workers=workers))
    log.forget()
    verdict = rollcage.why(loader)
    assert (verdict.cause, verdict.confidence, verdict.culprits) == ("bad-sample", "proven", [culprit])
    assert dataset.paths[culprit] in verdict.summary


@pytest.mark.usefixtures("no_scripts")
def test_why_brings_the_exception_about_if_none_is_stored():
    assert rollcage.why(Clips()).culprits == [5]


@pytest.mark.parametrize("dataset", [Clips(error=TimeoutError), Clips(bad=range(16)), Clips(bad=[5, -1])])
def test_why_blames_no_sample_for_a_timeout_a_general_error_or_one_that_has_passed(dataset):
    errors_of(loader := DataLoader(dataset, 4, num_workers=1))
    if -1 in dataset.bad:
        dataset.bad = []
    dataset.guard = (lambda: (yield))()  # It does not pickle, which spares this test a clean interpreter.
    verdict = rollcage.why(loader, budget=10)
    assert (verdict.cause, verdict.culprits) == ("unknown", [])


def test_why_without_a_target_says_what_to_give():
    assert "rollcage why train.py:make_loader" in " ".join(run_rollcage("why").stderr.split())
