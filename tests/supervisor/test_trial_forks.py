"""Where workers are spawned, trials are forks and replacements are started early, and neither changes any result."""

import contextlib
import multiprocessing
import os
import pickle
import signal

import pytest
import torch

import rollcage
from rollcage import DataLoader, Policy
from rollcage.records.protocol import Trial, WorkerConfig
from rollcage.supervisor.hangs import HangLimits
from rollcage.supervisor.pool import Pool
from rollcage.supervisor.spares import Spares
from rollcage.supervisor.trials import run_trials
from tests.marks import thorough
from tests.supervisor import spawned
from tests.supervisor.spawned import Noted
from tests.support import eventually, is_gone

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("no_snapshots", "no_pauses")]


def load(dataset, method="forkserver"):
    torch.manual_seed(0)
    policy = Policy(on_bad_sample="skip", max_bad_samples=8, investigate="never")
    loader = DataLoader(dataset, 4, num_workers=2, multiprocessing_context=method, collate_fn=list, policy=policy)
    return list(loader), sorted(loader.bad_samples)


@contextlib.contextmanager
def pool_of(dataset):
    config = WorkerConfig(
        dataset=dataset, collate_fn=list, worker_init_fn=None, iterable=False, batched=False, num_workers=2
    )
    with contextlib.closing(Pool(config, multiprocessing.get_context("forkserver"), False, HangLimits(), [])) as pool:
        yield pool


def failure_of(pool, index, **options):
    return run_trials(pool, [Trial.of(pickle.dumps(index))], None, **options)[0].failure


@pytest.mark.parametrize("method", ["forkserver", thorough("spawn")])
def test_a_spawned_trial_confirms_the_first_sample_with_a_stack_and_forks_do_the_rest(method, tmp_path):
    dataset = Noted(tmp_path, bad=[9, 25])
    assert load(dataset, method)[1] == [9, 25]
    assert (dataset.spawned_loads(9), dataset.spawned_loads(25)) == (2, 1)
    assert len({(seen, name) for _, seen, name in dataset.loads_of(9)}) == 1
    assert dataset.loads_of(9)[0][1] == method


def test_a_spare_makes_the_batches_of_whichever_worker_it_replaces(tmp_path, monkeypatch):
    monkeypatch.setattr(Spares, "_names_matter", False)
    (tmp_path / "forked").mkdir()
    expected, _ = load(Noted(tmp_path / "forked", bad=[9, 21]), "fork")
    batches, _ = load(dataset := Noted(tmp_path, bad=[9, 21]))
    assert [[sample[:2] for sample in batch] for batch in batches] == [[one[:2] for one in batch] for batch in expected]
    names = [batch[0][2] for batch in batches]
    assert names == names[:2] * 4
    assert names[0] != names[1]
    assert all(dataset.spawned_loads(index) for index in range(26, 32))


def test_a_sample_that_only_fails_in_forks_is_not_blamed(tmp_path):
    batches, blamed = load(Noted(tmp_path, bad=[1], bad_in_forks=[25]))
    assert (sum(map(len, batches)), blamed, len(rollcage.incidents())) == (31, [1], 2)


def test_an_exception_that_only_forks_raise_is_not_reported_by_a_survey(tmp_path):
    with pool_of(Noted(tmp_path)) as pool:
        (outcome,) = run_trials(pool, [Trial.of(pickle.dumps(-1), passes_exceptions=True)], None)
    assert (outcome.raised, outcome.failure) == ([], None)


def test_a_sample_that_only_loads_in_forks_is_blamed(tmp_path):
    assert load(Noted(tmp_path, bad_if_spawned=[9]))[1] == [9]


@pytest.mark.parametrize(
    "opens",
    [
        spawned.a_thread,
        spawned.a_native_thread,
        spawned.a_connection,
        spawned.a_file_for_writing,
        spawned.shared_memory,
    ],
)
def test_nothing_is_forked_from_a_process_that_has_what_forks_would_lose_or_share(opens, tmp_path):
    with pool_of(dataset := Noted(tmp_path, opens=opens)) as pool:
        assert failure_of(pool, 0) is None
    assert dataset.spawned_loads(0) == 1


def test_what_the_training_process_shares_on_purpose_is_no_obstacle(tmp_path):
    context, dataset = multiprocessing.get_context("forkserver"), Noted(tmp_path, opens=spawned.a_file_for_reading)
    dataset.shared = context.Lock(), context.SimpleQueue(), context.Value("i"), torch.zeros(4).share_memory_()
    with pool_of(dataset) as pool:
        assert failure_of(pool, 0) is failure_of(pool, 1, may_fork=False) is None
    assert (dataset.spawned_loads(0), dataset.spawned_loads(1)) == (0, 1)


def test_the_death_of_the_template_or_of_a_spare_fails_no_trial(tmp_path):
    with pool_of(Noted(tmp_path)) as pool:
        failure_of(pool, 0)
        pids = [pool.trial_forks._pid, *(spare.pid for spare in pool._launcher._waiting)]
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        assert eventually(lambda: all(map(is_gone, pids)))
        assert failure_of(pool, 0) is None


def test_a_healthy_job_starts_only_its_workers(tmp_path):
    batches = iter(DataLoader(Noted(tmp_path), 4, num_workers=2, multiprocessing_context="forkserver"))
    next(batches)
    assert len(batches._dispatcher._pool._launcher._spawner._children) == 2
