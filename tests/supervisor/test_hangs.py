import pytest

from rollcage.supervisor.hangs import Activity, HangClock, HangLimits


def events(limits, cpu_share=0.0, bytes_per_second=0, in_init=False):
    clock, seen = HangClock(limits), {}
    for second in range(1, 1000):
        if event := clock.advance(1, Activity(cpu_share * second, bytes_per_second * second), in_init):
            seen.setdefault(event, second)
    return seen


AUTO = HangLimits.of("auto", iterable=False, deadline=None)


@pytest.mark.parametrize(
    ("activity", "killed_at"),
    [({}, 120), ({"cpu_share": 0.001}, 120), ({"cpu_share": 1}, 600), ({"bytes_per_second": 1}, 600)],
    ids=["asleep", "polling", "computing", "reading"],
)
def test_auto_warns_after_a_minute_and_is_patient_with_a_worker_that_works(activity, killed_at):
    assert events(AUTO, **activity) == {"warn": 60, "kill": killed_at}


def test_auto_only_warns_in_init_and_for_streams():
    assert events(AUTO, in_init=True) == events(HangLimits.of("auto", True, None)) == {"warn": 60}


def test_a_number_applies_everywhere_and_none_nowhere():
    assert events(HangLimits.of(7, True, None), cpu_share=1, in_init=True) == {"kill": 7}
    assert events(HangLimits.of(None, False, 30)) == {}


def test_auto_leaves_time_for_trials_before_the_deadline():
    assert events(HangLimits.of("auto", False, deadline=90), cpu_share=1) == {"warn": 15, "kill": 23}
