import functools
import itertools
import pickle
import sys

import torch
from accelerate import PartialState
from accelerate.data_loader import prepare_data_loader
from comparing import ARMED, QUICK, die_if_armed, resumed, run_cases, two_epochs, with_rollcage

import rollcage
from tests.datasets import Augmented
from tests.support import frozen, keys_in, seed_everything

PartialState(cpu=True)
OURS = functools.partial(rollcage.DataLoader, policy=QUICK)


def prepare(row):
    die_if_armed() if row["id"] % 20 == 17 else None
    return row


def build(source, stateful, kind=torch.utils.data.DataLoader):
    """Return the loader of the first of two ranks."""
    if source == "stream":
        import datasets

        rows = datasets.Dataset.from_dict({"id": list(range(80))}).to_iterable_dataset(num_shards=4).map(prepare)
        loader = kind(rows, 4, num_workers=2)
    else:
        loader = kind(Augmented(48, range(48), die_if_armed), 3, shuffle=True, num_workers=2)
    options = {"dispatch_batches": False, "use_stateful_dataloader": stateful}
    return prepare_data_loader(loader, num_processes=2, process_index=0, **options)


def resumes(source):
    def batches_and_states(armed):
        seed_everything(0)
        loader, batches, states = build(source, stateful=True), [], []
        ARMED.touch() if armed else None
        for _ in range(2):
            for batch in loader:
                batches.append(frozen(batch))
                states.append(pickle.dumps(loader.state_dict()))
        return batches, states

    def rests(states):
        return [resumed(functools.partial(build, source, True), states[step]) for step in (0, 4, -1)]

    batches, states = batches_and_states(armed=False)
    (our_batches, our_states), our_rests = with_rollcage(lambda: (batches_and_states(armed=True), rests(states)))
    assert our_batches == batches and not ARMED.exists()
    assert our_rests == rests(states) == rests(our_states)


def keeps_our_protection(source, stateful):
    """Nothing is installed here, so only the original's class can have given the protection."""

    def epochs(kind):
        seed_everything(0)
        return two_epochs(build(source, stateful == "stateful", kind))

    expected = epochs(torch.utils.data.DataLoader)
    ARMED.touch()
    assert epochs(OURS) == expected and not ARMED.exists()


def replaces():
    def check():
        loader = torch.utils.data.DataLoader(Augmented(24, [9]), 4, shuffle=True, num_workers=2)
        rows = list(itertools.chain(*keys_in(prepare_data_loader(loader, use_stateful_dataloader=True))))
        assert (len(rows), 9 in rows, rollcage.incidents()[-1].bad_samples) == (24, False, [9])

    with_rollcage(check)


if __name__ == "__main__":
    run_cases(globals(), sys.argv[1:])
