"""Jobs whose cause is known. `python -m tests.quality.cases NAME FOLDER` runs one and prints its first verdict.

The top level must call nothing. Otherwise a clean interpreter gets this module's globals by value, where some cases
need it to import them afresh.
"""

import contextlib
import ctypes
import fcntl
import functools
import json
import mmap
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import rollcage
from tests.support import eventually

CASES = {}
BACKEND = "python"


def case(cause, culprits=(), needs=None, library=None, says=None):
    """A verdict must name that `library` and no other, and have the text `says` in its summary."""

    def register(build):
        CASES[build.__name__] = {"build": build, "cause": cause, "culprits": list(culprits), "needs": needs}
        CASES[build.__name__] |= {"library": library, "says": says}
        return build

    return register


def names_the_right_code(name, verdict):
    truth = CASES[name]
    library = verdict["library"] and Path(verdict["library"]).name
    return library == truth["library"] and (truth["says"] or "") in verdict["summary"]


class Native(Dataset):
    def __init__(self, work, function, damaged=(), size=256):
        self.library, self.function, self.damaged, self.size = str(work / "libfaults.so"), function, damaged, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        getattr(ctypes.CDLL(self.library), self.function)(index, index in self.damaged)
        return index


class Calls(Dataset):
    def __init__(self, function, *arguments, size=256):
        self.function, self.arguments, self.size = function, arguments, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.function(index, *self.arguments)
        return index


class Endless(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[index % 256] for index in range(10**9))


class Divided(IterableDataset):
    """Each worker reads its share of the samples, after `shuffle` if there is one."""

    def __init__(self, samples, shuffle=None):
        self.samples, self.shuffle = samples, shuffle

    def __iter__(self):
        worker = get_worker_info()
        indices = list(range(worker.id, len(self.samples), worker.num_workers))
        if self.shuffle:
            self.shuffle(indices)
        yield from map(self.samples.__getitem__, indices)


def with_the_seed(indices):
    random.shuffle(indices)


def by_entropy(indices):
    random.SystemRandom().shuffle(indices)


def segfault():
    ctypes.string_at(8)


def watch_children(is_over):
    """As a cluster's supervisor does."""

    def watch():
        while True:
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if is_over(child):
                        child.kill()
            time.sleep(0.01)

    threading.Thread(target=watch, daemon=True).start()


def limit_private_memory(mebibytes):
    watch_children(lambda child: child.memory_full_info().uss > mebibytes << 20)


@case("shared-memory", needs="small /dev/shm")
def mapped_frames_fill_dev_shm(work):
    return Native(work, "fill_shared")


@case("shared-memory", needs="small /dev/shm")
def library_exits_when_dev_shm_is_full(work):
    return Native(work, "reserve_shared")


@case("file-descriptors")
def leaked_streams_end_in_a_null_pointer(work):
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    return Native(work, "leak_stream")


@case("file-descriptors")
def library_exits_after_leaking_sockets(work):
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    return Native(work, "leak_socket")


@case("storage", [255])
def shard_cut_short_after_mapping(work):
    with open(work / "shard", "w+b") as file:
        file.truncate(256 * mmap.PAGESIZE)
        shard = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        file.truncate(255 * mmap.PAGESIZE)
    return Calls(lambda index: shard[index * mmap.PAGESIZE])


def read_from(index, path):
    if index == 21:
        os.read(os.open(path, os.O_RDWR), 1)


@case("storage", [21])
def read_never_returns(work):
    os.mkfifo(work / "clip")
    return Calls(read_from, work / "clip")


@case("memory", says="kept in dataset.arguments[0], which cases.py:")
def cache_grows_to_a_supervisors_limit(work):
    limit_private_memory(300)
    return Calls(lambda index, cache: cache.append(np.ones(4 << 20, np.uint8)), [])


class Remembering(Dataset):
    """It keeps every tensor in a dict, beside a list that grows harmlessly and a native cache with a bound."""

    def __init__(self, work):
        self.tensors, self.seen, self.native = {}, [], Native(work, "keep_recent")

    def __len__(self):
        return 1024

    def __getitem__(self, index):
        self.seen.append(str(self.native[index]))
        tensor = torch.ones(1 << 18)
        self.tensors[index] = tensor
        return index


@case("memory", says="kept in dataset.tensors, which cases.py:")
def dict_of_tensors_beside_innocent_growth(work):
    limit_private_memory(300)
    return Remembering(work)


@functools.cache
def tokens_of(index):
    return [f"token {index} {at}" for at in range(10_000)]


@case("memory", says="kept in the cache of tokens_of, which cases.py:")
def cached_function_keeps_small_objects(work):
    limit_private_memory(200)
    return Calls(lambda index: len(tokens_of(index)), size=4096)


@case("memory", library="libfaults.so")
def library_never_unmaps_its_frames(work):
    limit_private_memory(500)  # At 300 MiB, some builds of Python leave no room for memray.
    native = Native(work, "leak_mapping")
    return Calls(lambda index, seen: seen.append(str(native[index])), [], size=1024)


@case("memory", library="libfaults.so")
def native_leak_meets_the_address_limit(work):
    limit = psutil.Process().memory_info().vms + (500 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    return Native(work, "leak_heap", size=1024)


def leak_unchecked(index, fail):
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    if libc.malloc((60 if random.Random(index).random() < 0.1 else 1) << 20) is None:
        fail()


@case("memory")
def unchecked_malloc_meets_the_address_limit(work):
    limit = psutil.Process().memory_info().vms + (600 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    return Calls(leak_unchecked, segfault, size=1024)


@case("memory")
def library_exits_without_a_word_at_the_data_limit(work):
    limit = psutil.Process().memory_info().data + (600 << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    return Calls(leak_unchecked, lambda: os._exit(3), size=1024)


@case("memory")
def copy_on_read_of_a_large_list(work):
    rows = [bytes([index % 256]) * 3000 for index in range(256 * 600)]
    limit_private_memory(160)
    return Calls(lambda index: (sum(map(len, rows[index * 600 : index * 600 + 600])), time.sleep(0.003)))


@case("memory", [37])
def one_image_unpacks_to_too_much(work):
    limit_private_memory(300)
    return Calls(lambda index: index == 37 and [(np.ones(8 << 20, np.uint8), time.sleep(0.01)) for _ in range(200)])


@case("cpu-instruction", needs="x86")
def built_for_xop(work):
    return Native(work, "xop")


@case("cpu-instruction", [30], needs="x86")
def one_code_path_uses_3dnow(work):
    return Native(work, "now3d", [30])


@case("bad-sample", [43])
def null_pointer_on_one_sample(work):
    return Native(work, "null_read", [43])


@case("bad-sample")
def one_record_of_a_stream(work):
    return Divided(Native(work, "null_read", [43]))


def complains_at_first(index):
    if index % 8 == 0:
        print("mlock: Cannot allocate memory; Too many open files; going on", file=sys.stderr, flush=True)
    if index == 43:
        segfault()


@case("bad-sample", [43])
def bad_sample_after_harmless_complaints(work):
    return Calls(complains_at_first)


@case("bad-sample", [43])
def trap_on_one_sample(work):
    return Native(work, "trap", [43])


@case("bad-sample", [43])
def endless_loop_on_one_sample(work):
    return Native(work, "spin", [43])


def pad(samples):
    if sum(5000 if sample in (17, 20, 22) else 10 for sample in samples) > 12000:
        segfault()
    return samples


@case("bad-combination", [17, 20, 22])
def three_long_samples_overflow_collate(work):
    return range(256), {"collate_fn": pad}


@case("bad-combination", [41, 45])
def decoder_fails_on_a_pair_in_one_batch(work):
    return Native(work, "after_damaged", [41, 45])


@case("delayed-corruption", [41], library="libfaults.so", says="wrote past the end")
def heap_overrun_found_by_free(work):
    return Native(work, "overrun", [41])


@case("delayed-corruption", [41])
def buffer_released_while_still_listed(work):
    return Native(work, "free_early", [41])


@case("delayed-corruption", [57])
def function_pointer_overwritten(work):
    return Native(work, "clobber_table", [57])


@case("delayed-corruption", [41], library="libfaults.so", says="wrote past the end")
def overrun_whose_crash_comes_at_random(work):
    return Native(work, "overrun_into_neighbour", [41], size=2048)


@case("delayed-corruption", [41], library="libfaults.so", says="used a freed block")
def block_is_read_after_an_earlier_sample_freed_it(work):
    return Native(work, "read_after_free", [41])


@case("delayed-corruption", [41], library="libfaults.so", says="used a freed block")
def write_after_free_breaks_the_allocators_list(work):
    return Native(work, "write_after_free", [41])


@case("delayed-corruption", library="libfaults.so", says="wrote past the end")
def heap_overrun_in_a_stream(work):
    return Divided(Native(work, "overrun", [41]))


def used(dataset):
    dataset[0]
    return dataset


@case("fork-hazard")
def memory_that_forks_do_not_inherit(work):
    return used(Native(work, "device_buffer"))


@case("fork-hazard")
def thread_pool_lost_in_the_fork(work):
    return used(Native(work, "thread_pool"))


@case("fork-hazard")
def forks_fail_only_now_and_then(work):
    return used(Native(work, "stale_session", size=4096))


@case("fork-hazard")
def fork_hazard_in_a_dataset_that_does_not_pickle(work):
    dataset = used(Native(work, "device_buffer"))
    dataset.guard = threading.Lock()
    return dataset


@case("fork-hazard")
def forks_of_a_stream_fail_only_now_and_then(work):
    return Divided(used(Native(work, "stale_session", size=4096)), with_the_seed)


def with_openmp(index):
    torch.set_num_threads(2)
    torch.ones(1 << 20 if index >= 40 else 8).add_(1)


@case("fork-hazard")
def openmp_deadlocks_on_large_samples_only(work):
    with_openmp(40)
    return Calls(with_openmp)


def with_lock(index, lock):
    with lock:
        if index is None:
            threading.Event().wait()


@case("fork-hazard")
def lock_held_by_a_thread_at_the_fork(work):
    threading.Thread(target=with_lock, args=(None, lock := threading.Lock()), daemon=True).start()
    eventually(lock.locked)
    return Calls(with_lock, lock)


def locks_twice(index):
    with (lock := threading.Lock()), lock if index == 37 else contextlib.nullcontext():
        pass


@case("bad-sample", [37])
def sample_takes_its_own_lock_twice(work):
    return Calls(locks_twice)


CURSOR = 0


class Continued(Endless):
    """It goes on where this process has stopped, so that a clean interpreter reads other records than a fork."""

    def __iter__(self):
        global CURSOR
        while CURSOR := CURSOR + 1:
            yield CURSOR if CURSOR < 40 else self.samples[CURSOR]


@case("fork-hazard")
def stream_that_the_training_process_has_begun(work):
    stream = Continued(used(Native(work, "device_buffer")))
    next(iter(stream))
    return stream


def through_scratch(index, path):
    frames = np.memmap(path, np.uint8, "w+", shape=(1 << 20,))
    for row in frames.reshape(16, -1):
        row[:] = 1
        time.sleep(0.0001)


@case("concurrency")
def workers_truncate_one_scratch_file(work):
    return Calls(through_scratch, work / "scratch", size=4096)


@case("concurrency")
def workers_share_a_files_position(work):
    np.arange(4096, dtype=np.int32).tofile(work / "records")
    file, library = os.open(work / "records", os.O_RDONLY), ctypes.CDLL(work / "libfaults.so")
    return Endless(Calls(lambda index: library.read_record(file, index), size=4096))  # Map-style workers do not.


def through_device(index, work):
    (work / "heartbeat").write_text(str(index))
    device = os.open(work, os.O_RDONLY)
    try:
        fcntl.flock(device, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        segfault()
    time.sleep(0.0005)
    os.close(device)


@case("concurrency")
def workers_clash_over_a_device_and_write_a_heartbeat(work):
    return Calls(through_device, work, size=4096)


def signalled_once(index, number, mark):
    if index == 50 and not mark.exists():
        mark.touch()
        subprocess.run(["sh", "-c", f"kill -{number} {os.getpid()}; sleep 1"])


@case("external-kill")
def sigterm_from_a_script(work):
    return Calls(signalled_once, int(signal.SIGTERM), work / "sent")


@case("external-kill")
def sigkill_from_nobody_knows_where(work):
    return Calls(signalled_once, int(signal.SIGKILL), work / "sent")


@case("external-kill")
def sigsegv_sent_by_another_process(work):
    return Calls(signalled_once, int(signal.SIGSEGV), work / "sent")


@case("flaky")
def one_sample_in_100_by_entropy(work):
    return Native(work, "by_chance", size=4096)


def random_crop(index):
    if random.random() < 0.01:
        segfault()


def overrun_and_chance(index, overrunning, by_chance):
    overrunning[index], by_chance[index]


@case("flaky")
def crashes_by_chance_beside_an_unrelated_overrun(work):
    natives = Native(work, "overrun_of_spare_block", [0, 8]), Native(work, "by_chance")
    return Calls(overrun_and_chance, *natives, size=4096)


@case("flaky")
def one_seeded_draw_in_100(work):
    return Calls(random_crop, size=4096)


@case("flaky")
def one_item_in_100_of_a_stream(work):
    return Endless(Native(work, "by_chance"))


@case("flaky")
def one_item_in_100_of_a_shuffled_stream(work):
    return Divided(Native(work, "by_chance", size=4096), with_the_seed)


@case("flaky")
def one_seeded_draw_in_100_of_a_stream(work):
    return Divided(Calls(random_crop, size=4096))


@case("flaky")
def crashes_by_chance_far_below_an_address_limit(work):
    limit = psutil.Process().memory_info().vms + (1000 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    return Native(work, "by_chance", size=4096)


# These have none of the causes, and look as if they had.


@case("unknown", [21])
def sample_is_only_slow(work):
    return Calls(lambda index: index == 21 and time.sleep(3))


@case("unknown")
def counter_wraps_in_every_process(work):
    return Native(work, "wrap_around")


@case("unknown")
def always_fails_and_does_not_pickle(work):
    dataset = Native(work, "always")
    dataset.guard = threading.Lock()
    return dataset


def crashes_once(index, mark):
    if index == 50 and not mark.exists():
        mark.touch()
        segfault()


@case("unknown")
def crashes_once_and_never_again(work):
    return Calls(crashes_once, work / "done")


@case("unknown")
def crashes_once_after_an_unrelated_overrun(work):
    native = Native(work, "harmless_overrun", [33])
    return Calls(native_then_once, native, work / "done")


def native_then_once(index, native, mark):
    native[index]
    crashes_once(index, mark)


@case("unknown")
def one_record_of_a_shuffled_stream(work):
    return Divided(Native(work, "null_read", [43]), with_the_seed)


@case("unknown")
def one_record_of_a_stream_shuffled_by_entropy(work):
    return Divided(Native(work, "null_read", [43]), by_entropy)


@case("unknown")
def counter_wraps_in_every_worker_of_a_stream(work):
    return Divided(Native(work, "wrap_around", size=4096))


class InHashOrder(Endless):
    def __iter__(self):
        for shard in {f"shard-{number}" for number in range(1000)}:
            yield from (self.samples[-1 if shard == self.bad and at == 20 else at] and shard for at in range(1, 10**6))


@case("unknown")
def one_record_of_a_stream_in_the_order_of_a_set(work):
    stream = InHashOrder(Native(work, "null_read", [-1]))
    stream.bad = next(iter({f"shard-{number}" for number in range(1000)}))
    return stream


def with_backend(index):
    if BACKEND == "native" and index == 37:
        segfault()


@case("unknown")
def stream_fails_only_with_a_setting_made_at_run_time(work):
    global BACKEND
    BACKEND = "native"
    return Endless(Calls(with_backend))


def main(name, work):
    built = CASES[name]["build"](work)
    dataset, options = built if isinstance(built, tuple) else (built, {})
    verdicts = []
    policy = rollcage.Policy(
        investigate="always",
        on_bad_sample="replace",
        max_retries=0,
        hang_timeout=2,
        max_worker_memory=None,  # Otherwise a worker that grows would be replaced before it failed.
        on_incident=lambda incident: verdicts.append(incident.verdict),
    )
    with contextlib.suppress(rollcage.WorkerError):
        for _ in rollcage.DataLoader(dataset, 8, num_workers=2, policy=policy, **options):
            if verdicts:
                break
    fields = (
        "cause",
        "culprits",
        "confidence",
        "summary",
        "evidence",
        "fix",
        "fix_confirmed",
        "script",
        "library",
        "stack",
    )
    print(json.dumps({name: getattr(verdicts[0], name) for name in fields}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
