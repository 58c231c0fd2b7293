"""The training process: job.py ROUND FOLDER, or job.py ROUND --torch EPOCHS for the undisturbed run.

It tells what happens in lines of JSON. With rollcage it runs until FOLDER holds the file "stop".
"""

import contextlib
import gc
import itertools
import json
import logging
import multiprocessing
import os
import random
import re
import sys
import threading
import time
import traceback
import warnings
import zlib
from collections import deque
from pathlib import Path

import msgspec
import torch

import rollcage
from tests.soak import data, family, traps
from tests.soak.plan import Round
from tests.support import frozen, processes_of

_KEPT = 3
"""A batch is read this many steps late, so that its memory has to outlast its worker."""


def tell(*event):
    os.write(1, f"{json.dumps(event)}\n".encode())


def tell_of(incident):
    verdict = incident.verdict and [incident.verdict.cause, incident.verdict.confidence]
    tell("death", incident.signal or incident.kind, incident.stage, verdict)


class Complaints(logging.Handler):
    def emit(self, record):
        if (text := record.getMessage()).startswith("rollcage: could not"):
            tell("complaint", text)


def anonymous_kibibytes(pid):
    return int(re.search(r"RssAnon:\s*(\d+)|$", Path(f"/proc/{pid}/status").read_text())[1] or 0)


def template_resource_use():
    """The largest, as there may be a spare or not."""
    held = [(0, 0)]
    for template in family.in_role(os.getpid(), "template"):
        with contextlib.suppress(OSError):
            held.append((anonymous_kibibytes(template.pid), len(family.descriptors(template.pid))))
    return dict(zip(["template's KiB", "template's descriptors"], map(max, zip(*held, strict=True)), strict=True))


def resource_use():
    return {
        "KiB": anonymous_kibibytes("self"),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "mappings": Path("/proc/self/maps").read_text().count("memfd:rollcage"),
        "threads": sum(thread.name.startswith("rollcage") for thread in threading.enumerate()),
    }


class Consumer:
    def __init__(self, number, plan, folder):
        self.number, self.folder = number, folder
        dataset = data.KINDS[plan.datasets[number]](folder)
        self.samples = getattr(dataset, "samples", dataset)
        options = {
            "batch_size": 4,
            "shuffle": dataset is self.samples,
            "num_workers": 2,
            "persistent_workers": plan.persistent,
            "worker_init_fn": self.samples.init,
            "collate_fn": self.samples.collate if plan.seed % 2 else None,
            "generator": torch.Generator().manual_seed(plan.seed + number),
        }
        self.plan, self.workers = plan, 2
        if folder is None and plan.scales:  # torch cannot seed each batch, so a loader without workers stands for it.
            options |= {"num_workers": 0, "persistent_workers": False}
            self.loader = rollcage.DataLoader(dataset, policy=rollcage.Policy(seeding="batch"), **options)
        elif folder is None:  # torch's batches are the same under every start method, and this one is quickest.
            self.loader = torch.utils.data.DataLoader(dataset, multiprocessing_context="fork", **options)
        else:
            scaling = {"max_workers": 12} if plan.scales else {}
            policy = rollcage.Policy(max_retries=20, investigate=plan.investigate, on_incident=tell_of, **scaling)
            self.loader = rollcage.DataLoader(dataset, multiprocessing_context=plan.method, policy=policy, **options)

    def steps(self, epoch):
        self.samples.epoch = 0 if self.plan.persistent and not self.loader.num_workers else epoch
        self.boundary("before iter")
        batches, kept = iter(self.loader), deque()
        if self.loader.num_workers:
            self.samples.epoch = -1  # The training process moves on, and no worker may see that.
        self.boundary("after iter")
        for number, batch in enumerate(batches):
            kept.append(batch)
            if len(kept) > _KEPT:
                self.use(kept.popleft(), epoch)
            if self.plan.scales and self.folder:
                self.change_pace(len(processes_of(batches)))
            if number >= len(self.samples) // 4 - 4:
                self.boundary("last batches")
            yield
        while kept:
            self.use(kept.popleft(), epoch)

    def change_pace(self, workers):
        """Be slow from when workers have been added until some have been removed."""
        if workers != self.workers:
            tell("scaled", workers - self.workers)
            self.workers = workers
        if workers > 4:
            time.sleep(0.03)

    def use(self, batch, epoch):
        tell("batch", self.number, epoch, zlib.crc32(bits_of(batch)))
        if self.folder:
            time.sleep(0.004)
        while self.folder and Path(self.folder, "linger").exists():
            time.sleep(0.02)

    def boundary(self, place):
        if self.folder and (trap := traps.claim(self.folder, place)):
            workers = family.in_role(os.getpid(), "worker")
            for worker in random.Random(trap["seed"]).sample(workers, min(len(workers), trap["count"])):
                family.send(worker, trap["signal"])


def bits_of(batch):
    """Bytes that are equal for two batches only if their types, shapes and bits are."""
    parts = [part for name, value in frozen(batch)[1] for part in (name, *value)]
    return b"".join(part if isinstance(part, bytes) else repr(part).encode() for part in parts)


def run_epoch(consumers, epoch, threads):
    steps = [consumer.steps(epoch) for consumer in consumers]
    if not threads:
        list(itertools.zip_longest(*steps))
        return
    errors = []

    def run(own):
        try:
            list(own)
        except BaseException as error:
            errors.append(error)

    runners = []
    while len(runners) < len(steps):
        try:
            (runner := threading.Thread(target=run, args=(steps[len(runners)],), daemon=True)).start()
            runners.append(runner)
        except RuntimeError:  # While forks fail, so do the job's own threads.
            time.sleep(0.05)
    for runner in runners:
        runner.join()
    if errors:
        raise errors[0]


def train(plan, folder):
    if plan.method != "fork":  # What multiprocessing then keeps for good is no leak.
        multiprocessing.set_forkserver_preload(
            ["tests.soak.data", "tests.support", "rollcage.supervisor.spawn_launcher"]
        )
        (first := multiprocessing.get_context(plan.method).Process()).start()
        first.join()
        first.close()
    logging.getLogger("rollcage").handlers += [Complaints(), logging.StreamHandler()]
    tell("at rest", resource_use())
    consumers = [Consumer(number, plan, folder) for number in range(len(plan.datasets))]
    for epoch in itertools.count():
        run_epoch(consumers, epoch, plan.threads)
        tell("epoch", resource_use() | (template_resource_use() if plan.persistent and plan.method == "fork" else {}))
        if Path(folder, "stop").exists():
            break
    del consumers
    gc.collect()
    tell("at rest", resource_use())


def main(plan, folder, epochs=None):
    warnings.simplefilter("ignore")
    plan = msgspec.json.decode(plan, type=Round)
    if epochs is None:
        train(plan, folder)
        return
    consumers = [Consumer(number, plan, None) for number in range(len(plan.datasets))]
    for epoch in range(int(epochs)):
        run_epoch(consumers, epoch, threads=False)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except BaseException:
        tell("error", traceback.format_exc())  # Standard error may be on the full disk.
        sys.exit(1)
