"""A loop that catches Ctrl-C and goes on gets every batch, or an error. It never meets a gap."""

import contextlib
import itertools
import signal
import sys

import pytest
import torch

import rollcage
from rollcage.loader.iterator import MultiprocessIterator
from tests.support import eventually

pytestmark = pytest.mark.processes

SIZE = 6


def lazy_sampler():
    yield from range(SIZE)


def next_with_a_signal(batches, step, number):
    """Send a signal at that step of one `next()`. The steps are the calls and returns, where Python handles signals."""
    steps = itertools.count()

    def at_step(frame, event, called):
        if event == "c_call" and called.__name__ == "__exit__":
            return  # Python handles no signal just before `with` releases a lock, and one here would leave it held.
        in_the_loop = frame.f_code is next_with_a_signal.__code__
        leaving = event == "return" and frame.f_code is MultiprocessIterator.__next__.__code__
        if not in_the_loop and not leaving and next(steps) == step:
            signal.raise_signal(number)

    sys.setprofile(at_step)
    try:
        return next(batches)
    finally:
        sys.setprofile(None)


def with_replies_waiting(loader):
    """An iterator whose first `next()` takes the same steps each time."""
    batches = iter(loader)
    assert eventually(lambda: batches._dispatcher.poller._poll.poll(1000))
    return batches


@pytest.fixture
def alarm_raises():
    def expire(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, expire)
    yield
    signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.thorough)])
def test_ctrl_c_at_any_step_of_next_leaves_no_silent_gap(stride):
    outcomes = set()
    for step in itertools.count(0, stride):
        rows = torch.arange(SIZE)
        loader = rollcage.DataLoader(rows, None, sampler=lazy_sampler(), num_workers=1, prefetch_factor=1)
        batches = with_replies_waiting(loader)
        with contextlib.suppress(KeyboardInterrupt):
            next_with_a_signal(batches, step, signal.SIGINT)
            break
        try:
            assert [batch.item() for batch in batches] == list(range(SIZE)), step
            outcomes.add("every batch")
        except rollcage.WorkerError:
            outcomes.add("an error")
    assert outcomes == {"every batch", "an error"}


class Signals:
    """A sample that sends a signal as it is rebuilt."""

    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        return signal.raise_signal, (self.number,)


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGUSR1, TimeoutError)])
def test_a_batch_lost_to_a_signal_handler_ends_the_epoch_and_stays_owed(number, error, alarm_raises):
    samples = [0, Signals(number), 2]
    loader = rollcage.StatefulDataLoader(samples, None, num_workers=1, persistent_workers=True)
    batches = iter(loader)
    next(batches)
    with pytest.raises(error):
        next(batches)
    with pytest.raises(rollcage.WorkerError, match="interruption"):
        next(batches)
    samples[1] = 1
    resumed = rollcage.StatefulDataLoader(samples, None, num_workers=1, persistent_workers=True)
    resumed.load_state_dict(loader.state_dict())
    assert (list(resumed), list(loader)) == ([1, 2], [0, 1, 2])
