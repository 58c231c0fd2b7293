"""Private random generators of every kind, kept in every place where programs keep them."""

import functools
import random

import numpy as np
import torch
from torch.utils.data import default_collate

KINDS = {
    "Random": random.Random,
    "Generator": np.random.default_rng,
    "RandomState": np.random.RandomState,
    "torch": lambda seed: torch.Generator().manual_seed(seed),
}
PLACES = ["attribute", "nested", "closure", "class", "module", "lazy", "cached", "each sample", "set-up", "collate"]
IN_MODULE = {"generators": []}


def can_be_pickled(kind, place):
    """Whether torch's own loader can take it to a worker that is not forked. It fails on a torch.Generator."""
    is_made_in_worker = place in ("lazy", "cached", "each sample", "set-up")
    return is_made_in_worker or (kind != "torch" and place in ("attribute", "nested", "collate"))


def draw(generator):
    """Takes a normal deviate, of which most generators keep a second in reserve."""
    if isinstance(generator, torch.Generator):
        return torch.randn(1, generator=generator).item()
    return generator.gauss(0, 1) if isinstance(generator, random.Random) else float(generator.standard_normal())


@functools.cache
def cached(kind):
    return KINDS[kind](6)


def closure_over(generator):
    return lambda: draw(generator)


class Slotted:
    __slots__ = ("generator",)

    def __init__(self, generator):
        self.generator = generator


class Noise:
    """A transform with one generator for each pair of a kind and a place. Building one resets the shared places."""

    in_class = ()

    def __init__(self, pairs):
        self.pairs = pairs
        self.attribute = self.made("attribute", 1)
        self.nested = {"steps": [(Slotted(generator),) for generator in self.made("nested", 2)]}
        self.closures = list(map(closure_over, self.made("closure", 3)))
        Noise.in_class = self.made("class", 4)
        IN_MODULE["generators"] = self.made("module", 5)
        cached.cache_clear()
        self.lazy, self.from_set_up = [], []
        self.collate = NoisyCollate(self.made("collate", 7))

    def kinds(self, place):
        return [kind for kind, where in self.pairs if where == place]

    def made(self, place, seed):
        return [KINDS[kind](seed) for kind in self.kinds(place)]

    def set_up(self, worker):
        self.from_set_up = self.made("set-up", 8 + worker)

    def __call__(self):
        if self.kinds("lazy") and not self.lazy:
            self.lazy = self.made("lazy", random.randrange(1000))
        generators = [*self.attribute, *self.in_class, *IN_MODULE["generators"], *self.lazy, *self.from_set_up]
        generators += [step.generator for (step,) in self.nested["steps"]]
        generators += [*map(cached, self.kinds("cached")), *self.made("each sample", random.randrange(1000))]
        return [*map(draw, generators), *(closure() for closure in self.closures)]


class NoisyCollate:
    def __init__(self, generators):
        self.generators, self.inner = generators, default_collate

    def __call__(self, samples):
        return self.inner(samples), list(map(draw, self.generators))
