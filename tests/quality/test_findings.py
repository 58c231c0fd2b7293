"""Two mechanisms of each silent fault, and pipelines that tempt a wrong finding. `make quality` runs them all."""

import pytest

import rollcage
from tests.marks import thorough
from tests.quality.silent_faults import PIPELINES, grade

pytestmark = pytest.mark.processes

CHOSEN = {
    "albumentations_unseeded",
    "one_seed_for_all_ranks",
    "albumentations_that_only_resizes",
    "sampler_with_a_fixed_seed",
    "set_epoch_behind_persistent_workers",
    "epoch_in_shared_memory",
    "webdataset_shuffled_and_not_split",
    "stream_split_by_worker_and_not_by_rank",
    "stream_split_in_a_job_of_one_process",
    "tarfile_opened_before_the_fork",
    "stream_reads_lines_of_an_inherited_file",
    "h5py_opened_before_the_fork",
    "indices_divided_without_padding",
    "five_shards_for_two_ranks",
    "unequal_shares_make_as_many_batches",
    "every_sample_is_kept",
    "large_list_of_strings",
    "cache_with_a_limit",
}


@pytest.mark.parametrize("name", [name if name in CHOSEN else thorough(name) for name in PIPELINES])
def test_the_findings_are_right(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    result = rollcage.check(PIPELINES[name].make)
    assert grade(name, result) == "right", result
