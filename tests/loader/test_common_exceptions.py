"""Data in which many samples raise, so that the sample loop blames most of them by itself."""

import itertools
import multiprocessing
import os
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.utils.data as stock

import rollcage
from rollcage import DataLoader, Policy, StatefulDataLoader, WorkerError
from tests.datasets import Augmented, InBulk, Passing, sigkill, unreadable
from tests.support import keys_in, seed_everything

pytestmark = pytest.mark.processes

SIZE = 640
BAD = sorted(random.Random(0).sample(range(SIZE), 24))


def listing(mode, **fields):
    return Policy(**{"on_bad_sample": mode, "skip_exceptions": (OSError,), "max_bad_samples": 100, **fields})


def epochs(dataset, policy, count=2, batch_size=16, kind=DataLoader, **options):
    seed_everything(0)
    loader = kind(dataset, batch_size, shuffle=True, policy=policy, **options)
    return [list(loader) for _ in range(count)]


@pytest.mark.parametrize("mode", ["skip", "replace"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Augmented, {"num_workers": 2}),
        (Augmented, {"num_workers": 0}),
        (Augmented, {"num_workers": 2, "batch_size": 1, "kind": StatefulDataLoader}),
        (InBulk, {"num_workers": 2, "persistent_workers": True}),
    ],
)
def test_the_batches_are_those_of_a_job_that_had_the_samples_in_quarantine(kind, options, mode):
    found = epochs(kind(SIZE, BAD, unreadable), listing(mode), **options)
    incidents = rollcage.incidents()
    expected = epochs(kind(SIZE), Policy(on_bad_sample=mode, quarantine=BAD), **options)
    # Which batch a lone sample's stand-in comes from depends on timing.
    part = slice(1, 2) if mode == "replace" and options.get("batch_size") == 1 else slice(None)
    torch.testing.assert_close(
        *([batch[part] for epoch in one for batch in epoch] for one in (found, expected)), rtol=0, atol=0
    )
    assert sorted(key for incident in incidents for key in incident.bad_samples) == BAD
    assert sum("each time" in incident.explanation[0] for incident in incidents) > len(BAD) / 2


class Counted:
    """Counts the loads of each key, in any process."""

    def __init__(self):
        self.loads = multiprocessing.RawArray("i", SIZE)
        self.samples = [f"clips/{record}.wav" for record in range(SIZE)]

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.loads[index] += 1
        if (record := int(Path(self.samples[index]).stem)) in BAD:
            raise OSError("unreadable")
        return record


class CountedInBulk(Counted):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Counted, CountedInBulk])
def test_a_later_epoch_loads_no_good_sample_twice(kind, workers):
    loader = DataLoader(dataset := kind(), 16, shuffle=True, num_workers=workers, policy=listing("skip"))
    list(loader)
    dataset.loads[:] = [0] * SIZE
    assert sorted(torch.cat(list(loader)).tolist()) == (good := sorted(set(range(SIZE)) - set(BAD)))
    assert {dataset.loads[key] for key in good} == {1}
    assert max(dataset.loads[key] for key in BAD) <= 3  # One is a repeat, and one the recheck at the end of the epoch.


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Counted, CountedInBulk])
@pytest.mark.parametrize(("draws", "failures"), [(False, 1), (True, 3)], ids=["by-chance", "damaged-partner"])
def test_a_repaired_sample_that_raises_for_another_reason_is_delivered(kind, workers, draws, failures, no_pauses):
    class Repaired(kind):
        def __getitem__(self, index):
            if index == BAD[0] and is_repaired.value:
                self.loads[index] += 1
                if draws:
                    random.random()
                if self.loads[index] > failures:
                    return index
                self.loads[index] -= 1
            return super().__getitem__(index)

    is_repaired = multiprocessing.RawValue("b", False)
    loader = DataLoader(dataset := Repaired(), 16, shuffle=True, num_workers=workers, policy=listing("skip"))
    list(loader)
    is_repaired.value, dataset.loads[BAD[0]] = True, 0
    assert sorted(torch.cat(list(loader)).tolist()) == sorted(set(range(SIZE)) - set(BAD[1:]))
    assert sorted(loader.bad_samples) == BAD[1:]


def test_persistent_workers_learn_that_the_last_blame_was_taken_back():
    is_damaged = multiprocessing.RawValue("b", True)

    class Repaired(CountedInBulk):
        def __getitem__(self, index):
            self.loads[index] += 1
            return unreadable() if index == 5 and is_damaged.value else index

    loader = DataLoader(dataset := Repaired(), 16, num_workers=2, persistent_workers=True, policy=listing("skip"))
    list(loader)
    is_damaged.value = False
    list(loader)
    dataset.loads[:] = [0] * SIZE
    assert torch.cat(list(loader)).tolist() == list(range(SIZE))
    assert set(dataset.loads) == {1}


def test_keys_that_do_not_pickle_are_no_trouble_without_workers():
    class ByLock:
        def __getitems__(self, locks):
            return [lock.locked() for lock in locks]

    (batch,) = DataLoader(ByLock(), batch_sampler=[[threading.Lock()] * 2], policy=listing("skip"))
    assert batch.tolist() == [False, False]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Counted, CountedInBulk])
def test_a_key_that_comes_to_mean_another_sample_is_judged_anew(kind, workers, no_pauses):
    loader = DataLoader(dataset := kind(), 16, shuffle=True, num_workers=workers, policy=listing("skip"))
    list(loader)
    first, second, other = BAD[0], BAD[1], min(set(range(SIZE)) - set(BAD))
    files = dataset.samples
    files[first], files[second], files[other] = files[second], files[other], files[first]
    assert sorted(torch.cat(list(loader)).tolist()) == sorted(set(range(SIZE)) - set(BAD))
    assert sorted(loader.bad_samples) == sorted({*BAD, other} - {second})
    names = [incident.sample_name for incident in rollcage.incidents() if incident.bad_samples == [first]]
    assert names == [f"path='clips/{record}.wav'" for record in (first, second)]


def test_a_death_after_the_worker_has_left_samples_out_changes_no_batch(tmp_path):
    class Dies(Augmented):
        def __getitem__(self, index):
            if index % 160 == 7:
                Passing(sigkill, tmp_path)(index)
            return super().__getitem__(index)

    expected = epochs(Augmented(SIZE, BAD, unreadable), listing("replace"), 1, num_workers=2)
    found = epochs(Dies(SIZE, BAD, unreadable), listing("replace"), 1, num_workers=2)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_no_sample_that_is_delivered_has_been_changed_by_an_earlier_load():
    class InPlace(stock.Dataset):
        loads = [0] * SIZE

        def __len__(self):
            return SIZE

        def __getitem__(self, index):
            self.loads[index] += 1
            return unreadable() if index in BAD else self.loads[index]

    assert torch.cat(epochs(InPlace(), listing("skip"), 1, num_workers=2)[0]).tolist() == [1] * (SIZE - len(BAD))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_budget_holds_for_samples_that_the_loop_blames(workers, no_pauses):
    loader = DataLoader(
        Augmented(SIZE, BAD, unreadable), 16, num_workers=workers, policy=listing("skip", max_bad_samples=9)
    )
    seen = []
    with pytest.raises(WorkerError, match="than the 9 allowed"):
        seen.extend(key for keys, _ in loader for key in keys.tolist())
    assert len(set(range(seen[-1])) - set(seen)) <= 9


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sample_that_draws_a_damaged_partner_is_not_left_out(workers, no_pauses):
    class Mosaic(Augmented):
        def __getitem__(self, index):
            return unreadable() if index == 7 or random.random() < 0.05 else (index,)

    (batches,) = epochs(Mosaic(200), listing("skip"), 1, num_workers=workers)
    assert sorted(key for keys in keys_in(batches) for key in keys) == [key for key in range(200) if key != 7]
    assert any("other random draws" in incident.explanation[0] for incident in rollcage.incidents())


@pytest.mark.parametrize("workers", [0, 2])
def test_a_bulk_batch_that_draws_a_damaged_partner_needs_no_retries(workers):
    class Mosaic(InBulk):
        def __getitems__(self, indices):
            return [
                unreadable() if index == 0 or (index > 63 and random.random() < 0.02) else index for index in indices
            ]

    seed_everything(0)
    loader = DataLoader(Mosaic(320), 8, num_workers=workers, policy=listing("skip", max_retries=0))
    assert torch.cat(list(loader)).tolist() == list(range(1, 320))
    assert any("other random draws" in incident.explanation[0] for incident in rollcage.incidents())


@pytest.mark.parametrize("workers", [0, 2])
def test_a_bulk_batch_that_fails_once_is_reported_for_no_single_sample(workers, tmp_path, caplog):
    once = Passing(unreadable, tmp_path)

    class Hiccup(InBulk):
        def __getitems__(self, indices):
            if len(indices) > 1 and 200 in indices:
                once()
            return [unreadable() if index == 0 else index for index in indices]

    loader = DataLoader(Hiccup(320), 8, num_workers=workers, policy=listing("skip", max_retries=0))
    assert torch.cat(list(loader)).tolist() == list(range(1, 320))
    assert [incident.action for incident in rollcage.incidents()].count("retried") == 1
    assert "raised OSError on samples 200, 201" in caplog.text


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("in_bulk", [False, True])
@pytest.mark.parametrize("own_generator", [False, True])
def test_a_batch_that_raises_only_with_its_present_draws_gets_others(workers, in_bulk, own_generator, no_pauses):
    class Mosaic:
        def __init__(self):
            self.generator = random.Random(0) if own_generator else random
            self.fatal = multiprocessing.RawArray("d", 3)

        def __len__(self):
            return 32

        def __getitem__(self, index):
            draw = self.generator.random()
            if index == 13 and not self.fatal[0]:  # These are the draws that the sample loop comes to by itself.
                ahead = random.Random()
                ahead.setstate(self.generator.getstate())
                self.fatal[:] = [draw, ahead.random(), ahead.random()]
            return unreadable() if index == 13 and draw in self.fatal else index

    if in_bulk:
        Mosaic.__getitems__ = lambda self, indices: [self[index] for index in indices]
    loader = DataLoader(Mosaic(), 4, num_workers=workers, policy=listing("skip"))
    assert torch.cat(list(loader)).tolist() == list(range(32))
    assert not loader.bad_samples


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_that_our_stand_in_causes_never_reaches_the_loop(workers):
    def without_repeats(samples):
        assert len({sample[0] for sample in samples}) == len(samples)
        return stock.default_collate(samples)

    options = {"num_workers": workers, "collate_fn": without_repeats, "policy": listing("replace")}
    batches = keys_in(DataLoader(Augmented(16, [6, 13], unreadable), 4, **options))
    assert [len(set(keys) - {6, 13}) for keys in batches] == [4] * 4
    assert sorted(key for incident in rollcage.incidents() for key in incident.bad_samples) == [6, 13]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("grey", [0, 8, 11])
def test_the_sample_of_another_shape_is_the_one_left_out(grey, workers):
    images = [(index, torch.zeros(1 if index == grey else 3, 4)) for index in range(32)]
    loader = DataLoader(images, 8, num_workers=workers, policy=listing("skip", skip_exceptions=(RuntimeError,)))
    assert [key for keys in keys_in(loader) for key in keys] == [key for key in range(32) if key != grey]
    (incident,) = rollcage.incidents()
    assert incident.bad_samples == loader.bad_samples == [grey]
    assert "[1, 4]" in incident.difference or "(1, 4)" in incident.difference


@pytest.mark.parametrize("fault", [unreadable, lambda: os.read(-1, 1)], ids=["the same error", "another error"])
def test_no_sample_stays_blamed_for_a_handle_that_has_gone_stale_in_a_worker(fault, no_pauses):
    class Stale(Augmented):
        loads = 0

        def __getitem__(self, index):
            self.loads += 1
            return fault() if self.loads > 200 and index % 100 == 50 else super().__getitem__(index)

    loader = DataLoader(Stale(SIZE, [20], unreadable), 16, num_workers=1, policy=listing("skip"))
    batches = list(itertools.islice(loader, len(loader)))  # As under Lightning, the loop never sees the epoch's end.
    assert [key for incident in rollcage.incidents() for key in incident.bad_samples] == loader.bad_samples == [20]
    assert fault is unreadable or sum(map(len, keys_in(batches))) == SIZE - 1


@pytest.mark.parametrize(("workers", "at"), [(1, 0), (1, 2), (0, 2), (0, 13)])
@pytest.mark.parametrize("field", ["retry_exceptions", "skip_exceptions"])
def test_a_retry_undoes_the_draws_from_a_generator_made_on_first_use(workers, at, field, tmp_path):
    class Lazy(Augmented):
        generator = None

        def __getitem__(self, index):
            self.generator = self.generator or np.random.default_rng(5)
            return self.generator.random(), super().__getitem__(index)[0]

    expected = list(stock.DataLoader(Lazy(), 4))
    policy = Policy(on_bad_sample="skip", **{field: (OSError,)})
    loader = DataLoader(Lazy(bad=[at], fault=Passing(unreadable, tmp_path)), 4, num_workers=workers, policy=policy)
    torch.testing.assert_close(list(loader), expected, rtol=0, atol=0)
