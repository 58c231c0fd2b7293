import threading

import pytest

from rollcage import DataLoader, Policy
from tests.quality.cases import Calls
from tests.supervisor.test_deadlocks import without_alarm
from tests.support import run_rollcage


def takes_it_twice(index, lock):
    with lock:
        if index == 5:
            lock.acquire()


@pytest.mark.processes
@pytest.mark.thorough
def test_a_sample_that_deadlocks_is_only_likely_to_blame_if_no_clean_interpreter_can_try_it():
    incidents = []
    policy = Policy(investigate="always", on_bad_sample="skip", on_incident=incidents.append)
    dataset = Calls(takes_it_twice, threading.Lock(), size=16)
    list(DataLoader(dataset, 4, num_workers=1, worker_init_fn=without_alarm, policy=policy))
    verdict = incidents[0].verdict
    assert (verdict.cause, verdict.culprits, verdict.confidence) == ("bad-sample", [5], "likely")
    assert "The fork may play a part" in str(verdict) and "only slow" not in str(verdict)
    assert "nothing could wake it" in " ".join(run_rollcage("show", incidents[0].id).stdout.split())
