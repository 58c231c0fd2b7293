import dataclasses
import logging
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.utils.data as stock

import rollcage
from rollcage import DataLoader, Policy, WorkerError
from tests.datasets import FAULTS, Augmented, FailsToCollate, FailsToSend, InBulk, Passing, segfault, unreadable
from tests.marks import thorough
from tests.support import generator_states, keys_in, seed_everything

pytestmark = pytest.mark.processes

REPLACE, SKIP = Policy(on_bad_sample="replace"), Policy(on_bad_sample="skip")


def blamed():
    return [key for incident in rollcage.incidents() for key in incident.bad_samples]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_sample_is_replaced_and_every_other_row_is_untouched(fault):
    fail, kind, signal = FAULTS[fault]
    options = {"batch_size": 4, "shuffle": True, "num_workers": 2}
    seed_everything(0)
    expected, states = list(stock.DataLoader(Augmented(), **options)), generator_states()
    seed_everything(0)
    told = []
    policy = Policy(hang_timeout=1 if fault == "hang" else None, on_incident=told.append)
    loader = DataLoader(Augmented(bad=[7], fault=fail), policy=policy, **options)
    batches = list(loader)

    (incident,) = rollcage.incidents()
    assert told == [incident]
    assert (incident.kind, incident.signal, incident.stage, incident.action) == (kind, signal, "fetch", "replaced")
    assert incident.samples == incident.bad_samples == loader.bad_samples == [7]
    for (keys, values), (their_keys, their_values) in zip(batches, expected, strict=True):
        assert torch.equal(values, their_values)
        assert keys.tolist() == [incident.stand_ins[0] if key == 7 else key for key in their_keys.tolist()]
        assert set(keys.tolist()) <= set(their_keys.tolist())
    assert generator_states() == states
    statistics = loader.statistics()
    assert (statistics.batches, statistics.restarts, statistics.samples_left_out) == (6, 1, 1)
    assert statistics.seconds_waited > 0


@pytest.mark.parametrize("method", ["forkserver", thorough("spawn")])
def test_a_bad_sample_is_blamed_under_every_start_method(method):
    loader = DataLoader(Augmented(8, [5]), 4, num_workers=1, multiprocessing_context=method, policy=SKIP)
    assert keys_in(loader) == [[0, 1, 2, 3], [4, 6, 7]]
    assert blamed() == [5]


def test_by_default_an_unshuffled_loader_stops_at_the_bad_batch_and_never_shifts_a_row():
    loader = DataLoader(Augmented(bad=[13]), 4, num_workers=3)
    batches = iter(loader)
    assert [next(batches)[0].tolist() for _ in range(3)] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    with pytest.raises(WorkerError, match=r"(?s)on sample 13\n.*position.*on_bad_sample='replace'") as raised:
        next(batches)
    assert (raised.value.incident.bad_samples, raised.value.incident.action) == ([13], "raised")
    assert loader.bad_samples == [13]


@dataclasses.dataclass
class Clip:
    number: int


class Anonymous:
    def __init__(self, number):
        self.number = number


KEYS = {
    "string": (lambda n: f"clip-{n}", lambda key: int(key[5:])),
    "tuple": (lambda n: ("train", n), lambda key: key[1]),
    "list": (lambda n: [n, [n]], lambda key: key[0]),
    "dict": (lambda n: {"at": [n]}, lambda key: key["at"][0]),
    "numpy": (np.int64, int),
    "array": (lambda n: np.array([n, 0]), lambda key: int(key[0])),
    "tensor": (torch.tensor, int),
    "path": (lambda n: Path(str(n)), lambda key: int(key.name)),
    "unhashable": (Clip, lambda key: key.number),
    "no equality": (Anonymous, lambda key: key.number),
}


@pytest.mark.parametrize("batch_size", [thorough(None), 2])
@pytest.mark.parametrize("name", KEYS)
def test_a_key_of_any_type_is_blamed_once_over_repeats_and_epochs(name, batch_size):
    wrap, unwrap = KEYS[name]

    class Keyed(Augmented):
        def __getitem__(self, key):
            return super().__getitem__(unwrap(key))[0]

    order = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 3, 10]
    loader = DataLoader(Keyed(bad=[3]), batch_size, sampler=list(map(wrap, order)), num_workers=1, policy=SKIP)
    for _ in range(2):
        assert [n for batch in loader for n in torch.as_tensor(batch).view(-1).tolist()] == [n for n in order if n != 3]
    assert list(map(unwrap, loader.bad_samples)) == list(map(unwrap, blamed())) == [3]
    assert len(rollcage.incidents()) == 1


@pytest.mark.parametrize("container", [torch.tensor, np.array, tuple])
def test_an_amended_task_keeps_the_samplers_container(container):
    class Strict(InBulk):
        def __getitems__(self, indices):
            assert type(indices) is type(container([0]))
            return super().__getitems__(list(map(int, indices)))

    tasks = [container([0, 1, 2]), container([3, 4, 5])]
    assert keys_in(DataLoader(Strict(bad=[4]), batch_sampler=tasks, num_workers=1, policy=SKIP)) == [[0, 1, 2], [3, 5]]


@pytest.mark.parametrize("bad", [[0], [0, 1], [0, 1, 2, 3], [5, 6], [3, 4, 11]])
@pytest.mark.parametrize("batch_size", [thorough(1), 4])
def test_neighbouring_and_first_samples_are_blamed_and_no_stand_in_is(bad, batch_size, no_pauses):
    loader = DataLoader(Augmented(16, bad), batch_size, num_workers=2, prefetch_factor=4, policy=REPLACE)
    keys = [key for batch in keys_in(loader) for key in batch]
    assert [key for row, key in enumerate(keys) if row not in bad] == [key for key in range(16) if key not in bad]
    assert len(keys) == 16
    assert not set(keys) & set(bad)
    assert sorted(blamed()) == bad


def test_a_stand_in_that_the_batch_dies_with_is_taken_from_the_last_good_batch():
    def hates_repeats(samples):
        if len({sample[0] for sample in samples}) < len(samples):
            segfault()
        return stock.default_collate(samples)

    loader = DataLoader(Augmented(8, [6]), 4, num_workers=1, collate_fn=hates_repeats, policy=REPLACE)
    assert keys_in(loader) == [[0, 1, 2, 3], [4, 5, 0, 7]]
    assert blamed() == [6]


def needs_full_batches(samples):
    assert len(samples) == 8
    return FailsToCollate([13])(samples)


def unsendable(samples):
    poisoned = 13 in [sample[0] for sample in samples]
    return *stock.default_collate(samples), FailsToSend(lambda: poisoned and segfault())


@pytest.mark.parametrize(
    ("dataset", "collate", "stage"),
    [
        (InBulk(bad=[13]), None, "fetch"),
        (Augmented(), FailsToCollate([13]), "collate"),
        (Augmented(), FailsToCollate([13], FAULTS["hang"][0]), "collate"),
        (Augmented(), needs_full_batches, "collate"),
        (Augmented(), unsendable, "send"),
    ],
    ids=["getitems", "collate", "hang in collate", "collate that refuses short batches", "send"],
)
def test_a_failure_of_a_whole_batch_is_narrowed_to_its_sample(dataset, collate, stage):
    policy = Policy(on_bad_sample="replace", hang_timeout=0.8)
    loader = DataLoader(dataset, 8, num_workers=2, collate_fn=collate, policy=policy)
    assert keys_in(loader)[1] == [8, 9, 10, 11, 12, 8, 14, 15]
    (incident,) = rollcage.incidents()
    assert (incident.stage, incident.samples, incident.bad_samples) == (stage, list(range(8, 16)), [13])
    assert loader.bad_samples == [13]


def test_the_last_of_a_bad_combination_is_left_out_of_that_batch_alone():
    tasks = [[0, 1, 2, 3], [4, 5, 6, 7], [6, 8, 9, 10]]
    loader = DataLoader(
        Augmented(), batch_sampler=tasks, num_workers=1, collate_fn=FailsToCollate([4, 6]), policy=REPLACE
    )
    assert keys_in(loader) == [[0, 1, 2, 3], [4, 5, 5, 7], [6, 8, 9, 10]]
    assert (blamed(), loader.bad_samples) == ([6], [])
    assert "in a batch with 4" in rollcage.incidents()[0].explanation[0]


class Mixup(stock.Dataset):
    """Each sample also reads a random partner's file, and only file 7 is damaged."""

    def __init__(self, folder):
        self.paths = [folder / f"{number}.bin" for number in range(40)]
        for path in self.paths:
            path.write_text("bad" if path.stem == "7" else "good")

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        for path in (self.paths[index], random.choice(self.paths)):
            if path.read_text() == "bad":
                segfault()
        return (index,)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_sample_that_draws_a_damaged_partner_is_redrawn_and_not_blamed(batch_size, tmp_path, caplog, no_pauses):
    seed_everything(0)
    loader = DataLoader(Mixup(tmp_path), batch_size, num_workers=2, policy=SKIP)
    for _ in range(4):
        assert [key for batch in keys_in(loader) for key in batch] == [key for key in range(40) if key != 7]
    assert blamed() == [7]
    assert f"With those draws it reaches '{tmp_path}/7.bin'" in caplog.text


def test_an_outage_behind_a_cache_gets_no_sample_blamed(tmp_path):
    class Cached(Augmented):
        def __getitem__(self, index):
            if index >= 9 and not (tmp_path / "over").exists():
                segfault()
            return super().__getitem__(index)

    policy = Policy(on_bad_sample="skip", on_incident=lambda _: (tmp_path / "over").touch())
    assert keys_in(DataLoader(Cached(), 4, num_workers=1, policy=policy))[2] == [8, 9, 10, 11]
    assert blamed() == []


def test_trials_and_replacements_do_not_disturb_a_file_that_the_dataset_holds_open(tmp_path):
    class Records(stock.Dataset):
        def __len__(self):
            return 60

        def __getitem__(self, index):
            file.seek(index * 3000)
            record = file.read(3000)
            return (index == 41 and segfault()) or (record[0], record[-1])

    (tmp_path / "records").write_bytes(b"".join(bytes([number]) * 3000 for number in range(60)))
    order = [0, 40, 41, 1, 20, 21, 22, 41, 23, 24, 25]
    with open(tmp_path / "records", "rb") as file:
        for _ in range(3):
            file.seek(100_000), file.read(1), file.seek(0), file.read(1)
            loader = DataLoader(Records(), None, sampler=order, num_workers=1, persistent_workers=True, policy=SKIP)
            assert list(loader) == [[key, key] for key in order if key != 41]


def test_a_task_that_is_not_a_list_counts_as_one_sample():
    class Sliced(InBulk):
        def __getitems__(self, window):
            return super().__getitems__(range(window.start, window.stop))

    loader = DataLoader(Sliced(bad=[3]), batch_sampler=[slice(n, n + 2) for n in (0, 2, 4)], num_workers=1, policy=SKIP)
    assert keys_in(loader) == keys_in(loader) == [[0, 1], [4, 5]]
    assert blamed() == [slice(2, 4)]


def test_an_error_in_a_batch_that_was_prefetched_and_abandoned_is_raised_at_the_next_epoch():
    loader = DataLoader(Augmented(bad=[2]), num_workers=1, persistent_workers=True)
    next(iter(loader))
    with pytest.raises(WorkerError, match="on sample 2"):
        iter(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_listed_exception_names_the_file_that_raised_it(workers, tmp_path):
    class Oversampled(stock.Dataset):
        def __init__(self):
            self.paths = [tmp_path / f"{number}.npy" for number in range(8)]
            for path in self.paths:
                np.save(path, 0)
            self.paths[7].write_text("damaged")

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return np.load(self.paths[7 if index == 2 else 0])

    policy = Policy(on_bad_sample="skip", skip_exceptions=(ValueError,))
    list(DataLoader(Oversampled(), 4, num_workers=workers, policy=policy))
    assert rollcage.incidents()[0].sample_name == f"path='{tmp_path}/7.npy'"


def test_a_sample_that_passes_one_of_its_trials_is_not_blamed(tmp_path):
    loader = DataLoader(Augmented(8, [5], Passing(segfault, tmp_path, times=3)), 4, num_workers=1, policy=SKIP)
    assert keys_in(loader) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert blamed() == []


@pytest.mark.parametrize("persistent", [False, True])
def test_a_later_epoch_clears_a_sample_that_has_been_repaired(persistent, tmp_path):
    dataset = Augmented(8, [5], lambda: (tmp_path / "repaired").exists() or segfault())
    loader = DataLoader(dataset, 4, num_workers=2, persistent_workers=persistent, policy=SKIP)
    assert keys_in(loader) == keys_in(loader) == [[0, 1, 2, 3], [4, 6, 7]]
    (tmp_path / "repaired").touch()
    assert keys_in(loader) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert (loader.bad_samples, loader.statistics().restarts, len(rollcage.incidents())) == ([], 1, 1)


def test_a_batch_that_is_skipped_whole_is_passed_over():
    assert keys_in(DataLoader(Augmented(5, [2, 4]), num_workers=2, policy=SKIP)) == [[0], [1], [3]]


@pytest.mark.parametrize(("budget", "allowed"), [("auto", 5), (2, 2), (0, 0)])
def test_past_the_budget_the_loader_stops_and_says_how_to_go_on(budget, allowed):
    policy = Policy(on_bad_sample="skip", max_bad_samples=budget)
    loader = DataLoader(Augmented(80, range(5, 80, 8)), 4, num_workers=1, policy=policy)
    with pytest.raises(WorkerError, match=rf"(?s)than the {allowed} allowed.*max_bad_samples"):
        list(loader)
    assert [incident.action for incident in rollcage.incidents()] == ["skipped"] * allowed + ["raised"]


@pytest.mark.parametrize("workers", [0, 2])
class TestSkipExceptions:
    @staticmethod
    def loader(dataset, workers, mode="replace", batch_size=4, **options):
        policy = Policy(on_bad_sample=mode, skip_exceptions=(OSError,))
        return DataLoader(dataset, batch_size, num_workers=workers, policy=policy, **options)

    @pytest.mark.parametrize("kind", [Augmented, InBulk])
    def test_a_listed_exception_marks_a_bad_sample_once(self, workers, kind):
        loader = self.loader(kind(12, [4, 5, 11], unreadable), workers)
        for _ in range(2):
            assert keys_in(loader) == [[0, 1, 2, 3], [6, 7, 6, 7], [8, 9, 10, 8]]
        assert sorted(blamed()) == sorted(loader.bad_samples) == [4, 5, 11]
        assert {(i.kind, i.message) for i in rollcage.incidents()} == {("exception", "OSError: truncated image")}
        assert (loader.statistics().restarts, loader.statistics().samples_left_out) == (0, 6)

    def test_the_very_first_sample_gets_a_stand_in(self, workers):
        keys = keys_in(self.loader(Augmented(4, [0], unreadable), workers, batch_size=1))
        assert keys[1:] == [[1], [2], [3]]
        assert keys[0] in keys[1:]

    def test_it_is_found_behind_collate_fn(self, workers):
        loader = self.loader(Augmented(8), workers, "skip", collate_fn=FailsToCollate([6], unreadable))
        assert keys_in(loader) == [[0, 1, 2, 3], [4, 5, 7]]

    def test_one_that_no_sample_causes_propagates(self, workers):
        with pytest.raises(OSError, match="truncated image"):
            list(self.loader(Augmented(8), workers, collate_fn=FailsToCollate([], unreadable)))
        assert blamed() == []

    def test_another_type_propagates(self, workers):
        with pytest.raises(ZeroDivisionError):
            list(self.loader(Augmented(8, [5], lambda: 1 / 0), workers))

    def test_an_unshuffled_loader_still_stops_by_default(self, workers):
        with pytest.raises(WorkerError, match="raised OSError on sample 5"):
            list(self.loader(Augmented(8, [5], unreadable), workers, "auto"))


def test_a_rejected_batch_is_redone_from_the_same_generator_state():
    seed_everything(0)
    expected = [batch[1] for batch in stock.DataLoader(Augmented(), 4, num_workers=2)]
    seed_everything(0)
    loader = TestSkipExceptions.loader(Augmented(bad=[2, 13], fault=unreadable), 2)
    assert torch.equal(torch.cat([batch[1] for batch in loader]), torch.cat(expected))


def test_a_thousand_bad_files_do_not_flood_the_log(caplog):
    policy = Policy(on_bad_sample="skip", skip_exceptions=(OSError,), max_bad_samples=1000)
    loader = DataLoader(Augmented(2000, range(1, 2000, 2), unreadable), 2, num_workers=2, policy=policy)
    assert keys_in(loader) == [[key] for key in range(0, 2000, 2)]
    assert len(rollcage.incidents()) == 1000
    assert len(caplog.text.splitlines()) < 40
    assert "1,000 times so far a worker raised OSError" in caplog.text


class Files(stock.Dataset):
    """Reads files in one of several ways, and crashes on the one that says so."""

    def __init__(self, folder, way):
        self.folder, self.way = folder, way
        paths = [folder / f"{n}.bin" for n in range(8)]
        (folder / "settings.json").write_text("{}")
        for number, path in enumerate(paths):
            path.write_text("bad" if number == 5 else "good")
        self.samples = [(str(path), 0) for path in paths] if way != "computed" else None
        self.order = list(range(8))[::-1] if way == "permuted" else None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        (self.folder / "settings.json").read_text()
        if self.way == "unseen":  # As a native library reads it.
            bad = os.stat(self.samples[index][0]).st_size == 3
        elif self.way == "computed":
            bad = (self.folder / f"{index}.bin").read_text() == "bad"
        elif self.way == "permuted":
            path = self.samples[self.order[index]][0]
            bad = os.stat(path).st_size == 3
        else:
            bad = Path(self.samples[(index + 1) % 8][0]).read_text() == "bad"
        return bad and segfault()


@pytest.mark.parametrize(("way", "key"), [("unseen", 5), ("computed", 5), ("permuted", 2), ("shifted", 4)])
def test_the_file_that_the_sample_really_reads_is_named(way, key, tmp_path, caplog):
    list(DataLoader(Files(tmp_path, way), 4, num_workers=1, policy=SKIP))
    assert f"crashed (SIGSEGV) on sample {key}, path='{tmp_path}/5.bin'\n" in caplog.text


def test_the_index_beneath_subsets_and_concatenations_is_named(tmp_path):
    dataset = stock.Subset(stock.ConcatDataset([[False] * 10, Files(tmp_path, "unseen")]), [0, 11, 15, 12])
    list(DataLoader(dataset, 4, num_workers=1, policy=SKIP))
    (incident,) = rollcage.incidents()
    assert (incident.samples, incident.sample_name) == ([2], f"Files[5], path='{tmp_path}/5.bin'")


def test_the_message_has_the_form_that_the_manual_shows(caplog):
    list(DataLoader(Augmented(bad=[7]), 4, shuffle=True, num_workers=1))
    (record,) = caplog.records
    lines = record.getMessage().splitlines()
    assert (record.name, record.levelno) == ("rollcage", logging.WARNING)
    assert lines[0] == "rollcage: worker 0 crashed (SIGSEGV) on sample 7"
    assert lines[1].startswith("  in    _ctypes.")
    assert lines[2].startswith("  from  datasets.py:")
    assert lines[2].endswith(" in segfault   ctypes.string_at(8)")
    assert lines[3:] == [
        "  at    address 0x8, a null pointer",
        "  It crashed 3 times of 3 alone in a fresh worker, where other samples load.",
        f"  Replaced it (1 of 5 allowed); training goes on.  Details: rollcage show {rollcage.incidents()[0].id}",
    ]


def test_a_callback_that_fails_does_not_end_the_job(caplog):
    policy = Policy(on_bad_sample="skip", on_incident=lambda incident: 1 / 0)
    assert keys_in(DataLoader(Augmented(4, [2]), 4, num_workers=1, policy=policy)) == [[0, 1, 3]]
    assert "could not call Policy.on_incident: ZeroDivisionError" in caplog.text
