"""The statement that a fix prints does seed the generator, wherever that is kept."""

import functools
import random
import re
import types

import numpy as np
import pytest
import torch

from rollcage.dataset import generator_names, reachable

RNG = np.random.default_rng(0)


def fix_for(**roots):
    (name,) = reachable.find(**roots).generators
    return generator_names.named(name, reachable.objects(**roots)).fix


def draws_after(fix, draw, dataset=None, **names):
    """Run the statement in a function, as a worker_init_fn would, and return a draw for each of the seeds 1, 2, 1."""
    scope, draws = {"np": np, **names}, []
    exec("def seed(info): " + re.search(r"get_worker_info\(\); (.*?)`", fix)[1], scope)
    for seed in (1, 2, 1):
        scope["seed"](types.SimpleNamespace(seed=seed, dataset=dataset))
        draws.append(draw())
    return draws


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (np.random.default_rng, lambda rng: rng.random()),
        (lambda: np.random.Generator(np.random.Philox()), lambda rng: rng.random()),
        (np.random.MT19937, lambda rng: rng.random_raw()),
        (np.random.RandomState, lambda rng: rng.rand()),
        (random.Random, lambda rng: rng.random()),
        (torch.Generator, lambda rng: torch.rand(1, generator=rng).item()),
    ],
)
def test_a_generator_is_seeded_for_all_that_hold_it(make, draw):
    rng = make()
    dataset = types.SimpleNamespace(parts=[{"rng": rng}])
    first, second, third = draws_after(fix_for(dataset=dataset), lambda: draw(rng), dataset)
    assert first == third != second


def test_a_global_is_seeded_by_its_name_in_its_module():
    fix = fix_for(dataset=types.SimpleNamespace(load=lambda: RNG.random()))
    first, second, third = draws_after(fix, RNG.random, RNG=RNG)
    assert first == third != second
    assert f"`RNG` is from the module {__name__}" in fix


def test_a_variable_of_a_closure_is_seeded_by_its_name():
    rng = np.random.default_rng()
    fix = fix_for(dataset=types.SimpleNamespace(load=lambda: rng.random()))
    first, second, third = draws_after(fix, rng.random, rng=rng)
    assert first == third != second
    assert "`rng` is the variable" in fix


def test_an_argument_of_a_partial_collate_fn_is_seeded():
    rng = np.random.default_rng()
    collate_fn = functools.partial(print, rng=rng)
    fix = fix_for(collate_fn=collate_fn)
    first, second, third = draws_after(fix, rng.random, collate_fn=collate_fn)
    assert first == third != second
    assert "`collate_fn` is the one that the loader is given" in fix


def test_no_expression_is_made_up_for_a_generator_in_a_set():
    fix = fix_for(dataset=types.SimpleNamespace(all={random.Random()}))
    assert "`it` stands for the object that is kept within dataset.all" in fix
