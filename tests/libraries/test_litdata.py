"""LitData's StreamingDataLoader, compared with itself without rollcage."""

import pytest

from tests.libraries.cases import check, needs

pytestmark = [pytest.mark.processes, pytest.mark.thorough, needs("litdata")]

PROGRAM = "with_litdata.py"


@pytest.mark.parametrize("source", ["single", "combined"])
def test_batches_and_states_are_litdatas_through_deaths_and_states_load_both_ways(source, tmp_path):
    log = check(PROGRAM, f"resumes:{source}:plain", f"resumes:{source}:persistent", folder=tmp_path)
    assert "left alone" not in log


def test_a_persistent_worker_is_replaced_in_a_later_epoch(tmp_path):
    check(PROGRAM, "dies_in_a_later_epoch", folder=tmp_path)


def test_large_batches_are_checked_after_a_death_and_leave_no_shared_memory(tmp_path):
    check(PROGRAM, "coalesces", folder=tmp_path)


def test_it_keeps_its_other_habits(tmp_path):
    cases = "ends_workers_after_an_error_in_the_loop", "without_workers", "under_our_loader"
    assert "left alone" not in check(PROGRAM, *cases, folder=tmp_path)


def test_a_crashing_record_is_not_named_and_stops_the_job(tmp_path):
    check(PROGRAM, "stops_at_a_crashing_record", folder=tmp_path)


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("threads", "uses threads for its workers"),
        ("profile", "is being profiled"),
        pytest.param("iceoryx2", "sends its batches through iceoryx2", marks=needs("iceoryx2", "msgpack")),
    ],
)
def test_its_other_backends_are_left_alone_with_one_message(option, reason, tmp_path):
    log = check(PROGRAM, f"leaves_alone:{option}", folder=tmp_path)
    assert log.count("left alone") == 1 and f"StreamingDataLoader {reason}, so it is left alone" in log
