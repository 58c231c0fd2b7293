"""Pipelines with a fault that gives no error, and their sound counterparts. Each function is a target for `check`.

They write their data to the working directory.
"""

import collections
import ctypes
import functools
import io
import itertools
import mmap
import multiprocessing
import os
import random
import sqlite3
import tarfile
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info

CLONED, REPEATED, DUPLICATED = "cloned-generator", "repeated-epoch", "duplicated-stream"
OFFSET, UNEVEN, GROWING = "shared-file-offset", "uneven-ranks", "growing-memory"


class Pipeline(NamedTuple):
    make: object
    about: str
    """The kind of finding that it has, or that it could be mistaken for."""
    kinds: set[str]
    names: str
    """What the findings have to mention."""


PIPELINES = {}


def faulty(*kinds, names):
    return lambda make: PIPELINES.setdefault(make.__name__, Pipeline(make, kinds[0], set(kinds), names)).make


def sound(about):
    return lambda make: PIPELINES.setdefault(make.__name__, Pipeline(make, about, set(), "")).make


def grade(name, result):
    found, truth = {finding.kind for finding in result.findings}, PIPELINES[name]
    if found == truth.kinds and truth.names in " ".join(f"{one.message} {one.fix}" for one in result.findings):
        return "right"
    is_admitted = all(any(kind in sentence for sentence in result.untested) for kind in truth.kinds - found)
    return "untested" if found < truth.kinds and is_admitted else "wrong"


def loader(dataset, **options):
    return DataLoader(dataset, **{"batch_size": 8, "num_workers": 2, **options})


class Indexed(Dataset):
    """Its samples are `load(self, index)`, and its other arguments become attributes."""

    def __init__(self, load, size=512, **attributes):
        vars(self).update(attributes, load=load, size=size)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.load(self, index)


class Stream(IterableDataset):
    def __init__(self, read, **attributes):
        vars(self).update(attributes, read=read)

    def __iter__(self):
        return iter(self.read(self))


def share(records):
    worker = get_worker_info()
    return itertools.islice(records, worker.id, None, worker.num_workers)


def rank_and_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def share_of_rank(records):
    rank, size = rank_and_size()
    return itertools.islice(records, rank, None, size)


# Random generators.


def noisy(**options):
    return loader(Indexed(lambda self, index: index + self.rng.normal(), rng=np.random.default_rng()), **options)


def augmented(transforms, **options):
    import albumentations

    image = np.arange(64 * 64, dtype="f4").reshape(64, 64, 1)
    pipeline = albumentations.Compose(transforms(albumentations))
    return loader(Indexed(lambda self, index: self.augment(image=image + index)["image"], augment=pipeline), **options)


def crops(library):
    return [library.RandomCrop(8, 8), library.HorizontalFlip(), library.RandomBrightnessContrast(p=0.3)]


@faulty(CLONED, REPEATED, names="dataset.rng")
def numpy_generator_in_an_attribute():
    return noisy(shuffle=True)


@faulty(CLONED, REPEATED, names="info.dataset.augment.set_random_seed")
def albumentations_unseeded():
    return augmented(crops)


@faulty(CLONED, names="the seeding in worker_init_fn (")
def one_seed_for_all_persistent_workers():
    dataset = Indexed(lambda self, index: np.random.rand(index % 5 + 1).sum())
    return loader(dataset, worker_init_fn=lambda worker: np.random.seed(7), persistent_workers=True)


@faulty(CLONED, names="collate_fn.rng")
def generator_in_collate_fn():
    class Mixup:
        def __init__(self):
            self.rng = torch.Generator().manual_seed(0)

        def __call__(self, samples):
            return torch.tensor(samples) * torch.rand(1, generator=self.rng)

    return loader(range(1, 513), collate_fn=Mixup(), persistent_workers=True)


@faulty(CLONED, names="Every rank")
def one_seed_for_all_ranks():
    torch.manual_seed(0)
    dataset = Indexed(lambda self, index: index + torch.rand(1))
    return loader(dataset, sampler=DistributedSampler(dataset, shuffle=False))


@sound(CLONED)
def seed_for_each_rank():
    torch.manual_seed(dist.get_rank())
    dataset = Indexed(lambda self, index: index + torch.rand(1))
    return loader(dataset, sampler=DistributedSampler(dataset, shuffle=False))


@sound(CLONED)
def global_generators_in_a_seeded_job_of_one_process():
    torch.manual_seed(0)
    return loader(Indexed(lambda self, index: (random.random(), np.random.rand(), torch.rand(1))), shuffle=True)


@sound(CLONED)
def albumentations_seeded_in_each_worker():
    def seed(worker):
        info = get_worker_info()
        info.dataset.augment.set_random_seed(info.seed % 2**32)

    return augmented(crops, worker_init_fn=seed)


@sound(CLONED)
def albumentations_that_only_resizes():
    return augmented(lambda library: [library.LongestMaxSize(16), library.CenterCrop(8, 8), library.Normalize(0, 1)])


@sound(CLONED)
def generator_seeded_for_each_sample():
    def load(self, index):
        self.rng.seed(index)
        return self.rng.random(), np.random.default_rng(index).normal()

    return loader(Indexed(load, rng=random.Random(0)), shuffle=True)


@sound(CLONED)
def generator_that_only_made_the_data():
    rng = np.random.default_rng(0)
    return loader(Indexed(lambda self, index: self.rows[index], rng=rng, rows=rng.normal(size=(512, 4))))


@sound(CLONED)
def workers_mix_sources_in_step_and_then_divide_them():
    def read(self):
        sources = [iter(range(start, start + 400)) for start in (0, 1000)]
        return share(next(self.rng.choice(sources)) for _ in range(400))

    return loader(Stream(read, rng=random.Random(0)), persistent_workers=True)


# Epochs.


class ByEpoch(Dataset):
    def __init__(self, epoch):
        self.epoch = epoch

    def set_epoch(self, epoch):
        if isinstance(self.epoch, int):
            self.epoch = epoch
        else:
            self.epoch.fill_(epoch)

    def __len__(self):
        return 512

    def __getitem__(self, index):
        return np.random.default_rng([int(self.epoch), index]).normal()


class Shuffler:
    def __init__(self):
        self.seed = 0

    def __iter__(self):
        return iter(random.Random(self.seed).sample(range(512), 512))


class ShufflerByEpoch(Shuffler):
    def set_epoch(self, epoch):
        self.seed = epoch


class ShuffledStream(IterableDataset):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        return share(random.Random(self.epoch).sample(range(400), 400))


@faulty(REPEATED, names="NumPy's global generator")
def workers_seeded_by_their_ids_alone():
    return loader(Indexed(lambda self, index: np.random.rand()), worker_init_fn=np.random.seed)


@faulty(REPEATED, names="If this loader is for validation")
def stream_made_from_a_fixed_seed():
    def read(self):
        rng = np.random.default_rng(get_worker_info().id)
        for _ in range(200):
            yield rng.normal()

    return loader(Stream(read))


@faulty(REPEATED, names="Shuffler")
def sampler_with_a_fixed_seed():
    return loader(range(512), sampler=Shuffler())


@faulty(REPEATED, names="dataset.epoch")
def set_epoch_behind_persistent_workers():
    return loader(ByEpoch(0), persistent_workers=True)


@faulty(REPEATED, names="same order")
def stream_counts_epochs_in_workers_that_end():
    class Counting(ShuffledStream):
        def __iter__(self):
            self.epoch += 1
            return super().__iter__()

    return loader(Counting())


@sound(REPEATED)
def set_epoch_with_new_workers():
    return loader(ByEpoch(0), sampler=ShufflerByEpoch())


@sound(REPEATED)
def epoch_in_shared_memory():
    return loader(ByEpoch(torch.zeros((), dtype=torch.int64).share_memory_()), persistent_workers=True)


@sound(REPEATED)
def stream_shuffled_by_an_epoch_that_the_loop_sets():
    return loader(ShuffledStream())


@sound(REPEATED)
def fixed_order_for_validation():
    return loader(range(512), sampler=random.sample(range(512), 100))


@sound(REPEATED)
def hugging_face_stream_with_persistent_workers():
    import datasets

    rows = datasets.Dataset.from_dict({"x": list(range(400))}).to_iterable_dataset(num_shards=8)
    return loader(rows.shuffle(seed=0, buffer_size=50), persistent_workers=True)


# Streams.


def shards(count=4):
    paths = [f"shard-{number}.tar" for number in range(count)]
    for number, path in enumerate(paths):
        if not os.path.exists(path):
            write_tar(path, {f"{number}-{key}.txt": b"%d %d" % (number, key) for key in range(50)})
    return paths


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def web_dataset(count=4, **options):
    import webdataset

    return webdataset.WebDataset(shards(count), **{"shardshuffle": False, **options})


@faulty(DUPLICATED, names="Stream.__iter__")
def every_worker_reads_everything():
    return loader(Stream(lambda self: range(400)))


@faulty(DUPLICATED, names="split_by_worker")
def webdataset_shuffled_and_not_split():
    return loader(web_dataset(workersplitter=None).shuffle(50).to_tuple("txt"))


@faulty(DUPLICATED, names="Several workers")
def every_worker_augments_the_same_endless_records():
    return loader(Stream(lambda self: ((key + torch.rand(4), key * key % 7) for key in itertools.count())))


@faulty(DUPLICATED, names="Several workers")
def shares_have_a_start_and_no_end():
    return loader(Stream(lambda self: range(get_worker_info().id * 300, 400)))


@faulty(DUPLICATED, names="Every rank")
def stream_split_by_worker_and_not_by_rank():
    return loader(Stream(lambda self: share(range(400)), rank=rank_and_size()[0]))


def shuffled(records, generator=random):
    return generator.sample(records := list(records), len(records))


def records_of(files):
    return (key for file in files for key in range(file * 50, file * 50 + 50))


def flipped(key):
    image = np.arange(key, key + 4)
    return image[::-1].copy() if random.random() < 0.5 else image


@faulty(DUPLICATED, names="different random draws")
def records_shuffled_and_then_divided():
    return loader(Stream(lambda self: share(shuffled(range(400)))))


@faulty(DUPLICATED, names="different random draws")
def files_of_augmented_records_shuffled_and_then_divided():
    return loader(Stream(lambda self: ((random.random(), key) for key in records_of(share(shuffled(range(12)))))))


@faulty(DUPLICATED, names="Divide them before any shuffle")
def every_worker_flips_the_same_named_records():
    return loader(Stream(lambda self: ((flipped(key), key % 10, f"{key}.jpg") for key in range(400))))


@faulty(DUPLICATED, names="Several workers")
def every_worker_flips_the_same_bare_images():
    return loader(Stream(lambda self: map(flipped, range(400))))


@faulty(DUPLICATED, names="Every rank")
def every_rank_flips_the_same_images():
    torch.manual_seed(rank_and_size()[0])
    return loader(Stream(lambda self: ((flipped(key), key % 5) for key in share(range(400)))))


@sound(DUPLICATED)
def records_divided_and_then_shuffled():
    return loader(Stream(lambda self: shuffled(share(range(400)))))


@sound(DUPLICATED)
def files_shuffled_with_one_seed_and_then_divided_and_counted():
    def read(self):
        worker = get_worker_info()
        files = share(shuffled(range(12), random.Random(worker.seed - worker.id)))
        return enumerate((file, line) for file in files for line in range(20 + 9 * file))

    return loader(Stream(read))


@sound(DUPLICATED)
def files_drawn_with_replacement_and_then_divided():
    return loader(Stream(lambda self: records_of(share(random.choices(range(40), k=12)))))


@sound(DUPLICATED)
def records_divided_and_then_flipped():
    torch.manual_seed(rank_and_size()[0])
    return loader(Stream(lambda self: ((flipped(key), key % 5) for key in share(share_of_rank(range(800))))))


@sound(DUPLICATED)
def classes_in_turn_with_records_drawn_with_replacement():
    return loader(Stream(lambda self: ((key % 10 * 50 + random.randrange(50), key % 10) for key in range(400))))


@sound(DUPLICATED)
def numbered_records_drawn_with_replacement():
    return loader(Stream(lambda self: ((step, random.randrange(5)) for step in range(400))))


@sound(DUPLICATED)
def stream_split_in_a_job_of_one_process():
    return loader(Stream(lambda self: share(range(401))))


@sound(DUPLICATED)
def constant_records():
    return loader(Stream(lambda self: itertools.repeat(torch.zeros(3), 200)))


@sound(DUPLICATED)
def equal_shares_of_few_values():
    def read(self):
        worker = get_worker_info()
        size = 400 // worker.num_workers
        return (key % 20 for key in range(worker.id * size, (worker.id + 1) * size))

    return loader(Stream(read))


@sound(DUPLICATED)
def records_drawn_with_replacement():
    return loader(Stream(lambda self: (random.randrange(100) for _ in range(300))))


@sound(DUPLICATED)
def webdataset_split_by_worker():
    return loader(web_dataset().shuffle(50).to_tuple("txt"))


@sound(DUPLICATED)
def webdataset_resampled():
    return loader(web_dataset(2, resampled=True).to_tuple("txt").with_epoch(50))


@sound(DUPLICATED)
def webdataset_in_its_own_loader():
    import webdataset

    return webdataset.WebLoader(web_dataset().to_tuple("txt"), batch_size=8, num_workers=2)


# Files.

ROWS = {f"{key:03}": np.full(1024, key, "i4").tobytes() for key in range(256)}


def from_file(load, **attributes):
    return loader(Indexed(lambda self, index: load(self, f"{index:03}"), len(ROWS), **attributes), shuffle=True)


def zipped():
    with zipfile.ZipFile("rows.zip", "w") as archive:
        for name, row in ROWS.items():
            archive.writestr(name, row)
    return "rows.zip"


def flat():
    Path("rows.bin").write_bytes(b"".join(ROWS.values()))
    return "rows.bin"


def seek_and_read(self, key):
    self.file.seek(int(key) * 4096)
    return self.file.read(4096)


def hdf5(source):
    import h5py

    with h5py.File("rows.h5", "w") as file:
        file["rows"] = np.frombuffer(b"".join(ROWS.values()), "i4").reshape(256, -1).repeat(32, axis=1)
    return from_file(lambda self, key: self.file["rows"][int(key)], file=h5py.File(source("rows.h5")))


def lines():
    Path("rows.txt").write_text("".join(f"row {key} of the file\n" for key in range(5000)))
    return "rows.txt"


@faulty(OFFSET, names="dataset.archive")
def zipfile_opened_before_the_fork():
    return from_file(lambda self, key: self.archive.read(key), archive=zipfile.ZipFile(zipped()))


@faulty(OFFSET, names="rows.tar")
def tarfile_opened_before_the_fork():
    write_tar("rows.tar", ROWS)
    archive = tarfile.TarFile("rows.tar")
    archive.getmembers()
    return from_file(lambda self, key: self.archive.extractfile(key).read(), archive=archive)


@faulty(OFFSET, names="rows.h5")
def h5py_through_a_python_file():
    return hdf5(lambda path: io.FileIO(path))


@faulty(OFFSET, names="rows.txt")
def stream_reads_lines_of_an_inherited_file():
    return loader(Stream(lambda self: share(self.file), file=Path(lines()).open()))


@sound(OFFSET)
def zipfile_opened_in_each_worker():
    def load(self, key):
        self.archive = self.archive or zipfile.ZipFile(self.path)
        return self.archive.read(key)

    return from_file(load, archive=None, path=zipped())


@sound(OFFSET)
def pread_and_mmap():
    def load(self, key):
        start = int(key) * 4096
        return os.pread(self.file.fileno(), 4096, start), self.mapped[start : start + 4096]

    file = io.FileIO(flat())
    return from_file(load, file=file, mapped=mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))


@sound(OFFSET)
def seek_and_read_under_a_lock():
    def load(self, key):
        with self.lock:
            return seek_and_read(self, key)

    return from_file(load, file=io.FileIO(flat()), lock=multiprocessing.Lock())


@sound(OFFSET)
def h5py_opened_before_the_fork():
    return hdf5(str)


@sound(OFFSET)
def lmdb_opened_before_the_fork():
    """In a fork it loses about 250 bytes for each transaction, which an epoch of this size makes harmless."""
    import lmdb

    with lmdb.open("rows.lmdb") as store, store.begin(write=True) as writing:
        for name, row in ROWS.items():
            writing.put(name.encode(), row)

    def load(self, key):
        with self.store.begin() as reading:
            return reading.get(key.encode())

    return from_file(load, store=lmdb.open("rows.lmdb", readonly=True, lock=False))


@sound(OFFSET)
def sqlite_opened_before_the_fork():
    database = sqlite3.connect("rows.db")
    with database:
        database.execute("create table rows (key primary key, row)")
        database.executemany("insert into rows values (?, ?)", ROWS.items())
    query = "select row from rows where key = ?"
    return from_file(lambda self, key: self.database.execute(query, [key]).fetchone()[0], database=database)


# Ranks.


@faulty(UNEVEN, names="DistributedSampler")
def indices_divided_without_padding():
    rank, size = rank_and_size()
    return loader(range(129), sampler=range(rank, 129, size))


@faulty(UNEVEN, names="WebDataset")
def five_shards_for_two_ranks():
    import webdataset

    return loader(web_dataset(5, nodesplitter=webdataset.split_by_node).to_tuple("txt"))


@faulty(UNEVEN, names="Stream")
def filter_after_the_split():
    return loader(Stream(lambda self: (key for key in share(share_of_rank(range(800))) if key % 4)))


@sound(UNEVEN)
def distributed_sampler_pads():
    return loader(range(129), sampler=DistributedSampler(range(129)))


@sound(UNEVEN)
def unequal_shares_make_as_many_batches():
    return loader(Stream(lambda self: share(share_of_rank(range(127)))))


@sound(UNEVEN)
def four_shards_for_two_ranks():
    import webdataset

    return loader(web_dataset(4, nodesplitter=webdataset.split_by_node).to_tuple("txt"))


@sound(UNEVEN)
def random_filter_in_a_job_of_one_process():
    return loader(Stream(lambda self: (key for key in share(range(4000)) if random.random() < 0.5)))


# Memory.


def block(index, size=100_000):
    return np.full(size, index % 251, "u1")


@faulty(GROWING, names="dataset.seen")
def every_sample_is_kept():
    return loader(Indexed(lambda self, index: self.seen.append(block(index, 500_000)) or index, seen=[]))


@faulty(GROWING, names="a leak")
def native_memory_is_never_freed():
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    return loader(Indexed(lambda self, index: ctypes.memset(libc.malloc(500_000), 1, 500_000) and index))


@faulty(GROWING, names="copy-on-read, until it has its own copy of dataset.paths")
def large_list_of_strings():
    paths = [f"images/{key:040}.jpg" for key in range(1_000_000)]
    return loader(Indexed(lambda self, index: len(self.paths[index]), len(paths), paths=paths), shuffle=True)


@sound(GROWING)
def large_array_of_strings():
    paths = np.arange(1_000_000).astype("S60")
    return loader(Indexed(lambda self, index: len(self.paths[index]), len(paths), paths=paths), shuffle=True)


@sound(GROWING)
def cache_with_a_limit():
    cached = functools.lru_cache(1000)(block)
    return loader(Indexed(lambda self, index: cached(index)[0], 100_000))


@sound(GROWING)
def cache_with_a_limit_that_is_far_off():
    def load(self, index):
        self.cache[index] = block(index, 1_000_000)
        if len(self.cache) > 5000:
            self.cache.popitem(last=False)
        return index

    return loader(Indexed(load, 100_000, cache=collections.OrderedDict()))


@sound(GROWING)
def table_loaded_on_first_use():
    def load(self, index):
        if self.table is None:
            self.table = block(1, 200_000_000)
        return self.table[index]

    return loader(Indexed(load, table=None))


@sound(GROWING)
def small_dataset_cached_whole():
    return loader(Indexed(lambda self, index: self.cache.setdefault(index, block(index))[0], cache={}))
