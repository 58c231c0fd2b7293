"""Compares a library's loader with and without rollcage, in one program so that the library is imported once."""

import itertools
import multiprocessing
import os
import pickle
import tempfile
import traceback
from pathlib import Path

import torch
from torch.utils.data import get_worker_info

import rollcage
from tests.datasets import sigkill
from tests.support import frozen, seed_everything

ARMED = Path("armed")
QUICK = rollcage.Policy(investigate="never")


def die_if_armed():
    if get_worker_info() is not None and ARMED.exists():
        try:
            ARMED.unlink()
        except FileNotFoundError:
            return
        sigkill()


def with_rollcage(function, policy=QUICK):
    """Return what the function gives in a fork that has called `install()`. This process stays without rollcage."""

    def call(path):
        rollcage.install(policy)
        path.write_bytes(pickle.dumps(function()))

    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("fork").Process(target=call, args=(path := Path(folder, "result"),))
        process.start()
        process.join()
        assert process.exitcode == 0
        return pickle.loads(path.read_bytes())


def first_fields(samples):
    return torch.tensor([sample[0] for sample in samples])


def two_epochs(loader):
    return [[frozen(batch) for batch in loader] for _ in range(2)]


def transcript(build, steps):
    """Return two epochs, and pickled states from before them, after these steps of each, and after each."""
    seed_everything(0)
    loader = build()
    batches, states = [], [pickle.dumps(loader.state_dict())]
    for _ in range(2):
        for step, batch in enumerate(loader, 1):
            batches.append(frozen(batch))
            states += [pickle.dumps(loader.state_dict())] if step in steps else []
        states.append(pickle.dumps(loader.state_dict()))
    return batches, states


def resumed(build, state):
    """Return the two epochs that follow from the state."""
    seed_everything(1)
    (loader := build()).load_state_dict(pickle.loads(state))
    return two_epochs(loader)


def compare_resumes(build, steps, comparable=frozen):
    """Check that a loader gives the same batches and states through deaths, and that states load both ways."""
    batches, states = transcript(build, steps)
    expected = [resumed(build, state) for state in states]

    def protected():
        ARMED.touch()
        result = transcript(build, steps)
        assert len(rollcage.incidents()) == 1
        rests = []
        for number, state in enumerate(states):
            ARMED.touch() if number % 3 == 1 else None
            rests.append(resumed(build, state))
            assert not ARMED.exists()
        return *result, rests

    our_batches, our_states, rests = with_rollcage(protected)
    assert our_batches == batches
    for number, (theirs, ours) in enumerate(zip(states, our_states, strict=True)):
        assert comparable(pickle.loads(ours)) == comparable(pickle.loads(theirs)), f"state {number} differs"
        assert rests[number] == expected[number], f"state {number} resumes differently with rollcage"
        assert resumed(build, ours) == expected[number], f"our state {number} resumes differently"


def error_of(loader):
    """Return the rows that a loader gives, and the WorkerError that then ends its epoch."""
    rows = []
    try:
        rows.extend(itertools.chain.from_iterable(batch.tolist() for batch in loader))
    except rollcage.WorkerError as error:
        return rows, error
    raise AssertionError("The epoch has ended without an error.")


def run_cases(cases, names):
    """Run each case in a folder of its own, and print whether it has held."""
    top = os.getcwd()
    for name in names:
        os.chdir(tempfile.mkdtemp(dir=top))
        os.environ["ROLLCAGE_DIR"] = os.path.abspath("store")
        function, *arguments = name.split(":")
        try:
            cases[function](*arguments)
        except Exception:
            traceback.print_exc()
        else:
            print("held", name, flush=True)
