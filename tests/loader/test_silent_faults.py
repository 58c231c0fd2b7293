"""A running job warns once of the silent faults that it can see, keeps quiet otherwise, and changes no batch."""

import io
import itertools
import multiprocessing
import random

import pytest
import torch

import rollcage
from tests.quality import silent_faults
from tests.quality.silent_faults import PIPELINES, ByEpoch, Indexed, Stream, flat, noisy, seek_and_read, share
from tests.support import epochs

pytestmark = pytest.mark.processes

WARNED_OF = {
    "numpy_generator_in_an_attribute": "the same random draws, from the generator dataset.rng",
    "one_seed_for_all_persistent_workers": "the same random draws, from NumPy's global generator",
    "generator_in_collate_fn": "collate_fn.rng.manual_seed(info.seed)",
    "every_worker_reads_everything": "several workers yield the same records",
    "stream_reads_lines_of_an_inherited_file": "rows.txt (dataset.file)",
}
SOUND = [name for name, pipeline in PIPELINES.items() if not pipeline.kinds and pipeline.about != "growing-memory"]
NOT_OUR_LOADER_ALONE = {"seed_for_each_rank", "distributed_sampler_pads", "webdataset_in_its_own_loader"}
VARIATIONS = ("hugging_face", "records_divided", "files_", "classes_", "numbered_")
LARGE_IMPORTS = ("albumentations", "hugging_face")


@pytest.fixture(autouse=True)
def our_loader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    monkeypatch.setattr(silent_faults, "DataLoader", rollcage.DataLoader)


def train(loader, caplog, batches=40):
    """Run two epochs as a correct loop would, and return what rollcage has said."""
    for epoch in range(2):
        if hasattr(loader.dataset, "set_epoch"):
            loader.dataset.set_epoch(epoch)
        list(itertools.islice(loader, batches))
    return [record.getMessage() for record in caplog.records if record.name == "rollcage"]


@pytest.mark.parametrize("name", WARNED_OF)
def test_a_fault_gets_one_warning_that_names_its_place(name, caplog):
    (warning,) = train(PIPELINES[name].make(), caplog)
    assert WARNED_OF[name] in warning


@pytest.mark.last
def test_an_albumentations_pipeline_gets_one_warning_for_all_its_generators(caplog):
    (warning,) = train(silent_faults.albumentations_unseeded(), caplog)
    assert "info.dataset.augment.set_random_seed" in warning


def test_an_attribute_that_persistent_workers_miss_is_named(caplog):
    (warning,) = train(rollcage.DataLoader(ByEpoch(0), 64, num_workers=1, persistent_workers=True), caplog)
    assert "dataset.epoch changed between epochs" in warning


def sound_case(name):
    is_variation = name.startswith(VARIATIONS) or PIPELINES[name].about in ("shared-file-offset", "uneven-ranks")
    marks = [pytest.mark.last] * name.startswith(LARGE_IMPORTS) + [pytest.mark.thorough] * is_variation
    return pytest.param(name, marks=marks)


@pytest.mark.parametrize("name", [sound_case(name) for name in SOUND if name not in NOT_OUR_LOADER_ALONE])
def test_a_sound_pipeline_gets_no_warning(name, caplog):
    assert train(PIPELINES[name].make(), caplog) == []


def seeded_for_each_pair_of_batches():
    def load(self, index):
        self.rng.seed(index // 16)
        return self.rng.random()

    return Indexed(load, rng=random.Random())


def reshuffled_in_step_and_then_divided():
    def read(self):
        while True:
            yield from share(self.rng.sample(range(16), 16))

    return Stream(read, rng=random.Random(0))


def each_worker_picks_the_only_file_by_chance():
    return Stream(lambda self: range(*random.choice([(0, 100)])))


def each_read_takes_the_next_record():
    return Stream(lambda self: iter(lambda: self.file.read(4096), b""), file=io.FileIO(flat()))


def seeks_under_a_lock():
    def read(self):
        for key in share(range(256)):
            with self.lock:
                row = seek_and_read(self, key)
            yield row

    return Stream(read, file=io.FileIO(flat()), lock=multiprocessing.Lock())


@pytest.mark.parametrize(
    "make",
    [
        seeded_for_each_pair_of_batches,
        reshuffled_in_step_and_then_divided,
        each_worker_picks_the_only_file_by_chance,
        each_read_takes_the_next_record,
        seeks_under_a_lock,
    ],
)
def test_what_only_looks_like_a_fault_gets_no_warning(make, caplog):
    assert train(silent_faults.loader(make()), caplog) == []


def test_the_batches_of_a_faulty_pipeline_are_torchs(caplog):
    ours = noisy()
    assert epochs(ours, 2) == epochs(torch.utils.data.DataLoader(ours.dataset, 8, num_workers=2), 2)
    assert "dataset.rng" in caplog.text


def test_a_fault_in_the_watching_does_not_end_the_job(caplog, monkeypatch):
    monkeypatch.setattr("rollcage.dataset.random_sequences.on_one_sequence", lambda *_: 1 / 0)
    assert len(list(noisy())) == 64
    assert "could not look for silent faults: ZeroDivisionError" in caplog.text
