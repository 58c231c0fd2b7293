import random

import numpy as np
import pytest
import torch

from rollcage.dataset import random_sequences, random_state

KINDS = {
    "random": (random.Random, lambda generator: generator.random()),
    "RandomState": (np.random.RandomState, lambda generator: generator.normal()),
    "PCG64": (np.random.default_rng, lambda generator: generator.integers(10)),
    "Philox": (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda generator: generator.random()),
    "torch": (lambda seed: torch.Generator().manual_seed(seed), lambda generator: torch.rand(1, generator=generator)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_copies_that_have_drifted_apart_are_on_one_sequence_and_other_seeds_are_not(kind):
    make, draw = KINDS[kind]

    def state(seed, draws):
        generator = make(seed)
        for _ in range(draws):
            draw(generator)
        return random_state.reader_of(generator)()

    assert random_sequences.leads_to(state(1, 3), state(1, 1000), 4096)
    assert not random_sequences.leads_to(state(1, 1000), state(1, 3), 4096)
    assert random_sequences.on_one_sequence(state(1, 1000), state(1, 0), 4096)
    assert not random_sequences.on_one_sequence(state(1, 3), state(2, 3), 4096)
