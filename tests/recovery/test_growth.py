import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollcage.recovery.growth import LEAST_GROWTH, SizeUnderLimit, reserve, to_replace
from tests.support import seeded

MIB, GIB = 1 << 20, 1 << 30


def test_the_reserve_grows_with_the_rate_and_the_length_of_a_batch_but_never_past_half_the_limit():
    assert [reserve(limit, 0, 0) for limit in (GIB, 16 * GIB, 1024 * GIB)] == [128 * MIB, GIB, 2 * GIB]
    assert reserve(16 * GIB, 100 * MIB, batch_seconds=8) == GIB + 1000 * MIB
    assert reserve(GIB, GIB, 0) == GIB // 2


@pytest.mark.parametrize(
    ("spare", "growths", "leaving", "chosen"),
    [
        (2000, {"a": 9000}, "", ""),
        (900, {"a": 300, "b": 500}, "", "b"),
        (300, {"a": 300, "b": 500, "c": 100}, "", "ba"),
        (900, {"a": 300, "b": 500}, "b", ""),
        (900, {"a": 100, "b": 100}, "", ""),
        (10, {"a": 8, "b": 8}, "", ""),
    ],
    ids=["to spare", "the most grown", "as many as needed", "one is leaving", "not their doing", "only warmed up"],
)
def test_which_workers_make_room(spare, growths, leaving, chosen):
    in_bytes = {worker: size * MIB for worker, size in growths.items()}
    assert "".join(to_replace(spare * MIB, 1000 * MIB, in_bytes, set(leaving))) == chosen


@seeded(200)
@given(st.integers(LEAST_GROWTH * 4, 8 * GIB), st.floats(0.001, 0.2), st.floats(0, 0.3))
def test_a_steady_leak_is_stopped_before_a_batch_would_pass_the_limit(room, step_share, passing_share):
    size, step, passing = GIB, int(room * step_share), int(room * passing_share)
    watched = SizeUnderLimit(size + room)
    while not watched.is_too_near(size, passing):
        size += step
        assert size + passing <= watched.limit


def test_one_large_file_that_is_mapped_on_first_use_is_not_taken_for_a_leak():
    watched = SizeUnderLimit(2400 * MIB)
    assert not any(watched.is_too_near(size * MIB, 0) for size in (1000, 1600, 1601, 1602, 1603, 1603))


def test_a_process_that_is_near_its_limit_and_does_not_grow_is_left_alone():
    watched = SizeUnderLimit(GIB)
    assert not any(watched.is_too_near(GIB - MIB, 100 * MIB) for _ in range(10))
