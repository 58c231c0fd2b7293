"""A resumed job sees what an undisturbed one does, to the end of its last epoch."""

import os
import pickle
from pathlib import Path

import pytest
import torch

import rollcage
from tests.datasets import Augmented, Passing, segfault, sigkill, unreadable
from tests.loader.resume.cases import DATA, MODES, Counted, Noted, Unrepeatable, build, seeded, train
from tests.support import frozen, keys_in, run_program, seed_everything

NEED_WORKERS = {"blamed", "stream-death", "counting-stream"}
WITH_WORKERS = {
    "two": "shuffled torchdata-distributed incomplete-state datapipe stream-death",
    "persistent": "distributed counting-stream skips-once skipped blamed",
}
CASES = [f"{data}:none" for data in DATA if data not in NEED_WORKERS]
CASES += [f"{data}:{mode}" for mode, names in WITH_WORKERS.items() for data in names.split()]
SAMPLE = Path(__file__).parents[2] / "samples" / "loader-states-v1.pt"


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    for hashing, action in enumerate(["save", "resume"], 1):
        variables = {**os.environ, "PYTHONHASHSEED": str(hashing), "ROLLCAGE_DIR": str(folder / "store")}
        job = run_program("resumable.py", action, folder, *CASES, env=variables)
        assert job.returncode == 0, job.stderr
    return folder


@pytest.mark.processes
@pytest.mark.parametrize("case", CASES)
def test_a_new_process_gets_the_batches_that_would_have_come(jobs, case):
    whole, resumed = (pickle.loads((jobs / case / f"{action}.pickle").read_bytes()) for action in ("save", "resume"))
    assert (type(whole), type(resumed)) == (list, dict), (whole, resumed)
    assert len(resumed) >= 3
    assert [stop for stop, seen in resumed.items() if seen != whole[stop[1] :]] == []


@pytest.mark.processes
@pytest.mark.parametrize("case", ["shuffled:none", "lazy-sampler:two", "stateful-stream:persistent"])
def test_taking_states_leaves_the_batches_as_torch_gives_them(case):
    seed_everything(0)
    expected = train(build(torch.utils.data.DataLoader, case, None))
    seed_everything(0)
    loader = build(rollcage.StatefulDataLoader, case, None)
    assert train(loader, checkpoint=lambda *_: loader.state_dict()) == expected


def interrupted(loader, batches):
    """The state after some batches, and what came after it."""
    iterator = iter(loader)
    for _ in range(batches):
        next(iterator)
    return loader.state_dict(), [frozen(batch) for batch in iterator]


def resumed(loader, state):
    seed_everything(99)
    loader.load_state_dict(state)
    return [frozen(batch) for batch in loader]


@pytest.mark.processes
@pytest.mark.parametrize("case", ["shuffled:none", "stateful-stream:two", "stateful-dataset:persistent"])
def test_a_job_that_is_resumed_after_every_batch_misses_nothing(case):
    seed_everything(0)
    expected = [frozen(batch) for batch in build(rollcage.DataLoader, case, None)]
    seed_everything(0)
    state, found = build(rollcage.StatefulDataLoader, case, None).state_dict(), []
    for _ in expected:
        seed_everything(99)
        loader = build(rollcage.StatefulDataLoader, case, None)
        loader.load_state_dict(state)
        found.append(frozen(next(iter(loader))))
        state = loader.state_dict()
    assert (found, resumed(loader, state)) == (expected, [])


@pytest.mark.processes
@pytest.mark.parametrize("workers", [0, 2])
def test_samples_already_seen_are_not_loaded_again(workers, tmp_path):
    def make(log):
        return rollcage.StatefulDataLoader(Noted(30, tmp_path / log), 3, num_workers=workers)

    state, rest = interrupted(make("first"), 6)
    assert resumed(make("second"), state) == rest
    assert sorted(map(int, (tmp_path / "second").read_text().split())) == list(range(18, 30))


@pytest.mark.processes
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_with_a_state_redoes_only_the_batches_that_check_it(workers, tmp_path):
    def make(log):
        return rollcage.StatefulDataLoader(Counted(Noted(30, tmp_path / log)), 3, num_workers=workers)

    state, rest = interrupted(make("first"), 6)
    assert resumed(make("second"), state) == rest
    assert list(map(int, (tmp_path / "second").read_text().split())) == list(range(9, 30))


@pytest.mark.processes
@pytest.mark.parametrize("workers", [0, 2])
def test_a_samplers_iterator_is_given_its_state(workers):
    def make():
        return rollcage.StatefulDataLoader(Augmented(40), 3, sampler=Unrepeatable(), num_workers=workers)

    state, rest = interrupted(make(), 3)
    assert resumed(make(), state) == rest


class WaitsAtZero(Augmented):
    def __init__(self, gate):
        super().__init__(24)
        self.gate = gate

    def __getitem__(self, index):
        if index == 0:
            self.gate.wait()
        return super().__getitem__(index)


@pytest.mark.processes
def test_out_of_order_each_sample_still_comes_once_and_an_overtaken_one_with_its_draws():
    gate = torch.multiprocessing.Event()

    def make():
        return rollcage.StatefulDataLoader(WaitsAtZero(gate), 2, num_workers=2, in_order=False)

    iterator = iter(loader := make())
    early = [key for _ in range(5) for key in next(iterator)[0].tolist()]
    state = loader.state_dict()
    gate.set()
    rest = {tuple(keys.tolist()): frozen(values) for keys, values in iterator}
    (other := make()).load_state_dict(state)
    late = [(tuple(keys.tolist()), frozen(values)) for keys, values in other]
    assert 0 not in early
    assert sorted(early + [key for keys, _ in late for key in keys]) == list(range(24))
    assert dict(late)[0, 1] == rest[0, 1]


@pytest.mark.processes
@pytest.mark.parametrize("stream", [False, True])
def test_a_worker_that_dies_after_the_resume_is_replaced_exactly(stream, tmp_path):
    def make(*bad):
        samples = Augmented(30, bad, Passing(sigkill, tmp_path))
        return rollcage.StatefulDataLoader(Counted(samples) if stream else samples, 3, num_workers=2)

    state, rest = interrupted(make(), 4)
    assert resumed(loader := make(12), state) == rest
    assert loader.statistics().restarts == 1


@pytest.mark.processes
def test_a_blamed_sample_kills_no_worker_after_the_resume():
    def make():
        policy = rollcage.Policy(on_bad_sample="replace")
        sampler = [*range(12), *range(12), *range(12)]
        return rollcage.StatefulDataLoader(
            Augmented(12, [1], segfault), 2, sampler=sampler, num_workers=1, policy=policy
        )

    state, rest = interrupted(make(), 5)
    assert resumed(loader := make(), state) == rest
    assert (loader.bad_samples, loader.statistics().restarts, loader.statistics().samples_left_out) == ([1], 0, 2)


@pytest.mark.processes
@pytest.mark.parametrize("workers", [0, 1])
def test_the_epochs_budget_of_bad_samples_is_not_renewed(workers):
    def make():
        policy = rollcage.Policy(on_bad_sample="skip", max_bad_samples=1, skip_exceptions=OSError)
        return rollcage.StatefulDataLoader(Augmented(20, [1, 18], unreadable), 2, num_workers=workers, policy=policy)

    next(iter(loader := make()))
    with pytest.raises(rollcage.WorkerError, match="more bad samples than the 1 allowed"):
        resumed(make(), loader.state_dict())


@pytest.mark.processes
@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_taken_after_a_bad_sample_stopped_the_job_begins_with_that_batch(workers):
    def make(*bad):
        policy = rollcage.Policy(on_bad_sample="raise", skip_exceptions=OSError)
        return rollcage.StatefulDataLoader(Augmented(20, bad, unreadable), 2, num_workers=workers, policy=policy)

    seed_everything(0)
    expected = [frozen(batch) for batch in make()]
    seed_everything(0)
    with pytest.raises(rollcage.WorkerError):
        list(loader := make(9))
    assert resumed(make(), loader.state_dict()) == expected[4:]


def test_a_state_taken_in_the_middle_of_next_is_that_of_before_it():
    states = []

    def make(fault):
        return rollcage.StatefulDataLoader(Augmented(12, [7], fault), 3, shuffle=False)

    loader = make(lambda: states.append(loader.state_dict()))
    expected = [frozen(batch) for batch in loader]
    assert resumed(make(lambda: None), states[0]) == expected[2:]


def test_an_epoch_set_before_loading_is_kept():
    seed_everything(0)
    list(loader := build(rollcage.StatefulDataLoader, "distributed:none", None))
    state, other = loader.state_dict(), build(rollcage.StatefulDataLoader, "distributed:none", None)
    loader.sampler.set_epoch(1)
    other.sampler.set_epoch(1)
    other.load_state_dict(state)
    assert keys_in(other) == keys_in(loader)


@pytest.mark.processes
def test_a_loader_can_go_back_to_its_own_earlier_state():
    loader = rollcage.StatefulDataLoader(Augmented(20), 3, shuffle=True, generator=seeded(), **MODES["persistent"])
    state, rest = interrupted(loader, 2)
    following = [frozen(batch) for batch in loader]
    assert (resumed(loader, state), [frozen(batch) for batch in loader]) == (rest, following)


@pytest.mark.processes
def test_workers_that_are_not_forked_resume_too():
    def make():
        return rollcage.StatefulDataLoader(
            Counted(Augmented(12)), 3, num_workers=1, multiprocessing_context="forkserver"
        )

    state, rest = interrupted(make(), 2)
    assert resumed(make(), state) == rest


@pytest.mark.processes
@pytest.mark.parametrize("case", ["blamed:two", "stateful-stream:persistent", "torchdata-distributed:none"])
def test_the_saved_sample_of_format_1_still_resumes(case):
    name_when_saved = {"blamed:two": "convicted:two"}.get(case, case)
    sample = torch.load(SAMPLE, weights_only=True)[name_when_saved]
    loader = build(rollcage.StatefulDataLoader, case, None)
    loader.load_state_dict(sample["state"])
    batches = list(loader)
    assert [batch[0].tolist() for batch in batches] == sample["keys"]
    torch.testing.assert_close([batch[1] for batch in batches], sample["values"])
