import sys

import torch
from comparing import ARMED, die_if_armed, error_of, first_fields, run_cases, two_epochs, with_rollcage
from timm.data.distributed_sampler import OrderedDistributedSampler, RepeatAugSampler
from timm.data.loader import MultiEpochsDataLoader

import rollcage
from rollcage.dataset.samplers import shuffles
from tests.datasets import Augmented, segfault, unreadable
from tests.support import keys_in, seed_everything


class NextTwenty:
    """Gives other samples in each epoch."""

    start = -20

    def __len__(self):
        return 20

    def __iter__(self):
        self.start += 20
        yield from range(self.start, self.start + 20)


def survives():
    def epochs():
        seed_everything(0)
        return two_epochs(MultiEpochsDataLoader(Augmented(24, [9], die_if_armed), 4, shuffle=True, num_workers=2))

    assert epochs() == with_rollcage(lambda: ARMED.touch() or epochs())
    assert not ARMED.exists()


def replaces():
    def check():
        loader = MultiEpochsDataLoader(Augmented(24, [9], segfault), 4, shuffle=True, num_workers=2)
        epochs = [[key for batch in keys_in(loader) for key in batch] for _ in range(3)]
        assert [(len(rows), 9 in rows) for rows in epochs] == [(24, False)] * 3
        assert (rollcage.incidents()[0].bad_samples, rollcage.incidents()[0].action) == ([9], "replaced")

    with_rollcage(check)


def renews(workers, fault):
    """Each epoch uses up its budget in its first and last batch, which are loaded at the same time."""

    def check():
        bad = [index for index in range(60) if index % 20 in (1, 18)] + [61, 65, 69]
        rows = Augmented(200, bad, FAULTS[fault])
        loader = MultiEpochsDataLoader(rows, 2, sampler=NextTwenty(), num_workers=int(workers), collate_fn=first_fields)
        for start in (0, 20, 40):
            assert set(torch.cat(list(loader)).tolist()) >= set(range(start, start + 20)) - set(bad)
        assert error_of(loader)[1].incident.samples[0] in (65, 69)

    limits = {"max_bad_samples": 2, "skip_exceptions": (OSError,), "investigate": "never"}
    with_rollcage(check, rollcage.Policy(on_bad_sample="replace", **limits))


def sizes_the_budget():
    def check():
        rows = Augmented(100_000, [3], unreadable)
        list(MultiEpochsDataLoader(rows, 100, sampler=range(1000), num_workers=1))
        return rollcage.incidents()[0].explanation[-1]

    assert "(1 of 10 allowed)" in with_rollcage(
        check, rollcage.Policy(on_bad_sample="skip", skip_exceptions=(OSError,))
    )


def knows_samplers():
    class Own(RepeatAugSampler):
        def __iter__(self):
            return iter(range(24))

    rows = Augmented()
    assert shuffles(RepeatAugSampler(rows, 1, 0))
    assert shuffles(MultiEpochsDataLoader(rows, 4, sampler=RepeatAugSampler(rows, 1, 0)).batch_sampler)
    ordered = RepeatAugSampler(rows, 1, 0, shuffle=False), OrderedDistributedSampler(rows, 1, 0), Own(rows, 1, 0)
    assert not any(map(shuffles, ordered))


def has_no_state():
    assert with_rollcage(lambda: not hasattr(MultiEpochsDataLoader(Augmented()), "state_dict"))


FAULTS = {"segfault": segfault, "unreadable": unreadable}

if __name__ == "__main__":
    run_cases(globals(), sys.argv[1:])
