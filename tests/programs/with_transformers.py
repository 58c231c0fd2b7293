import sys

from comparing import QUICK, run_cases
from transformers import trainer_pt_utils as library

import rollcage
from rollcage.dataset.samplers import shuffles
from tests.datasets import Augmented
from tests.support import keys_in

LENGTHS = [5 + index % 7 for index in range(24)]


def knows_samplers():
    assert shuffles(library.LengthGroupedSampler(4, lengths=LENGTHS))
    assert shuffles(library.DistributedLengthGroupedSampler(4, num_replicas=2, rank=0, lengths=LENGTHS))
    assert not shuffles(library.ShardSampler(LENGTHS))
    for shuffle in (True, False):
        looping = library.DistributedSamplerWithLoop(LENGTHS, 4, num_replicas=2, rank=0, shuffle=shuffle)
        assert shuffles(looping) is shuffle
        if hasattr(library, "BatchRebalanceSampler"):
            assert shuffles(library.BatchRebalanceSampler(LENGTHS, 4, 1, 1, shuffle=shuffle)) is shuffle


def replaces():
    sampler = library.LengthGroupedSampler(4, lengths=LENGTHS)
    loader = rollcage.DataLoader(Augmented(24, [9]), 4, sampler=sampler, num_workers=2, policy=QUICK)
    assert sum(map(len, keys_in(loader))) == 24 and loader.bad_samples == [9]


if __name__ == "__main__":
    run_cases(globals(), sys.argv[1:])
