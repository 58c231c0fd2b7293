"""Workers, their tasks and their histories, driven by hand."""

import pickle
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollcage.records import protocol
from rollcage.records.protocol import END, ERROR, READY, Step
from rollcage.recovery.assignment import AnyOrder, InOrder, is_worth_relieving, least_busy
from rollcage.recovery.decisions import RestartState
from rollcage.recovery.events import Died
from rollcage.recovery.history import MapHistory, StreamHistory
from rollcage.recovery.state import Task, TaskState, Worker, WorkerState
from tests.manual.pages import text_of
from tests.recovery.situations import CRASH, STREAM_TASK, reply, stream
from tests.support import seeded


def started(worker_id=0, history=None, tasks=0):
    worker = Worker(worker_id, history or MapHistory(), RestartState())
    worker.start()
    for serial in range(1, tasks + 1):
        worker.add(Task(worker_id, serial, protocol.TASK, pickle.dumps([serial]), serial))
    return worker


def answer(worker, **fields):
    return worker.accept(reply(serial=worker.tasks[0].serial, **fields), epoch=0)


@pytest.mark.parametrize("kind", [WorkerState, TaskState])
def test_the_manual_gives_each_state_its_meaning(kind):
    name = kind.__name__.removesuffix("State")
    rows = re.findall(rf"^\| {name} `([A-Z]+)` \| ([^|]+) \|", text_of("docs/architecture.md"), re.M)
    assert rows == [(state.name, state.value) for state in kind]


@seeded(200)
@given(st.lists(st.sampled_from(["add", "answer", "die", "raise", "drop", "start"]), max_size=40))
def test_every_task_finishes_once_and_is_sent_only_while_there_is_a_process(steps):
    worker, tasks, finished = started(), [], []
    for step in [*steps, "start", *["answer"] * len(steps)]:
        if step == "add":
            tasks.append(task := Task(0, len(tasks) + 1, protocol.TASK, b"", len(tasks)))
            assert worker.add(task) == worker.is_working
        elif step == "start" and worker.state is WorkerState.DOWN:
            worker.start()
        elif step == "answer" and worker.is_working and worker.tasks:
            finished.append(answer(worker))
            assert worker.state is WorkerState.RUNNING
        elif step in ("die", "raise", "drop") and worker.is_working:
            worker.interrupt(Died(CRASH))
            if step == "drop" and worker.tasks:
                finished.append(worker.tasks[0])
                worker.settle(worker.tasks[0])
            worker.go_on() if step == "raise" else worker.go_down()
        assert {task.state for task in worker.tasks} <= {TaskState.PENDING}
    assert finished == tasks and TaskState.PENDING not in {task.state for task in tasks}


def test_a_reply_to_any_task_but_the_oldest_is_not_accepted():
    worker = started(tasks=2)
    assert (worker.accept(reply(serial=2), 0), worker.accept_exception(reply(serial=2))) == (None, False)
    assert worker.accept_exception(reply(serial=1)) and len(worker.tasks) == 2


def test_past_the_end_of_a_stream_only_the_start_of_an_epoch_is_sent():
    worker = started(history=StreamHistory(), tasks=2)
    tasks = [*worker.tasks, Task(0, 3, protocol.TASK, b"", 3)]
    answer(worker, kind=END)
    assert (worker.add(tasks[2]), [task.result for task in tasks]) == (False, [END] * 3)
    assert worker.add(Task(0, 4, protocol.EPOCH, None))


def test_a_state_gets_the_history_of_the_latest_task_that_the_loop_took():
    worker = started(tasks=3)
    first, second, third = (answer(worker, saved=saved) for saved in (b"1", b"2", b"3"))
    for task in (second, first):
        worker.hand_over(task)
    assert (worker.taken_history.saved[1], worker.history) == (b"2", third.history)


def test_a_map_history_replays_only_the_tasks_since_its_last_checkpoint():
    history = MapHistory().after(reply(ERROR), b"a").after(reply(saved=b"state"), b"b")
    later = history.after(reply(ERROR), b"c").after(reply(ERROR), b"d")
    assert (later.plan().checkpoint.saved, later.plan().steps) == (b"state", (Step(b"c"), Step(b"d")))
    assert history.plan().steps == ()


def test_a_stream_is_replayed_with_checks_after_one_two_and_four_batches():
    (plan,) = stream(5).plans(100, epoch_is_over=False)
    assert [(step.times, step.digest) for step in plan.steps] == [(1, 101), (1, 102), (2, 104), (1, 105)]
    assert stream(5).plans(4.9, epoch_is_over=False) == ()


def test_a_saved_state_is_checked_first_and_taken_on_trust_last():
    first, whole, last = stream(5, saved=b"state").plans(100, epoch_is_over=False)
    assert (first.checkpoint.position, first.steps[-1].digest, whole.checkpoint) == (4, 105, None)
    assert (last.checkpoint.position, bool(last.caveat)) == (5, True)
    assert stream(5, saved=b"state").exact_plans() == (first, whole)


def test_an_epoch_without_a_batch_is_reached_through_the_one_before():
    history = stream(2).after(reply(END, digest=9), STREAM_TASK).after(reply(READY), 77)
    plan = history.exact_plans()[0]
    assert (plan.checkpoint, plan.steps[-2].digest, plan.steps[-1].shared_seed) == (None, 9, 77)
    assert (history.position, history.exhausted) == (0, False)


def test_workers_take_turns_until_their_streams_end():
    workers = [started(worker_id) for worker_id in range(3)]
    turns = InOrder(workers)
    assert [turns.next_worker().id for _ in range(4)] == [0, 1, 2, 0]
    workers[1].set_active(False)
    assert [turns.next_worker().id for _ in range(3)] == [2, 0, 2]
    for worker in workers:
        worker.set_active(False)
    assert turns.next_worker() is AnyOrder(workers, 2).next_worker() is None


def test_out_of_order_a_worker_with_its_share_or_a_slow_task_loses_its_turn():
    full, slow, free = workers = [started(0, tasks=2), started(1, tasks=2), started(2, tasks=1)]
    assert is_worth_relieving(slow, [free]) and least_busy([full, free]) is free
    (moved,) = slow.withdraw_waiting()
    assert AnyOrder(workers, 2).next_worker() is free
    free.adopt(moved, 9)
    assert (moved.worker_id, slow.load, free.load) == (2, 1, 2)
    assert not is_worth_relieving(slow, [free])
    assert (slow.accept_withdrawn(reply(serial=2)), slow.accept_withdrawn(reply(serial=2))) == (True, False)
