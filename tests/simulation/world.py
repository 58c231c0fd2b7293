"""A drawn job and its faults. The world knows the truth, has a clock of its own, and says how each load goes."""

import math
import random

from rollcage.records.policy import Policy

FAULTS = ("bad samples", "random failures", "whole outage", "partial outage", "kills", "slow samples")
KINDS = (*FAULTS, "mixture")
LONGEST_OUTAGE = 30.0
"""The five retries of the default policy wait half a second longer than this."""
EPOCHS = 2


class Death(BaseException):
    def __init__(self, kind, was_active=False):
        self.kind, self.was_active = kind, was_active


def between(chance, low, high):
    return math.exp(chance.uniform(math.log(low), math.log(high)))


class Outage:
    """For a while, some or all samples fail. Behind a cache, that spares those that have loaded before."""

    def __init__(self, world, share):
        chance, size = world.chance, world.size
        self.seconds = between(chance, 0.5, LONGEST_OUTAGE)
        self.start = chance.uniform(0, world.batches * world.step_seconds * EPOCHS - self.seconds)
        self.manner, self.is_cached = world.manner(), chance.random() < 0.4
        count, first = max(1, round(size * share)), chance.randrange(size)
        is_one_range = chance.random() < 0.5
        self.samples = (
            {(first + n) % size for n in range(count)} if is_one_range else set(chance.sample(range(size), count))
        )


class World:
    def __init__(self, seed):
        self.seed, self.kind = seed, KINDS[seed % len(KINDS)]
        self.chance = chance = random.Random(seed)
        self.faults = chance.sample(FAULTS, chance.choice([2, 2, 3])) if self.kind == "mixture" else [self.kind]
        self.size, self.batch_size = chance.randrange(200, 800), chance.choice([1, 4, 8, 32])
        self.batches = math.ceil(self.size / self.batch_size)
        self.workers, self.cores = chance.choice([1, 2, 4]), chance.choice([1, 2, 16])
        self.shuffles, self.in_bulk = chance.random() < 0.7, chance.random() < 0.25
        self.load_seconds = between(chance, 0.001, 0.2)
        self.step_seconds = between(chance, 60, 3600) / self.batches
        self.hang_seconds = chance.choice([10, 30, 120])
        self.retries_exceptions = chance.random() < 0.25
        self.policy = Policy(
            on_bad_sample=chance.choice(["auto", "auto", "replace", "skip"]),
            max_bad_samples=chance.choice(["auto", 100]),
            hang_timeout=self.hang_seconds,
            skip_exceptions=(OSError,),
            retry_exceptions=(OSError,) * self.retries_exceptions,
        )
        self.now, self.cached = 0.0, set()
        self.bad = self._some("bad samples", self.manner)
        self.slow = self._some("slow samples", lambda: chance.uniform(0.3, 0.7) * self.hang_seconds)
        self.stalls = set(self.slow)
        self.random_rate = between(chance, 0.001, 0.02) * ("random failures" in self.faults)
        self.random_manner = self.manner()
        self.kill_rate = between(chance, 0.001, 0.02) * ("kills" in self.faults)
        self.outages = [Outage(self, 1)] if "whole outage" in self.faults else []
        if "partial outage" in self.faults:
            self.outages.append(Outage(self, between(chance, 1 / 100, 1 / 2)))

    def manner(self):
        return self.chance.choice(["crash", "crash", "exception", "exception", "hang"])

    def _some(self, fault, draw):
        count = math.ceil(between(self.chance, 0.001, 0.02) * self.size) * (fault in self.faults)
        return {key: draw() for key in self.chance.sample(range(self.size), count)}

    def order(self):
        return self.chance.sample(range(self.size), self.size) if self.shuffles else list(range(self.size))

    def load(self, key, side_by_side=1):
        """Load one sample, beside so many processes that are at work too. Raises OSError or Death."""
        self.now += self.load_seconds
        if self.kill_rate and self.chance.random() < self.kill_rate:
            raise Death("killed")
        for outage in self.outages:
            is_on = outage.start <= self.now < outage.start + outage.seconds
            if is_on and key in outage.samples and not (outage.is_cached and key in self.cached):
                self._fail(outage.manner)
        if key in self.bad:
            self._fail(self.bad[key])
        if self.random_rate and self.chance.random() < self.random_rate:
            self._fail(self.random_manner)
        if key in self.slow:
            self._work_on(key, side_by_side)
        self.cached.add(key)
        return key

    def _work_on(self, key, side_by_side):
        if key in self.stalls:
            self.stalls.remove(key)
            self._fail("hang")
        seconds = self.slow[key] * max(1, side_by_side / self.cores)
        self.now += min(seconds, self.hang_seconds)
        if seconds > self.hang_seconds:
            raise Death("hang", was_active=True)

    def _fail(self, manner):
        if manner == "exception":
            raise OSError("unreadable")
        self.now += self.hang_seconds * (manner == "hang")
        raise Death(manner)
