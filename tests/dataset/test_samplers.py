import pytest
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from rollcage.dataset.samplers import samples_per_epoch, shuffles
from rollcage.recovery.bad_samples import auto_budget

DATA = range(40)


class InOrderForEvaluation(DistributedSampler):
    def __iter__(self):
        return iter(range(self.rank, len(self.dataset), self.num_replicas))


class Wrapper:
    def __init__(self, sampler):
        self.sampler = sampler


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (RandomSampler(DATA), True),
        (SubsetRandomSampler(DATA), True),
        (WeightedRandomSampler([1, 2], 5), True),
        (DistributedSampler(DATA, 2, 0), True),
        (Wrapper(RandomSampler(DATA)), True),
        (DistributedSampler(DATA, 2, 0, shuffle=False), False),
        (InOrderForEvaluation(DATA, 2, 0), False),
        (SequentialSampler(DATA), False),
        (Wrapper(SequentialSampler(DATA)), False),
        ([3, 1, 2], False),
    ],
)
def test_only_an_order_known_to_be_random_counts_as_shuffled(sampler, expected):
    assert shuffles(sampler) is expected
    assert shuffles(BatchSampler(sampler, 2, False)) is expected


def test_the_budget_is_of_this_ranks_samples():
    assert samples_per_epoch(BatchSampler(DistributedSampler(DATA, 4, 0), 2, False), True, DATA) == 10
    assert samples_per_epoch([[0, 1], [2]], True, DATA) == 40
    assert samples_per_epoch(iter(DATA), False, object()) is None
    assert [auto_budget(size) for size in (0, 600, 25_000, 10**7)] == [5, 6, 250, 1000]
