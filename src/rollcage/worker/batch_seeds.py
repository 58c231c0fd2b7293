"""Seeds every random generator anew for each batch, so that a batch is the same in whichever process it is made.

A private generator's seed comes from the batch's seed and from where the dataset holds it, such as
"dataset.transform.rng". Its own first seed would not do, as that is often the clock's or the worker's. Generators that
began in the same state, as for an image and its mask, get the same seed and so stay in step. Of those that are made
during a batch, that holds only within one sample, as the others that exist by then differ from process to process.

A dataset may make or seed a generator on first use, which is in another batch in each process. Nothing tells that from
a generator that it seeds for each sample, which must be left alone. So such a batch is loaded again: what happens only
on first use is then over, and what happens again is not looked at any more.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import random
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from rollcage.dataset import random_state, reachable
from rollcage.records.incident import WorkerError
from rollcage.records.protocol import Reachable
from rollcage.worker import new_generators

_T = TypeVar("_T")
_MOST_LOADS = 4
_DEPENDS_ON_WORKER = (
    "batches may depend on the worker that makes them, in spite of seeding='batch'. Not every private generator can be "
    "seeded: {}. Draw from the global generators, or from a few that the dataset makes in its constructor."
)


def derive(seed: int, *parts: object) -> int:
    """Return a seed of 63 bits from `seed` and the reprs of the parts. Saved states rely on it never changing."""
    return int.from_bytes(hashlib.blake2b(repr((seed, *parts)).encode(), digest_size=8).digest(), "little") >> 1


class BatchSeeder:
    """Loads batches in one process, each with the generators seeded for it."""

    def __init__(self) -> None:
        self.warning: str | None = None
        """This says why batches may depend on the process after all, if there is a reason."""
        self._named: dict[str, Any] = {}
        self._unreachable: dict[str, Any] = {}
        """These generators were made during a batch, and are kept where no search finds them."""
        self._origins: dict[int, tuple[type, object]] = {}
        """This has what each known generator began as, by its id."""
        self._seeded_as: list[tuple[Any, str]] = []
        self._repeating: set[str] = set()
        """These lines of code make or seed a generator every time."""
        self._noticed: dict[int, set[str]] = {}
        """This has the other lines that have made or seeded each generator during this load, by its id."""
        self._made_for: dict[int, tuple[int, int]] = {}
        """This has the number of the load and the sample's position for each of those generators."""
        self._loads = 0
        self._position: Sequence[int] = (-1,)
        self._owner: tuple[int, int] | None = None
        self._seed = self._unseeded = 0

    def take_stock(self, found: Reachable) -> None:
        """Seed the generators that a search has found from now on, in place of those that were found before."""
        self._named = self._unreachable | found.generators
        self._origins = {
            id(one): self._origins.get(id(one)) or (type(one), random_state.identity_of(one))
            for one in self._named.values()
        }
        first_names: dict[tuple[type, object], str] = {}
        self._seeded_as = [
            (one, first_names.setdefault(self._origins[id(one)], name)) for name, one in sorted(self._named.items())
        ]
        if found.incomplete_because is not None:
            self.warning = self.warning or _DEPENDS_ON_WORKER.format(found.incomplete_because)

    def summary(self) -> int:
        """Return a checksum of which generators there are, and which of them are in step."""
        return derive(0, sorted(self._named), [name for _, name in self._seeded_as])

    def load(self, seed: int, load: Callable[[], _T], parts: Mapping[str, Any], position: Sequence[int]) -> _T:
        """Return what `load` makes with this seed.

        `parts` are the user's objects, in which generators are sought. `position[0]` says which sample is being loaded.
        """
        earlier: set[str] = set()
        self._position = position
        for loads in range(1, _MOST_LOADS + 1):
            error: Exception | None = None
            try:
                with self._seeded(seed):
                    batch = load()
            except WorkerError:
                raise
            except Exception as raised:
                error = raised
            finally:
                earlier = self._first_uses(earlier, parts, is_last=loads == _MOST_LOADS) if self._noticed else set()
            if not earlier:
                break
        if error is None:
            return batch
        try:
            raise error
        finally:
            del error  # Otherwise its traceback and this frame would keep each other, and so the samples, alive.

    @contextlib.contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Prepare the training process for `load`, and give its generators their states back afterwards."""
        with _one_at_a_time.lock, random_state.kept(), new_generators.watching():
            undo = [random_state.restorer_of(one) for one, _ in self._seeded_as]
            try:
                yield
            finally:
                for restore in undo:
                    restore()

    @contextlib.contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        random_state.seed_globals(derive(seed, "random"), derive(seed, "numpy"), seed)
        for generator, name in self._seeded_as:
            random_state.start_anew(generator, derive(seed, name))
        self._loads += 1
        self._seed, self._unseeded, self._owner = seed, 0, new_generators.this_thread()
        # Every unseeded generator of NumPy's calls `randbits`.
        scope = vars(np.random.bit_generator)
        others = new_generators.on_seeded, scope["randbits"]
        new_generators.on_seeded, scope["randbits"] = self._on_seeded, self._random_bits
        try:
            yield
        finally:
            new_generators.on_seeded, scope["randbits"] = others

    def _random_bits(self, count: int) -> int:
        """Return what a generator with no seed gets in place of the system's random bits."""
        if self._owner != new_generators.this_thread():
            return secrets.randbits(count)
        self._unseeded += 1
        return int.from_bytes(hashlib.shake_128(b"%d %d" % (self._seed, self._unseeded)).digest(count // 8), "little")

    def _on_seeded(self, generator: Any, method: str, place: str, arguments: tuple[Any, ...]) -> int | None:
        if self._owner != new_generators.this_thread():
            return None
        if (line := f"line {new_generators.calling_line()} in {place}") not in self._repeating:
            self._noticed.setdefault(id(generator), set()).add(line)
            self._made_for[id(generator)] = self._loads, self._position[0]
        is_numpys = isinstance(generator, np.random.Generator | np.random.RandomState)
        if method != "seed" or is_numpys or any(argument is not None for argument in arguments):
            return None
        random_state.reseed(generator, seed := self._random_bits(128 if isinstance(generator, random.Random) else 56))
        return seed

    def _first_uses(self, earlier: set[str], parts: Mapping[str, Any], is_last: bool) -> set[str]:
        """Return the lines that may have made or seeded a generator once only, during the load that has just ended.

        `earlier` are those from the load before, of the same batch.
        """
        noticed, self._noticed = self._noticed, {}
        kept = [one for one in new_generators.in_use() if id(one.generator) in noticed]
        kept = [one for one in kept if random_state.is_global(one.generator) or random_state.is_private(one.generator)]
        new = [one for one in kept if id(one.generator) not in self._origins and random_state.is_private(one.generator)]
        lines = {line for one in kept for line in noticed[id(one.generator)]}
        adding = {line for identity in (self._adopt(new, parts) if new else ()) for line in noticed[identity]}
        self._made_for.clear()
        self._repeating |= (lines & earlier) - adding
        if (is_last or self.warning) and (first_uses := lines - self._repeating):
            self.warning = self.warning or _DEPENDS_ON_WORKER.format(f"{min(first_uses)} keeps making new ones")
            self._repeating |= first_uses
        return lines - self._repeating

    def _adopt(self, new: list[new_generators.Made], parts: Mapping[str, Any]) -> list[int]:
        """Seed these generators too from now on. Returns the ids of those that are kept where there was none."""
        found, before = reachable.find_for_seeding(parts), set(self._named)
        names = {id(generator): name for name, generator in found.generators.items()}
        for one in new:
            kind, identity = type(one.generator), id(one.generator)
            self._origins[identity] = (kind, (one.seed, self._made_for[identity]) if one.has_seed else identity)
            if "..." in names.get(identity, ""):
                why = f"the {names[identity]} is made on first use, under a key that is not plain data"
                self.warning = self.warning or _DEPENDS_ON_WORKER.format(why)
            if identity not in names:
                number = sum(name.startswith(f"{one.place} #") for name in self._unreachable)
                self._unreachable[f"{one.place} #{number}"] = one.generator
        self.take_stock(found)
        return [id(one.generator) for one in new if names.get(id(one.generator)) not in (None, *before)]


class _OneAtATime:
    """Keeps two threads from loading with the global generators at once."""

    def __init__(self) -> None:
        self.renew()
        os.register_at_fork(after_in_child=self.renew)

    def renew(self) -> None:
        self.lock = threading.RLock()


_one_at_a_time = _OneAtATime()
