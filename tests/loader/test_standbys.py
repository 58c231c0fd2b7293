"""A replacement starts from a sleeping copy of its stream's worker, wherever that can be shown to be right."""

import gc
import itertools
import multiprocessing
import os
import random
import subprocess
import threading

import psutil
import pytest
import torch
from torch.utils.data import IterableDataset

import rollcage
from rollcage import WorkerError
from rollcage.worker import standby
from tests.datasets import double_free, hang, segfault, sigkill
from tests.streams import Faults, Tally, actions, loader_of, rows
from tests.support import eventually, frozen, is_gone, processes_of

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("no_snapshots", "no_pauses")]
SIZE = 96


@pytest.fixture(autouse=True)
def copies_as_often_as_possible(monkeypatch):
    monkeypatch.setattr(standby, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(standby, "_WORK_PER_FORK", 0)


class Buffered(IterableDataset):
    """Reads a file line by line, through a shuffle buffer. Each row has a tensor that needs shared memory."""

    def __init__(self, folder, faults=None):
        self.path, self.faults, self.tally = folder / "lines", faults or Faults(), Tally(folder)
        self.path.write_text("".join(f"{number}\n" for number in range(SIZE)))

    def lines(self):
        with open(self.path, "rb", buffering=0) as file:
            yield from map(int, file)

    def shuffled(self):
        buffer, order = list(itertools.islice(lines := self.lines(), 8)), random.Random(random.random())
        while buffer:
            yield buffer.pop(order.randrange(len(buffer)))
            buffer += itertools.islice(lines, 1)

    def __iter__(self):
        for number in rollcage.samples(self.shuffled()):
            self.tally()
            yield self.faults(number), random.random(), torch.full((20_000,), number)


def epoch(stream, **policy):
    return frozen(rows(loader_of(stream, workers=1, **policy)))


def undisturbed(folder):
    """Return the rows, and the numbers in their order."""
    (folder / "control").mkdir()
    found = rows(torch.utils.data.DataLoader(Buffered(folder / "control"), 4, num_workers=1, collate_fn=list))
    return frozen(found), [row[0] for row in found]


def copies():
    return [one for one in psutil.Process().children(recursive=True) if one.name() == standby.NAME]


@pytest.mark.parametrize(("death", "kind"), [(sigkill, "killed"), (segfault, "crash"), (hang, "hang")])
def test_each_death_replays_only_the_last_batches(tmp_path, death, kind):
    expected, order = undisturbed(tmp_path)
    stream = Buffered(tmp_path, Faults(tmp_path, once=[order[61], order[90]], death=death))
    assert epoch(stream, hang_timeout=1 if death is hang else None) == expected
    assert [incident.kind for incident in rollcage.incidents()] == [kind] * 2
    assert stream.tally.count <= SIZE + 8 + 2 * 20  # The first 8 are replayed once, to show that the source repeats.


def test_a_bad_record_is_stepped_over_from_a_copy(tmp_path):
    _, order = undisturbed(tmp_path)
    stream = Buffered(tmp_path, Faults(bad=[order[90]], fault=segfault))
    assert [row[0] for row in rows(loader_of(stream, workers=1, on_bad_sample="skip"))] == order[:90] + order[91:]
    assert stream.tally.count < 2 * SIZE


class WithThread(Buffered):
    def lines(self):
        threading.Thread(target=hang, daemon=True).start()
        return super().lines()


class WithPipe(Buffered):
    def lines(self):
        with subprocess.Popen(["cat", self.path], stdout=subprocess.PIPE, bufsize=0) as child:
            yield from map(int, child.stdout)


@pytest.mark.parametrize(("kind", "death"), [(WithThread, sigkill), (WithPipe, sigkill), (Buffered, double_free)])
def test_a_thread_a_pipe_or_a_damaged_heap_means_a_whole_replay(tmp_path, kind, death):
    expected, order = undisturbed(tmp_path)
    stream = kind(tmp_path, Faults(tmp_path, once=[order[70]], death=death))
    assert epoch(stream) == expected
    assert stream.tally.count == SIZE + 71


def test_a_copy_is_not_trusted_with_a_source_that_workers_use_up(tmp_path):
    class Claims(IterableDataset):
        """Takes 40 numbers at a time from a shared counter, so that a copy's own replay would match."""

        taken, faults = multiprocessing.Value("i", lock=False), Faults(tmp_path, once=[40])

        def __iter__(self):
            while (first := self.taken.value) < 400:
                self.taken.value += 40
                yield from map(self.faults, range(first, first + 40))

    with pytest.raises(WorkerError, match="replaying it gave other batches"):
        rows(loader_of(Claims(), workers=1))


def test_if_the_copies_have_been_killed_too_the_stream_is_replayed(tmp_path):
    def kill_all():
        for copy in copies():
            copy.kill()
        sigkill()

    expected, order = undisturbed(tmp_path)
    assert epoch(Buffered(tmp_path, Faults(tmp_path, once=[order[70]], death=kill_all))) == expected


def test_a_crash_that_comes_from_the_copy_gets_a_fresh_process(tmp_path):
    class Poisoned(Buffered):
        def __iter__(self):
            is_first = not (tmp_path / "begun").exists()
            (tmp_path / "begun").touch()
            for place, row in enumerate(super().__iter__()):
                yield segfault() if is_first and place == 70 else row

    assert epoch(Poisoned(tmp_path)) == undisturbed(tmp_path)[0]
    assert actions() == ["retried"] * 2


def test_old_copies_end_and_none_outlasts_its_iterator(tmp_path):
    batches = iter(loader_of(Buffered(tmp_path), workers=1))
    for _ in range(16):
        next(batches)
    assert eventually(lambda: 0 < len([one for one in copies() if not is_gone(one.pid)]) <= 3)
    worker = psutil.Process(processes_of(batches)[0].pid)
    pids = [one.pid for one in worker.children()]
    del batches
    gc.collect()
    assert pids and all(map(is_gone, pids))


def test_a_copy_keeps_no_lock_on_a_file_that_its_worker_has_closed(tmp_path):
    import fcntl

    class Locking(IterableDataset):
        def __iter__(self):
            for _ in range(3):
                with open(tmp_path / "lock", "rb") as file:
                    fcntl.flock(file, fcntl.LOCK_EX)
                    yield from [os.getpid()] * 12

    (tmp_path / "lock").touch()
    assert len(set(rows(loader_of(Locking(), workers=1, hang_timeout=20)))) == 1


class Claiming(IterableDataset):
    """Begins with a shard of its own, and then claims each further one from a shared counter."""

    def __init__(self, faults):
        self.faults, self.claimed = faults, multiprocessing.Value("i", 0, lock=False)

    def __iter__(self):
        shard = 0
        while shard < 4:
            yield from map(self.faults, range(200 * shard, 200 * shard + 200))
            shard = self.claimed.value = self.claimed.value + 1


def test_a_stream_that_claims_its_work_in_shared_memory_is_broken_and_not_cut_short(tmp_path):
    with pytest.raises(WorkerError, match="as a queue or a socket does"):
        rows(loader_of(Claiming(Faults(tmp_path, once=[402])), workers=1))
