"""Runs one case twice: undisturbed with torch's loader, and with its events with rollcage's."""

import contextlib
import itertools
import os
import signal
import tempfile
from collections import Counter
from pathlib import Path

import torch
from torch.utils.data import default_collate

import rollcage
from tests.datasets import draws
from tests.equivalence.data import KINDS, MAPS, Samples
from tests.equivalence.habits import HABITS
from tests.support import frozen, generator_states, processes_of, reloaded, seed_everything


def unchanged(samples):
    return samples


def collate_or_leave(samples):
    """Only the batch with key 0 may fail, as a stream's replay cannot tell one exception from another."""
    try:
        return default_collate(samples)
    except (TypeError, ValueError, RuntimeError, NotImplementedError):
        if any(sample[0] == 0 for sample in samples):
            raise
        return samples


class Loop:
    def __init__(self, case, kind, folder, events):
        self.case, self.kind, self.folder, self.events = case, kind, folder, events
        self.is_reference = kind is torch.utils.data.DataLoader
        self.steps, self.habits = itertools.count(), itertools.cycle(case.habits)
        self.seen, self.kept, self.iterators, self.counts = [], [], [], Counter()

    def build(self):
        case = self.case
        collate = default_collate if case.kind in MAPS else collate_or_leave
        collate = collate if case.collate == "default" and case.options["batch_size"] else unchanged
        samples = Samples(case.plan, case.generators, self.folder, collate)
        dataset, seed = KINDS[case.kind](samples, case.size), case.options["generator"]
        dataset.is_reference = self.is_reference
        options = case.options | {"generator": None if seed is None else torch.Generator().manual_seed(seed)}
        options |= {} if self.is_reference else {"policy": rollcage.Policy(investigate="never")}
        self.loader = self.kind(dataset, collate_fn=samples.collate, worker_init_fn=samples.set_up, **options)

    def run(self):
        seed_everything(self.case.seed)
        self.build()
        try:
            for most, count in self.case.epochs:
                self.disturb(in_epoch=False)
                self.iterators = [iter(self.loader) for _ in range(count)]
                self.take(most)
                self.seen.append(("generators", generator_states()))
        finally:
            self.seen += [("kept", report()) for report in self.kept]
            self.loader = self.iterators = self.kept = None
        return self.seen

    def take(self, most):
        running = list(range(len(self.iterators)))
        for _ in range(most):
            for which in list(running):
                self.disturb(in_epoch=True)
                try:
                    batch = next(self.iterators[which])
                except StopIteration:
                    running.remove(which)
                    self.seen.append(("end", which))
                except Exception as error:
                    self.seen.append(("error", type(error), isinstance(error, rollcage.WorkerError) and str(error)))
                else:
                    self.seen.append(("batch", frozen(batch), frozen(draws())))
                    self.kept.append(HABITS[next(self.habits)](batch))
                    self.counts["batches"] += 1

    def disturb(self, in_epoch):
        was_cut_short = not in_epoch and bool(self.iterators) and self.seen[-2:-1] != [("end", 0)]
        # Without workers, a stream's state from before the first batch of an epoch is refused.
        is_refused = in_epoch and self.is_unbegun and self.case.kind not in MAPS and not self.loader.num_workers
        self.is_unbegun = not in_epoch
        event = self.events.get(next(self.steps), "nothing")
        if event == "nothing":
            return
        if event == "resume":
            # After a `break` the state would go on with that epoch, which the undisturbed loop leaves.
            if not was_cut_short and not is_refused:
                self.resume(in_epoch)
        elif event.startswith("kill"):
            processes = [process for one in self.iterators for process in processes_of(one) if process]
            for worker in processes[: 1 if event == "kill a worker" else None]:
                with contextlib.suppress(ProcessLookupError):
                    if worker.pid and not worker.failure:
                        os.kill(worker.pid, signal.SIGKILL)
        else:
            (self.folder / event).touch()

    def resume(self, in_epoch):
        state = reloaded(self.loader.state_dict())
        self.iterators = []
        seed_everything(1234)
        self.build()
        self.loader.load_state_dict(state)
        self.iterators = [iter(self.loader)] if in_epoch else []
        self.counts["resumes"] += 1


def compare(case):
    """Raises AssertionError at the first difference. Returns how many batches, deaths and resumes there were."""
    known = len(rollcage.incidents())
    # torch's workers may outlive their loop, and must not find the files that order a death.
    with tempfile.TemporaryDirectory() as calm, tempfile.TemporaryDirectory() as folder:
        reference = Loop(case, torch.utils.data.DataLoader, Path(calm), {})
        expected, steps = reference.run(), next(reference.steps)
        events = {step % steps: event for step, event in case.events.items()}
        loop = Loop(case, rollcage.StatefulDataLoader if case.stateful else rollcage.DataLoader, Path(folder), events)
        found = loop.run()
    for step, (theirs, ours) in enumerate(itertools.zip_longest(expected, found)):
        if theirs != ours:
            raise AssertionError(f"At step {step}, torch gave\n  {theirs!r:.600}\nand rollcage gave\n  {ours!r:.600}")
    return loop.counts + Counter(cases=1, deaths=len(rollcage.incidents()) - known)
