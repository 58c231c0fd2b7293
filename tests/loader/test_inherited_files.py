"""Each worker of a map-style dataset has a position of its own in a file that was opened before the fork."""

import multiprocessing
import os
import zipfile

import pytest
from torch.utils.data import Dataset

import rollcage
from rollcage import DataLoader

pytestmark = pytest.mark.processes


class InStep(Dataset):
    """Both workers seek before either reads, which with a shared position gives one of them the wrong byte."""

    def __init__(self, file, log=None):
        self.file, self.log, self.meeting = file, log, multiprocessing.Barrier(2, timeout=30)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.file.seek(index)
        self.meeting.wait()
        if self.log is not None:
            os.write(self.log, b"x")
        return self.file.read(1)[0]


@pytest.fixture
def numbers(tmp_path):
    (path := tmp_path / "numbers").write_bytes(bytes(range(20)))
    return path


@pytest.mark.parametrize("mode", ["rb", "r+b"])
def test_workers_do_not_move_each_others_position_or_the_loops(numbers, mode):
    with numbers.open(mode, buffering=0) as file:
        file.seek(15)
        assert list(DataLoader(InStep(file), None, num_workers=2, multiprocessing_context="fork")) == list(range(8))
        assert file.tell() == 15


@pytest.mark.parametrize(("mode", "header", "held"), [("w+b", b"!", False), ("w+b", b"", True), ("w+", b"!", True)])
def test_writers_to_a_log_still_share_its_end(mode, header, held, numbers, tmp_path):
    with numbers.open("rb", buffering=0) as file, (tmp_path / "log").open(mode) as log:
        os.write(log.fileno(), header)
        dataset = InStep(file, log.fileno())
        dataset.held = log if held else None
        list(DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork"))
    assert (tmp_path / "log").read_bytes() == header + b"x" * 8


class Zipped(Dataset):
    def __init__(self, archive):
        self.archive = archive

    def __len__(self):
        return 2000

    def __getitem__(self, index):
        return int(self.archive.read(str(index % 200))[:3])


def test_one_zip_file_serves_every_worker(tmp_path):
    with zipfile.ZipFile(tmp_path / "rows.zip", "w") as archive:
        for number in range(200):
            archive.writestr(str(number), b"%03d" % number * 4000)
    with zipfile.ZipFile(tmp_path / "rows.zip") as archive:
        loader = DataLoader(Zipped(archive), 50, num_workers=2, multiprocessing_context="fork")
        assert [row for batch in loader for row in batch.tolist()] == list(range(200)) * 10
    assert rollcage.incidents() == []
