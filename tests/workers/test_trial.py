import multiprocessing
import pickle

from torch.utils.data import default_collate

from rollcage.workers.hangs import HangLimits
from rollcage.workers.pool import Pool
from rollcage.workers.protocol import Leg, Recipe, Trial
from rollcage.workers.trial import run_trials


def test_the_imports_of_a_clean_interpreter_do_not_count_as_a_hang():
    settings = {"iterable": False, "batched": True, "drop_last": False, "num_workers": 1, "prefetch_factor": 2}
    rest = {"worker_init_fn": None, "base_seed": 0, "shared_seed": None, "skip_exceptions": ()}
    recipe = Recipe(dataset=[1, 2], collate_fn=default_collate, **settings, **rest)
    pool = Pool(recipe, multiprocessing.get_context("fork"), False, HangLimits(), [])
    try:
        (outcome,) = run_trials(pool, [Trial(legs=(Leg((pickle.dumps([0]),)),), birth="clean", hang_seconds=0.6)], None)
    finally:
        pool.close()
    assert (outcome.failure, outcome.obstacles, outcome.begun) == (None, [], 1)
