"""torchdata's StatefulDataLoader, compared with itself without rollcage."""

import pytest

from tests.libraries.cases import assert_held, check, needs
from tests.support import run_job

pytestmark = [pytest.mark.processes, needs("torchdata")]

PROGRAM = "with_torchdata.py"
SOURCES = ["shuffled", "counting", "torchs-sampler", "distributed", "stateless", "positioned", "cursor", "own-cursor"]
OPTIONS = ["plain", "persistent", "every-3", "no-snapshots"]
RESUMES = ["resumes:counting:every-3:5", "resumes:positioned:persistent:1"]
OTHERS = ["dies_while_starting", "replaces", "resumes_again:stateless:plain", "refuses_other_workers", "knows_samplers"]


def test_batches_and_states_are_torchdatas_through_deaths_and_states_load_both_ways(tmp_path):
    assert "left alone" not in check(PROGRAM, *RESUMES, folder=tmp_path)


@pytest.mark.thorough
@pytest.mark.parametrize("source", SOURCES)
def test_that_holds_for_every_kind_of_dataset_and_snapshot(source, tmp_path):
    cases = [f"{case}:{source}:{option}" for option in OPTIONS for case in ("resumes", "resumes_again")]
    # torchdata itself cannot load the first snapshot of this sampler's second epoch.
    unloadable = {"resumes:distributed:every-3", "resumes:distributed:no-snapshots"}
    check(PROGRAM, *(case for case in cases if case not in unloadable), folder=tmp_path)


def test_a_bad_sample_is_named_and_replaced_and_a_state_survives_an_early_death_and_a_second_resume(tmp_path):
    check(PROGRAM, *OTHERS, folder=tmp_path)


def test_an_unmodified_job_survives_under_run(tmp_path):
    job = run_job(PROGRAM, "survives_under_run", cwd=tmp_path)
    assert_held(job, "survives_under_run")
    assert "rollcage: protecting Rows" in job.stderr and "left alone" not in job.stderr


@pytest.mark.thorough
def test_a_bad_sample_stops_a_loader_that_does_not_shuffle(tmp_path):
    check(PROGRAM, "stops_without_shuffling", folder=tmp_path)


@pytest.mark.thorough
def test_a_skipped_batch_does_not_shift_a_resumed_epoch(tmp_path):
    check(PROGRAM, "resumes_past_skipped_batches", folder=tmp_path)


@pytest.mark.thorough
@needs("datasets")
@pytest.mark.parametrize("mode", ["skip", "replace"])
def test_a_streams_bad_records_are_stepped_over_and_cost_a_resumed_epoch_no_others(mode, tmp_path):
    check(PROGRAM, f"resumes_past_skipped_records:{mode}", folder=tmp_path)


@pytest.mark.thorough
def test_it_differs_from_torchdata_where_the_manual_says(tmp_path):
    check(PROGRAM, "raises_errors_of_the_start_and_of_states", "counts_a_stateless_stream_once", folder=tmp_path)


@pytest.mark.thorough
def test_a_state_reaches_spawned_workers_and_their_replacements(tmp_path):
    check(PROGRAM, "spawns", folder=tmp_path)


def test_without_workers_or_in_an_unknown_version_it_keeps_its_iterator_and_says_so_once(tmp_path):
    log = check(PROGRAM, "without_workers", "of_another_version", folder=tmp_path)
    first, second = [line for line in log.splitlines() if line.startswith("rollcage:")]
    assert "StatefulDataLoader has no workers and an iterator of its own, so it is left alone" in first
    assert "torchdata 99.0 is not one that rollcage knows" in second
