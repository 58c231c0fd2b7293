"""What the tests of streams with named records share."""

import os
from pathlib import Path

import rollcage
from rollcage import DataLoader, Policy, StatefulDataLoader
from tests.datasets import Passing, sigkill
from tests.support import reloaded, seed_everything


class Faults:
    """Is called with each record's number. It fails on those in `bad`, and dies once at each of `once`."""

    def __init__(self, folder=None, bad=(), fault=None, once=(), death=sigkill):
        self.bad, self.fault, self.once, self.dying = set(bad), fault, set(once), Passing(death, folder or ".")

    def __call__(self, number):
        if number in self.once:
            self.dying(f"died-{number}")
        if number in self.bad:
            self.fault()
        return number


class Tally:
    """Counts calls over all processes, in a file."""

    def __init__(self, folder):
        self.path = Path(folder, "tally")
        self.path.touch()

    def __call__(self):
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        os.write(descriptor, b".")
        os.close(descriptor)

    @property
    def count(self):
        return self.path.stat().st_size


def loader_of(stream, kind=DataLoader, workers=2, options=(), **policy):
    options = {"batch_size": 4, "num_workers": workers, "collate_fn": list, **dict(options)}
    return kind(stream, **options, policy=Policy(investigate="never", **policy))


def rows(batches, seed=0):
    seed_everything(seed)
    return [row for batch in batches for row in batch]


def resumed_rows(make, after, **policy):
    """Return the rows of an epoch that goes on in a new loader after so many batches."""
    seed_everything(0)
    batches = iter(first := loader_of(make(), StatefulDataLoader, **policy))
    found = [row for _ in range(after) for row in next(batches)]
    state = reloaded(first.state_dict())
    del batches, first
    (second := loader_of(make(), StatefulDataLoader, **policy)).load_state_dict(state)
    return found + [row for batch in second for row in batch]


def actions():
    return [incident.action for incident in rollcage.incidents()]


def names(action):
    return sorted(incident.sample_name for incident in rollcage.incidents() if incident.action == action)
