"""Makes the generators that a stream seeds by chance repeatable, so that a new process can replay the stream.

WebDataset seeds its shuffle from the pid and the clock, and many datasets give no seed at all. So each seed that the
stream uses is sent to the training process at once, and a replay is given the same ones back. A generator with no seed
gets one from a private source, whose own seed is logged in the same way. That takes one entry however many there are.

A seed may also have been worked out from the record in hand, and must never go to another record. So each is logged
under the latest record that has passed a guard, which keeps its number when an earlier one is left out.

Only the thread that loads is covered, since the order in which other threads seed generators is not repeatable.
"""

from __future__ import annotations

import contextlib
import random
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rollcage.dataset import random_state
from rollcage.worker import new_generators

_MOST_PER_FUNCTION = 256
"""A function that seeds more generators in an epoch does so for each sample, and most likely from that sample."""
_LONGEST_SEED = 4096
_UNSEEDED = "no seed"

Entry = tuple[str, int, int]
"""This has the function and the record at which a generator was seeded, how many were before it there, and the seed."""


class LoggedSeeds:
    """Logs the seeds of one process, and in a replay puts the logged ones in their place."""

    def __init__(self, latest_record: Callable[[], str]) -> None:
        self._latest_record, self._is_paused = latest_record, False
        self._owner: tuple[int, int] | None = None
        self._earlier: Mapping[str, Sequence[int]] = {}
        self._counts: Counter[str] = Counter()
        self._by_function: Counter[str] = Counter()
        self._source: random.Random | None = None
        self._unreported: list[Entry] = []
        self._report: Callable[[Entry], None] = self._unreported.append

    def begin(self, earlier: Mapping[str, Sequence[int]]) -> None:
        """Start the log of an epoch, in which `earlier` take the place of the seeds that are given."""
        self._earlier, self._counts, self._source, self._owner = earlier, Counter(), None, new_generators.this_thread()
        self._by_function = Counter()
        new_generators.on_seeded = self._on_seeded
        vars(np.random.bit_generator)["randbits"] = self._random_bits  # Every unseeded generator of NumPy's calls it.

    def go_on(self, earlier: Mapping[str, Sequence[int]]) -> None:
        """Continue the log in a fork of the process that began it."""
        self._earlier, self._report = earlier, self._unreported.append
        self._owner = self._owner and new_generators.this_thread()

    def report_to(self, report: Callable[[Entry], None]) -> None:
        """Pass on the entries so far, and each further one as it is made. Call this once a replay has matched."""
        self._report = report
        while self._unreported:
            report(self._unreported.pop(0))

    @contextlib.contextmanager
    def as_given(self) -> Iterator[None]:
        """Meanwhile, neither log nor replace the seeds that this thread gives."""
        is_owner = self._owner == new_generators.this_thread()
        self._is_paused |= is_owner
        try:
            yield
        finally:
            self._is_paused &= not is_owner

    def _logged(self, function: str, record: str, seed: int) -> int:
        place = function + record
        earlier, has_room = self._earlier.get(place, ()), self._by_function[function] < _MOST_PER_FUNCTION
        if not (earlier or has_room):
            return seed
        number = self._counts[place]
        self._counts[place] += 1
        self._by_function[function] += 1
        if number < len(earlier):
            return earlier[number]
        if has_room:
            self._report((place, number, seed))
        return seed

    def _random_bits(self, count: int) -> int:
        if self._owner != new_generators.this_thread():
            return secrets.randbits(count)
        if self._source is None:
            self._source = random.Random(self._logged(_UNSEEDED, "", secrets.randbits(128)))
        return self._source.getrandbits(count)

    def _on_seeded(self, generator: Any, method: str, place: str, arguments: tuple[Any, ...]) -> int | None:
        """Seed the generator again if it is to have another seed than it was just given, and return that seed."""
        is_numpys = isinstance(generator, np.random.Generator | np.random.RandomState)
        if self._owner != new_generators.this_thread() or (method == "__init__" and not is_numpys):
            return None
        if not is_numpys and all(argument is None for argument in arguments):
            given, seed = None, self._random_bits(128 if isinstance(generator, random.Random) else 63)
        elif self._is_paused or (given := _as_integer(generator, arguments[0] if arguments else None)) is None:
            return None
        else:
            seed = self._logged(f"{type(generator).__name__} in {place}", self._latest_record(), given)
        if seed == given:
            return None
        random_state.reseed(generator, seed)
        return seed


def _as_integer(generator: Any, seed: Any) -> int | None:
    """Return the integer that seeds the generator as `seed` does, or None if there is none."""
    if isinstance(generator, np.random.Generator):
        sequence = getattr(seed, "_seed_seq", None)
        seed = sequence.entropy if type(sequence) is np.random.SeedSequence and not sequence.spawn_key else None
    elif isinstance(generator, random.Random) and isinstance(seed, float):
        seed = hash(seed) % (1 << 64)
    return int(seed) if isinstance(seed, int | np.integer) and int(seed).bit_length() <= _LONGEST_SEED else None
