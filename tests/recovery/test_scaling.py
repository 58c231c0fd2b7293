"""The rules for `max_workers`, against a model of a job whose limits are known."""

import dataclasses
import math
import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollcage.recovery.scaling import SHORTEST_PERIOD, Period, Room, Scaling
from tests.support import seeded


@dataclasses.dataclass
class Job:
    """The times are for one batch."""

    latency: float = 0.0
    computing: float = 0.01
    step: float = 0.0
    cores: float = 8
    storage_rate: float = math.inf

    def rate(self, workers):
        limits = workers / (self.latency + self.computing), self.cores / self.computing, self.storage_rate
        return min(*limits, 1 / self.step if self.step else math.inf)

    def period(self, workers, noise=1.0):
        rate = self.rate(workers)
        waiting = max(0.0, 1 - rate * self.step)
        busy = workers if waiting > 1e-9 else rate * (self.latency + self.computing)
        used = rate * self.computing
        queued = max(0.0, busy - rate * (self.latency + self.computing)) if used >= self.cores * 0.999 else 0.0
        seconds = max(SHORTEST_PERIOD, workers / rate)
        return Period(workers, seconds, rate * seconds * noise, waiting, busy, used, queued)


def run(job, seconds, scaling=None, workers=2, most=256, noise=0.0):
    """Return each period's length with its number of workers."""
    scaling, history, generator = scaling or Scaling(), [], random.Random(0)
    while seconds > 0:
        period = job.period(workers, 1 + generator.uniform(-noise, noise))
        history.append((period.seconds, workers))
        seconds -= period.seconds
        workers = scaling.choose(period, Room(2, most, job.cores))
    return history


def mean(history, of):
    return sum(length * of(workers) for length, workers in history) / sum(length for length, _ in history)


def test_slow_storage_gets_enough_workers_to_fill_the_cores_within_ten_seconds():
    job = Job(latency=1.6, computing=0.02, cores=2)
    assert job.rate(run(job, 10)[-1][1]) == job.rate(256)


@pytest.mark.parametrize("cores", [2, 3, 16, 64])
def test_decoding_gets_one_worker_for_each_core(cores):
    history = run(Job(computing=0.05, cores=cores), 60)
    assert history[-1][1] == max(workers for _, workers in history) == cores


def test_a_loop_that_does_not_wait_gets_no_more_workers():
    assert {workers for _, workers in run(Job(latency=0.1, step=0.1), 60)} == {2}


def test_workers_that_saturated_storage_cannot_use_are_taken_back_and_seldom_tried_again():
    job = Job(latency=0.5, computing=0.001, storage_rate=20)
    history = run(job, 3600)
    assert mean(history[3:], job.rate) == pytest.approx(20)
    assert mean(history, lambda workers: workers) < 17
    assert statistics.median(workers for _, workers in history) <= 13


@pytest.mark.parametrize("later", [Job(latency=1, step=0.5), Job(latency=0, computing=0.01)], ids=["idle", "cached"])
def test_workers_go_when_they_are_no_longer_needed(later):
    many = run(Job(latency=1), 20, scaling := Scaling())[-1][1]
    assert many > 100
    few = run(later, 300, scaling, many)[-1][1]
    assert few <= 8 and later.rate(few) == later.rate(many)


def test_a_slow_start_is_not_taken_for_a_gain():
    job, scaling, room = Job(latency=0.1, storage_rate=10), Scaling(), Room(2, 256, 8)
    first = job.period(2)
    more = scaling.choose(first._replace(seconds=first.seconds / 0.75, busy=1.5), room)
    assert more > 2 and scaling.choose(job.period(more), room) == 2


@pytest.mark.parametrize("recovers", [True, False])
def test_new_workers_that_have_waited_for_cores_are_measured_twice(recovers):
    job, scaling, room = Job(latency=1.6, computing=0.02, cores=2), Scaling(), Room(2, 256, 2)
    more = scaling.choose(job.period(16), room)
    slowed = job.period(more, noise=0.5)._replace(queued=18)
    assert scaling.choose(slowed, room) == more
    assert (scaling.choose(job.period(more) if recovers else slowed, room) >= more) == recovers


def test_one_pause_of_the_loop_removes_no_worker():
    job, scaling, room = Job(latency=1, step=0.05), Scaling(), Room(2, 256, 8)
    workers = run(job, 30, scaling)[-1][1]
    assert scaling.choose(job.period(workers)._replace(seconds=60, busy=0.5), room) == workers
    assert scaling.choose(job.period(workers), room) == workers


def test_workers_go_at_once_when_there_is_no_room_for_them():
    assert Scaling().choose(Job(latency=1).period(100), Room(2, 30, 8)) == 30


def test_after_a_refusal_none_is_added_for_minutes():
    (scaling := Scaling()).note_refusal(6)
    assert {workers for _, workers in run(Job(latency=1), 200, scaling, 6)} == {6}


jobs = st.builds(
    Job,
    latency=st.sampled_from([0, 0.001, 0.05, 0.4, 2]),
    computing=st.floats(0.001, 0.5),
    step=st.sampled_from([0, 0.01, 0.1, 1]),
    cores=st.integers(2, 64),
    storage_rate=st.sampled_from([math.inf, math.inf, 5, 50]),
)


@seeded(150)
@given(jobs, st.sampled_from([3, 16, 256]))
def test_any_job_comes_near_its_best_rate_with_few_more_workers_than_that_takes(job, most):
    history = run(job, 900, most=most, noise=0.03)
    assert all(2 <= workers <= most for _, workers in history)
    later = history[len(history) // 4 :]
    needed = next(workers for workers in range(2, most + 1) if job.rate(workers) >= job.rate(most) * 0.999)
    assert mean(later, job.rate) >= 0.9 * job.rate(most)
    assert mean(later, lambda workers: workers) <= 2 * needed + 1
