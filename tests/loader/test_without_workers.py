"""A loader without workers blames samples by the same rules, and tries a sample that has raised again."""

import pytest
import torch
from torch.utils.data import default_collate

import rollcage


def skipping(dataset, batches, mode="skip", **options):
    policy = rollcage.Policy(on_bad_sample=mode, skip_exceptions=(OSError, RuntimeError))
    return rollcage.DataLoader(dataset, batch_sampler=batches, policy=policy, **options)


class Unreadable:
    """Sample 1 raises the first so many times."""

    def __init__(self, times):
        self.times = times

    def __getitem__(self, key):
        if key == 1 and self.times:
            self.times -= 1
            raise OSError("unreadable")
        return key


def test_samples_that_only_differ_in_length_are_not_blamed():
    loader = skipping([torch.zeros(length) for length in range(1, 9)], [[0, 1, 2, 3], [4, 5, 6, 7]])
    with pytest.raises(RuntimeError, match="stack expects"):
        next(iter(loader))
    assert loader.bad_samples == []


def test_a_sample_that_has_raised_once_is_not_blamed_for_anothers_error():
    def collate(keys):
        if 6 in keys:
            raise RuntimeError("odd")
        return default_collate(keys)

    loader = skipping(Unreadable(1), [[0, 1, 2, 3], [4, 1, 6, 7]], collate_fn=collate)
    assert ([batch.tolist() for batch in loader], loader.bad_samples) == ([[0, 1, 2, 3], [4, 1, 7]], [6])


def test_a_sample_that_stops_the_loop_twice_is_named_both_times():
    batches = iter(loader := skipping(Unreadable(1000), [[0, 1], [1, 2]], mode="raise"))
    for _ in range(2):
        with pytest.raises(rollcage.WorkerError) as error:
            next(batches)
        assert error.value.incident.bad_samples == loader.bad_samples == [1]
