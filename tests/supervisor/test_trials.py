import multiprocessing
import pickle

import pytest
from torch.utils.data import default_collate

from rollcage.records.protocol import TaskRun, Trial, WorkerConfig
from rollcage.supervisor.hangs import HangLimits
from rollcage.supervisor.pool import Pool
from rollcage.supervisor.trials import run_trials

pytestmark = pytest.mark.processes


def test_the_imports_of_a_clean_interpreter_do_not_count_as_a_hang():
    settings = {"iterable": False, "batched": True, "drop_last": False, "num_workers": 1, "prefetch_factor": 2}
    rest = {"worker_init_fn": None, "base_seed": 0, "shared_seed": None, "skip_exceptions": ()}
    config = WorkerConfig(dataset=[1, 2], collate_fn=default_collate, **settings, **rest)
    pool = Pool(config, multiprocessing.get_context("fork"), False, HangLimits(), [])
    try:
        (outcome,) = run_trials(
            pool, [Trial(task_runs=(TaskRun((pickle.dumps([0]),)),), start_mode="clean", hang_seconds=0.6)], None
        )
    finally:
        pool.close()
    assert (outcome.failure, outcome.set_up_errors, outcome.begun) == (None, [], 1)
