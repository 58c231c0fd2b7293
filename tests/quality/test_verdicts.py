"""One program for each cause, and those that tempt a wrong verdict. `make quality` runs them all."""

import pytest

from tests.marks import thorough
from tests.quality.cases import names_the_right_code
from tests.quality.suite import can_run, grade, outcome_of_mixture, verdict_of

pytestmark = pytest.mark.processes

CHOSEN = {
    "mapped_frames_fill_dev_shm": "--shm-size",
    "leaked_streams_end_in_a_null_pointer": "kept 1 more open for each sample",
    "shard_cut_short_after_mapping": "/shard is mapped into memory",
    "cache_grows_to_a_supervisors_limit": "cache.append(np.ones(",
    "built_for_xop": "lacks xop",
    "function_pointer_overwritten": "Loading sample 57 damaged",
    "write_after_free_breaks_the_allocators_list": "libfaults.so  write_after_free",
    "fork_hazard_in_a_dataset_that_does_not_pickle": "dataset.guard does not pickle",
    "workers_share_a_files_position": "/records",
    "sigsegv_sent_by_another_process": "sh (pid",
    "one_seeded_draw_in_100": "The same random draws",
    "one_record_of_a_shuffled_stream": "one bad record would look the same",
}
THOROUGH = {
    "unchecked_malloc_meets_the_address_limit": "until `ulimit -v` refuses",
    "overrun_whose_crash_comes_at_random": "libfaults.so  overrun_into_neighbour",
    "sample_is_only_slow": "is only slow",
    "openmp_deadlocks_on_large_samples_only": "libgomp",
    "lock_held_by_a_thread_at_the_fork": "held by thread",
    "stream_that_the_training_process_has_begun": "--start-method spawn",
    "one_record_of_a_stream": "item 21 of the stream of worker 1",
    "one_item_in_100_of_a_shuffled_stream": "samples that also loaded",
    "library_exits_without_a_word_at_the_data_limit": "until `ulimit -d` refuses",
    "heap_overrun_found_by_free": "libfaults.so  overrun",
    "block_is_read_after_an_earlier_sample_freed_it": "which drop_frame() in libfaults.so had freed",
    "heap_overrun_in_a_stream": "item 20 of the stream of worker 1",
    "crashes_by_chance_beside_an_unrelated_overrun": "whatever the sample",
    "dict_of_tensors_beside_innocent_growth": "self.tensors[index] = tensor",
    "cached_function_keeps_small_objects": "the cache of tokens_of",
    "library_never_unmaps_its_frames": "libfaults.so  leak_mapping",
    "native_leak_meets_the_address_limit": "libfaults.so  leak_heap",
    "copy_on_read_of_a_large_list": "copy-on-read",
    "decoder_fails_on_a_pair_in_one_batch": "each passes alone",
    "memory_that_forks_do_not_inherit": "--start-method spawn",
    "workers_clash_over_a_device_and_write_a_heartbeat": "'likely'",
    "bad_sample_after_harmless_complaints": "sample 43",
    "crashes_once_after_an_unrelated_overrun": "at sample 33, but nothing ties that",
    "stream_fails_only_with_a_setting_made_at_run_time": "the training process's BACKEND",
    "always_fails_and_does_not_pickle": "dataset.guard does not pickle",
}


@pytest.mark.parametrize(
    ("name", "said"), [*CHOSEN.items(), *(thorough(*case) for case in THOROUGH.items())], ids=[*CHOSEN, *THOROUGH]
)
def test_the_verdict_is_right(name, said, tmp_path):
    if not can_run(name):
        pytest.skip("needs x86 or user namespaces")
    verdict = verdict_of(name, tmp_path)
    assert grade(name, verdict) == "right", verdict
    assert said in str(verdict) and names_the_right_code(name, verdict), verdict


@pytest.mark.parametrize("name", ["raising-samples+partial-outage", thorough("crashing-samples+random-crashes")])
def test_two_faults_at_once_get_only_the_bad_samples_blamed(name, tmp_path):
    outcome = outcome_of_mixture(name, tmp_path)
    assert outcome["grade"] == "right", outcome
