import copy
import functools
import importlib.metadata
import itertools
import sys

import pytest
import torch
from comparing import ARMED, compare_resumes, die_if_armed, error_of, first_fields, run_cases, two_epochs, with_rollcage
from torch.utils.data import BatchSampler, Dataset, IterableDataset, RandomSampler, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader, sampler

import rollcage
from rollcage.dataset.samplers import shuffles
from tests.datasets import Augmented, draws, segfault, unreadable
from tests.support import frozen, seed_everything


def sample(index):
    if index in (10, 11):
        die_if_armed()
    return index, draws()


class Rows(Dataset):
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return sample(index)


class Counting(Rows):
    """Each sample has the number of those that its worker has loaded."""

    count = 0

    def __getitem__(self, index):
        self.count += 1
        return *sample(index), self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def share():
    worker = get_worker_info()
    return range(worker.id, 30 - 13 * worker.id, worker.num_workers)


class Stateless(IterableDataset):
    def __iter__(self):
        return map(sample, share())


class Positioned(IterableDataset):
    """Counts its epochs, so that its state before a worker's first batch matters."""

    position = epoch = 0

    def __iter__(self):
        for index in share()[self.position :]:
            self.position += 1
            yield *sample(index), self.epoch
        self.position, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"position": self.position, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.position, self.epoch = state["position"], state["epoch"]


class Cursor:
    position = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.position >= len(share()):
            raise StopIteration
        self.position += 1
        return sample(share()[self.position - 1])

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class WithCursor(IterableDataset):
    def __iter__(self):
        return Cursor()


class OwnCursor(Cursor, IterableDataset):
    def __iter__(self):
        self.position = 0
        return self


SOURCES = {
    "shuffled": lambda: {"dataset": Rows(), "batch_size": 3, "shuffle": True},
    "counting": lambda: {"dataset": Counting(), "batch_size": 3, "shuffle": True},
    "torchs-sampler": lambda: {"dataset": Rows(), "batch_sampler": BatchSampler(RandomSampler(Rows()), 3, False)},
    "distributed": lambda: {
        "dataset": Rows(),
        "batch_size": 3,
        "sampler": sampler.StatefulDistributedSampler(Rows(), 1, 0),
    },
    "stateless": lambda: {"dataset": Stateless(), "batch_size": 2},
    "positioned": lambda: {"dataset": Positioned(), "batch_size": 2},
    "cursor": lambda: {"dataset": WithCursor(), "batch_size": 2},
    "own-cursor": lambda: {"dataset": OwnCursor(), "batch_size": None},
}
OPTIONS = {
    "plain": {},
    "persistent": {"persistent_workers": True},
    "every-3": {"snapshot_every_n_steps": 3},
    "no-snapshots": {"snapshot_every_n_steps": None},
}


def build(source, option="plain", **others):
    return StatefulDataLoader(**SOURCES[source](), num_workers=2, **OPTIONS[option], **others)


def comparable(state):
    """Leave out how many tasks a stream's workers were sent, which in torchdata depends on their timing."""
    snapshot = (state := copy.deepcopy(state))["_snapshot"]
    if snapshot["_worker_snapshots"]["worker_0"]["fetcher_state"] is not None:
        for name in ("_sampler_iter_yielded", "_sampler_iter_state"):
            del snapshot["_main_snapshot"][name]
    return frozen(state)


def resumes(source, option, *steps):
    compare_resumes(functools.partial(build, source, option), list(map(int, steps)) or (1, 5, 8), comparable)


def keys(batches):
    return [key for batch in batches for key in torch.as_tensor(batch[0]).reshape(-1).tolist()]


def resumes_again(source, option):
    def in_three_parts():
        state, rows = {}, []
        for count in (4, 1, None):
            seed_everything(0)
            (loader := build(source, option)).load_state_dict(state)
            rows += keys(itertools.islice(loader, count))
            state = loader.state_dict()
        return rows

    seed_everything(0)
    assert keys(build(source, option)) == with_rollcage(in_three_parts)


def spawns():
    def rest(**options):
        first, second = build("positioned"), build("positioned", **options)
        seed_everything(0)
        list(itertools.islice(first, 3))
        second.load_state_dict(first.state_dict())
        return list(map(frozen, second))

    assert rest() == with_rollcage(lambda: ARMED.touch() or rest(multiprocessing_context="spawn"))
    assert not ARMED.exists()


def dies_while_starting():
    def state():
        seed_everything(0)
        loader = build("positioned", worker_init_fn=lambda worker: worker and die_if_armed())
        return comparable(loader.state_dict()), two_epochs(loader)

    assert state() == with_rollcage(lambda: ARMED.touch() or state())
    assert not ARMED.exists()


def replaces():
    def check():
        rows = keys(StatefulDataLoader(Augmented(24, [9], segfault), 4, shuffle=True, num_workers=2))
        (incident,) = rollcage.incidents()
        assert (len(rows), 9 in rows, incident.bad_samples, incident.action) == (24, False, [9], "replaced")

    with_rollcage(check)


def stops_without_shuffling():
    def check():
        loader = StatefulDataLoader(Augmented(24, [9], segfault), 4, num_workers=2, collate_fn=first_fields)
        rows, error = error_of(loader)
        assert (rows, error.incident.bad_samples) == (list(range(8)), [9])

    with_rollcage(check)


def resumes_past_skipped_batches():
    def check():
        def loader():
            return StatefulDataLoader(Augmented(12, [2, 4], unreadable), num_workers=2, snapshot_every_n_steps=4)

        for count in range(1, 8):
            rows = keys(itertools.islice(first := loader(), count))
            (second := loader()).load_state_dict(first.state_dict())
            assert rows + keys(second) == [0, 1, 3, *range(5, 12)]

    with_rollcage(check, rollcage.Policy(on_bad_sample="skip", skip_exceptions=(OSError,)))


def unreadable_17(row):
    return unreadable() if row["id"] in (17, 18, 40) else row


def resumes_past_skipped_records(mode):
    import datasets

    def loader():
        rows = datasets.Dataset.from_dict({"id": list(range(60))}).to_iterable_dataset(num_shards=4)
        return StatefulDataLoader(rows.map(unreadable_17), 3, num_workers=2)

    def check():
        first, batches, states = loader(), [], []
        for batch in first:
            batches.append(batch["id"].tolist())
            states.append(first.state_dict())
        assert set(itertools.chain(*batches)) == set(range(60)) - {17, 18, 40}
        for step, state in enumerate(states, 1):
            (second := loader()).load_state_dict(state)
            rest = [row for batch in second for row in batch["id"].tolist()]
            before, after = set(itertools.chain(*batches[:step])), list(itertools.chain(*batches[step:]))
            assert rest == after if mode == "skip" else set(rest) - before == set(after) - before, (step, rest, after)

    with_rollcage(check, rollcage.Policy(on_bad_sample=mode, skip_exceptions=(OSError,)))


def survives_under_run():
    ARMED.touch()
    assert sorted(keys(build("shuffled"))) == list(range(23)) and not ARMED.exists()


class Unsavable(Counting):
    def state_dict(self):
        unreadable()


def raises_errors_of_the_start_and_of_states():
    def check():
        # The second worker gets no task, so only its own report can end the wait for its state.
        loader = StatefulDataLoader(Counting(), 23, num_workers=2, worker_init_fn=lambda _: unreadable())
        batches = iter(loader)
        with pytest.raises(OSError, match="truncated image"):
            next(batches)
        with pytest.raises(RuntimeError, match="failed to start"):
            loader.state_dict()
        loader = StatefulDataLoader(Unsavable(), 4, num_workers=2)
        assert len(list(loader)) == 6
        with pytest.raises(RuntimeError, match="truncated image"):
            loader.state_dict()

    with_rollcage(check)


def counts_a_stateless_stream_once():
    def step_after_a_resume():
        list(itertools.islice(first := build("stateless"), 4))
        (second := build("stateless")).load_state_dict(first.state_dict())
        next(iter(second))
        return second.state_dict()["_snapshot"]["_snapshot_step"]

    assert (step_after_a_resume(), with_rollcage(step_after_a_resume)) == (9, 5)


def refuses_other_workers():
    def check():
        loader = StatefulDataLoader(Rows(), num_workers=1)
        loader.load_state_dict(build("shuffled").state_dict())
        try:
            iter(loader)
        except AssertionError as error:
            return str(error)

    assert "num_workers=2" in with_rollcage(check)


def knows_samplers():
    assert shuffles(sampler.BatchSampler(sampler.RandomSampler(Rows()), 2, False))
    assert shuffles(sampler.StatefulDistributedSampler(Rows(), 2, 0))
    assert not shuffles(sampler.StatefulDistributedSampler(Rows(), 2, 0, shuffle=False))


def iterators_of(workers):
    return {type(iter(StatefulDataLoader(Rows(), num_workers=workers))).__module__.split(".")[0] for _ in range(2)}


def without_workers():
    assert with_rollcage(lambda: iterators_of(0)) == {"torchdata"}


def of_another_version():
    def check():
        # A folder of metadata that comes first on the path gives the installed package another version.
        (folder := ARMED.with_name("torchdata-99.0.dist-info")).mkdir()
        (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: torchdata\nVersion: 99.0\n")
        sys.path.insert(0, str(folder.parent.resolve()))
        assert importlib.metadata.version("torchdata") == "99.0"
        return iterators_of(1)

    assert with_rollcage(check) == {"torchdata"}


if __name__ == "__main__":
    run_cases(globals(), sys.argv[1:])
