import contextlib
import itertools
import json
import subprocess
import sys

import psutil
import pytest

from rollcage.inject.job_log import JobLog
from tests.support import eventually

pytestmark = pytest.mark.processes


@pytest.mark.parametrize("ended_before_it_was_known", [False, True])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_ranks_that_end_between_two_looks_vanish_in_the_order_of_their_ends(order, ended_before_it_was_known):
    def end(rank):
        ranks[rank].kill()
        ranks[rank].wait()

    with contextlib.ExitStack() as stack:
        log = stack.enter_context(contextlib.closing(JobLog()))
        ranks = [stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE)) for _ in order]
        with open(log.path, "a") as file:
            for rank, process in enumerate(ranks):
                print(json.dumps({"event": "loader", "pid": process.pid, "rank": rank}), file=file)
        if ended_before_it_was_known:
            end(order[0])
        log.update()
        for rank in order:
            end(rank)
        log.update()
        assert tuple(event["rank"] for event in log.events if event["event"] == "vanished") == order


def test_a_rank_whose_first_thread_has_gone_before_its_others_is_not_put_first():
    lingers = "import ctypes, os, _thread; _thread.start_new_thread(os.read, (0, 1)); ctypes.CDLL(None).pthread_exit(0)"
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(contextlib.closing(JobLog()))
        commands = [sys.executable, "-c", lingers], ["cat"]
        ranks = [stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE)) for command in commands]
        stack.callback(ranks[0].kill)
        with open(log.path, "a") as file:
            for rank, process in enumerate(ranks):
                print(json.dumps({"event": "loader", "pid": process.pid, "rank": rank}), file=file)
        log.update()
        assert eventually(lambda: psutil.Process(ranks[0].pid).status() == psutil.STATUS_ZOMBIE)
        for process in reversed(ranks):
            process.kill()
            process.wait()
            log.update()
        assert [event["rank"] for event in log.events if event["event"] == "vanished"] == [1, 0]


def test_a_fault_in_reading_the_events_does_not_end_the_job():
    code = "from rollcage.inject import launch; print(launch.run(['sleep', '0.3'], os.environ, lambda: 1 / 0).status)"
    assert subprocess.check_output([sys.executable, "-c", f"import os; {code}"]) == b"0\n"
