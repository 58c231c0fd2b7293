import ctypes
import functools
import glob
import itertools
import os
import pickle
import sys

import numpy as np
import psutil
from comparing import ARMED, compare_resumes, die_if_armed, error_of, resumed, run_cases, two_epochs, with_rollcage
from litdata import CombinedStreamingDataset, StreamingDataLoader, StreamingDataset
from litdata.streaming import Cache, shm_coalesce

import rollcage
from tests.support import frozen, seed_everything


def write(folder, first, count):
    os.makedirs(folder)
    writer = Cache(folder, chunk_size=10)
    for number in range(count):
        writer[number] = {"id": first + number}
    writer.done()
    writer.merge()


def prepare(row):
    die_if_armed() if row["id"] % 7 == 3 else None
    return row["id"]


def stream(folder="first", transform=prepare):
    if not os.path.exists("first"):
        write("first", 0, 60)
        write("second", 100, 30)
    return StreamingDataset(folder, shuffle=True, seed=0, transform=transform)


def build(source, option="plain"):
    dataset = stream() if source == "single" else CombinedStreamingDataset([stream(), stream("second")], seed=0)
    return StreamingDataLoader(dataset, batch_size=2, num_workers=3, persistent_workers=option == "persistent")


def resumes(source, option):
    compare_resumes(functools.partial(build, source, option), (1, 5, 9))


def dies_in_a_later_epoch():
    def epochs(armed):
        loader = build("single", "persistent")
        batches = list(map(frozen, loader))
        for step, batch in enumerate(loader):
            batches.append(frozen(batch))
            ARMED.touch() if armed and step == 4 else None
        return batches

    assert epochs(armed=False) == with_rollcage(lambda: epochs(armed=True))
    assert not ARMED.exists()


def picture(row):
    return np.full(1 << 19, row["id"], np.int32)


def coalesces():
    """These batches are large enough for LitData to move them to /dev/shm."""

    def values(armed):
        loader = StreamingDataLoader(stream(transform=lambda row: prepare(row) * 0 + picture(row)), **options)
        seen, files = [], set()
        for step, batch in enumerate(loader):
            seen.append(batch[:, ::100_000].tolist())
            files |= set(glob.glob(f"/dev/shm/{shm_coalesce._SHM_PREFIX}*"))
            ARMED.touch() if armed and step == 4 else None
        return seen, files - before

    options, before = {"batch_size": 2, "num_workers": 2, "shm_coalesce": True}, set(glob.glob("/dev/shm/*"))
    expected, files = values(armed=False)
    assert files and with_rollcage(lambda: values(armed=True)) == (expected, set())
    assert not ARMED.exists()


def ends_workers_after_an_error_in_the_loop():
    def check():
        batches = iter(build("single"))
        next(batches)
        kept = batches.gi_frame.f_locals["base_iter"]  # As a traceback would keep it.
        batches.close()
        return kept._dispatcher.closed and psutil.Process().children(recursive=True) == []

    assert with_rollcage(check)


def crash_on_17(row):
    return ctypes.string_at(0) if row["id"] == 17 else row["id"]


def stops_at_a_crashing_record():
    def check():
        rows, error = error_of(StreamingDataLoader(stream(transform=crash_on_17), batch_size=2, num_workers=2))
        assert len(set(rows)) == len(rows) and error.incident.signal == "SIGSEGV"
        assert "crash_on_17" in str(error) and not error.incident.bad_samples

    with_rollcage(check, rollcage.Policy(on_bad_sample="skip", investigate="never"))


def under_our_loader():
    def loader(kind):
        seed_everything(0)
        return kind(stream(), batch_size=2, num_workers=2)

    def check():
        expected = two_epochs(loader(rollcage.DataLoader))
        ARMED.touch()
        assert two_epochs(loader(rollcage.DataLoader)) == expected and not ARMED.exists()

    with_rollcage(check)


def leaves_alone(option):
    options = {
        "threads": {"backend": "thread"},
        "profile": {"profile_cprofile": True},
        "iceoryx2": {"ipc_backend": "iceoryx2"},
    }[option]

    def rows():
        loader = StreamingDataLoader(stream(), batch_size=2, num_workers=2, **options)
        return [sorted(row for batch in loader for row in batch.tolist()) for _ in range(2)]

    assert with_rollcage(rows) == [list(range(60))] * 2


def without_workers():
    def build():
        return StreamingDataLoader(stream(), batch_size=2)

    def rest():
        list(itertools.islice(loader := build(), 5))
        return resumed(build, pickle.dumps(loader.state_dict()))

    assert rest() == with_rollcage(rest)


if __name__ == "__main__":
    run_cases(globals(), sys.argv[1:])
