import numpy as np
import pytest
import torch

from rollcage.dataset import random_state
from rollcage.records import protocol
from tests.datasets import draws


@pytest.mark.parametrize("earlier", [0, 1, 2, 701])
def test_restoring_repeats_every_draw(earlier):
    for _ in range(earlier):
        draws()
    state = random_state.capture()
    expected = [draws().tolist() for _ in range(3)]
    random_state.restore(state)
    assert [draws().tolist() for _ in range(3)] == expected


def test_the_quick_readers_are_in_use_here():
    assert [part[:1] for part in random_state.capture()[:2]] == [b"r", b"r"]


def test_another_numpy_bit_generator_is_followed():
    original = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(1))
    try:
        state, expected = random_state.capture(), np.random.rand()
        random_state.restore(state)
        assert np.random.rand() == expected
    finally:
        np.random.set_bit_generator(original)


def test_only_what_changed_is_sent():
    before = random_state.capture()
    np.random.rand()
    change = random_state.changes(before, after := random_state.capture())
    assert [part is not None for part in change] == [False, True, False, False]
    assert protocol.updated(before, change) == after


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_using_up_torchs_waiting_normal_deviate_is_seen(dtype):
    for _ in range(4):
        torch.randn(1, dtype=dtype)
        assert random_state.capture()[2] == torch.get_rng_state().numpy().tobytes()
