"""Two loaders at once. Where the job is about to be killed, one worker is stuck holding the GIL."""

import functools
import multiprocessing
import sys

import rollcage
from tests.datasets import Augmented, Images, hang_holding_the_gil


def announce_and_hang(pipe):
    pipe.send("stuck")
    hang_holding_the_gil()


if __name__ == "__main__":
    method, end = sys.argv[1:]
    multiprocessing.set_start_method(method)
    multiprocessing.set_forkserver_preload(["rollcage.supervisor.spawn_launcher"])
    ours, theirs = multiprocessing.Pipe()
    dataset = Augmented(100, [2] if end == "sigkill" else [], functools.partial(announce_and_hang, theirs))
    first = iter(rollcage.DataLoader(dataset, num_workers=2))
    second = iter(rollcage.DataLoader(Images(100), num_workers=2, persistent_workers=True))
    kept = [next(batches) for batches in (first, first, second, second)]
    if end == "sigkill":
        ours.recv()
    print("ready", flush=True)
    sys.stdin.read()
    while end != "exit":
        ours.poll(0.1)
