"""An exception from a sample reaches the training loop as it does in torch, and is reported with that sample."""

import h5py
import numpy as np
import pytest
import soundfile
import torch
from torch.utils.data import IterableDataset, Subset

import rollcage
from rollcage import DataLoader, Policy
from rollcage.records import log, loop_exceptions, messages, settings
from tests.support import run_rollcage, stored

pytestmark = pytest.mark.processes
both_loaders = pytest.mark.parametrize("workers", [0, 2])


class DamagedClip(ValueError):
    pass


class Clips:
    def __init__(self, bad=(5,), error=DamagedClip, size=16):
        self.paths = [f"clip{index}.mp4" for index in range(size)]
        self.bad, self.error = bad, error

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        if index in self.bad:
            raise self.error("no header")
        return index


class ClipsInBatches(Clips):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class RenumberedClips(ClipsInBatches):
    def __getitem__(self, index):
        index = index ^ 1
        return super().__getitem__(index)


class Lines(IterableDataset):
    def __init__(self, path):
        self.path = path

    def __iter__(self):
        with open(self.path) as file:
            for line in file:
                yield int(line)


class Nested:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.cat(list(DataLoader(Clips(), 4)))


class Photos:
    """The photo at `odd` is grey."""

    def __init__(self, odd):
        self.paths, self.odd = [f"photo{index}.png" for index in range(32)], odd

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return torch.zeros(1 if index == self.odd else 3, 4, 4), index


class Retrying(Clips):
    def __getitem__(self, index):
        try:
            return super().__getitem__(index)
        except DamagedClip:
            return self[index + 1]


class Sounds(Clips):
    def __getitem__(self, index):
        return soundfile.read(__file__)


class Features:
    """Rows 16 to 31 lie in a damaged chunk."""

    def __init__(self, path):
        self.path, self.rows = path, None
        with h5py.File(path, "w") as file:
            rows = file.create_dataset("x", data=np.random.rand(128, 16), chunks=(16, 16), compression="gzip")
            offset = rows.id.get_chunk_info(1).byte_offset
        with open(path, "r+b") as file:
            file.seek(offset + 40)
            file.write(b"\xff" * 64)

    def __len__(self):
        return 128

    def __getitem__(self, index):
        self.rows = self.rows or h5py.File(self.path)["x"]
        return self.rows[index]


def sorting_collate(samples):
    samples.sort(key=lambda sample: -sample[1])
    return torch.stack([photo for photo, _ in samples])


def errors_of(loader):
    batches, errors = iter(loader), []
    while True:
        try:
            next(batches)
        except StopIteration:
            return errors
        except Exception as error:
            errors.append(type(error))


@both_loaders
def test_exception_keeps_its_type_and_its_sample_is_named(workers, store, caplog):
    with pytest.raises(DamagedClip, match="no header"):
        list(DataLoader(Clips(), 4, num_workers=workers))
    (incident,) = stored(store)
    assert (incident.action, incident.batch, incident.samples, incident.bad_samples) == ("raised", 1, [5], [])
    assert "on sample 5, path='clip5.mp4'" in caplog.text
    name = caplog.text.partition("--skip-exceptions ")[2].partition(" --on-bad-sample skip")[0]
    assert settings.exception_named(name) is DamagedClip


def test_exception_of_a_batch_that_is_never_taken_is_not_reported():
    batches = iter(DataLoader(Clips(bad=[1]), 1, sampler=[0, 1, 2], num_workers=1))
    next(batches)
    batches._dispatcher.take()
    del batches
    assert rollcage.incidents() == []


def test_flag_names_a_base_of_a_class_that_has_no_name_to_import(caplog):
    class Local(KeyError):
        pass

    errors_of(DataLoader(Clips(error=Local), 4, shuffle=True, policy=Policy(skip_exceptions=(OSError,))))
    assert "--skip-exceptions OSError,KeyError, or Policy(skip_exceptions=(OSError, KeyError))" in caplog.text


def test_timeout_is_to_be_retried_and_not_skipped(caplog):
    errors_of(DataLoader(Clips(error=TimeoutError), 4))
    assert "--retry-exceptions TimeoutError" in caplog.text
    assert "skip" not in caplog.text.partition("To wait")[2]


@both_loaders
def test_stream_has_its_batch_and_file_named_and_no_flag(workers, tmp_path, caplog):
    (path := tmp_path / "rows.txt").write_text("1\n2\nthree\n")
    with pytest.raises(ValueError, match="three"):
        list(DataLoader(Lines(str(path)), 2, num_workers=min(workers, 1)))
    assert f"batch 1, path='{path}'" in caplog.text
    assert "--skip-exceptions" not in caplog.text


@pytest.mark.parametrize(
    ("dataset", "named"),
    [(ClipsInBatches(), [5]), (Subset(ClipsInBatches(), range(1, 16)), [4]), (RenumberedClips(), [4, 5, 6, 7])],
)
def test_getitems_has_its_sample_named_only_if_the_traceback_shows_it(dataset, named):
    errors_of(DataLoader(dataset, 4))
    assert [incident.samples for incident in rollcage.incidents()] == [named]


@both_loaders
def test_end_of_the_data_is_no_incident(workers):
    assert errors_of(DataLoader(Clips(error=StopIteration), 4, num_workers=workers)) == []
    assert errors_of(DataLoader([0, 1], sampler=[0, 1, 2], num_workers=workers)) == [IndexError]
    assert rollcage.incidents() == []


@both_loaders
def test_nested_loaders_make_one_incident(workers, store):
    with pytest.raises(DamagedClip):
        list(DataLoader(Nested(), num_workers=workers))
    assert [incident.samples for incident in stored(store)] == [[0] if workers else [5]]


def test_loop_that_catches_thousands_floods_neither_the_log_nor_the_store(store, caplog):
    assert len(errors_of(DataLoader(Clips(bad=range(2000), size=2000)))) == 2000
    assert len(caplog.records) < 20
    assert len(stored(store)) == 100
    loop_exceptions.store_latest()
    assert stored(store)[-1].samples == [1999]


@both_loaders
@pytest.mark.parametrize("collate_fn", [None, sorting_collate])
def test_odd_sample_is_named_when_it_comes_first(workers, collate_fn, caplog):
    assert errors_of(DataLoader(Photos(8), 8, num_workers=workers, collate_fn=collate_fn)) == [RuntimeError]
    assert "while collating sample 8, path='photo8.png'" in caplog.text
    assert "sample[0] has shape (1, 4, 4), where the others have (3, 4, 4)" in caplog.text


def test_exception_keeps_the_text_that_torch_would_lose():
    with pytest.raises(soundfile.LibsndfileError, match="Format not recognised") as caught:
        list(DataLoader(Sounds(), num_workers=1))
    assert "soundfile.read(__file__)" in str(caught.value.__cause__)


def test_recursive_retry_shows_the_first_error(caplog):
    with pytest.raises(RecursionError):
        list(DataLoader(Retrying(bad=range(5, 5000)), 4))
    assert "on sample 5, path='clip5.mp4'" in caplog.text
    assert "It began with DamagedClip: no header" in caplog.text


def test_damaged_chunk_has_its_file_named_once_with_the_users_line(tmp_path, caplog):
    policy = Policy(skip_exceptions=(OSError,), on_bad_sample="skip", max_bad_samples=16)
    dataset = Features(str(tmp_path / "features.h5"))
    order = np.random.default_rng(0).permutation(128).tolist()
    assert sum(map(len, DataLoader(dataset, 8, sampler=order, policy=policy))) == 112
    assert caplog.text.count("features.h5") == 1
    assert "in __getitem__   return self.rows[index]" in messages.place_lines(rollcage.incidents()[0])[-1]
    log._summarise()
    assert f"16 samples from path='{dataset.path}': 16, 17," in caplog.text
    assert "".join(run_rollcage("show").stdout.split()).count("features.h5") == 1


@both_loaders
def test_fault_in_reporting_leaves_the_exception_as_it_is(workers, monkeypatch, caplog):
    monkeypatch.setattr("rollcage.records.exception_types.advice", None)
    assert errors_of(DataLoader(Clips(), 4, num_workers=workers)) == [DamagedClip]
    assert "could not report an exception" in caplog.text
