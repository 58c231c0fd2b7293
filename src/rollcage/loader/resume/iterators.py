"""The loader's two iterators, each able to say where it is and to start from there."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from rollcage import _torch
from rollcage.loader.bad_samples import BadSamples
from rollcage.loader.in_process import InProcessIterator
from rollcage.loader.iterator import SurvivingIterator
from rollcage.loader.ledger import Ledger
from rollcage.loader.resume import convictions
from rollcage.loader.resume.feed import SavableFeed
from rollcage.loader.resume.progress import Order, Place, Progress
from rollcage.loader.resume.reels import SamplerReel, StreamReel, states_or_error
from rollcage.loader.resume.state import Dice, State
from rollcage.loader.resume.surroundings import Surroundings, of_datasets
from rollcage.loader.resume.tape import Draw, Spot, Tape
from rollcage.records.incident import WorkerError
from rollcage.records.policy import Policy
from rollcage.transport.tasks import keys_in
from rollcage.workers.dataset_state import state_holders
from rollcage.workers.loaded_position import LoadedPosition
from rollcage.workers.protocol import Recipe


@dataclasses.dataclass
class Rewound:
    """A state whose sampler, or whose stream in this process, has been replayed."""

    state: State
    tape: Tape | None
    owed: list[Any]
    """What the replay gave for each step that the loop is owed."""


class _Undisturbed:
    """The loader, for a constructor that must neither start its sampler or stream nor draw from a generator."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self.generator = torch.Generator()
        if not isinstance(loader.dataset, IterableDataset):
            self._index_sampler = ()
        if not loader.num_workers:
            self._dataset_kind = _torch.MAP_KIND  # Or it would call `iter(dataset)`.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class _Calls:
    """Keeps a `Progress` up to date."""

    progress: Progress
    _surroundings: Surroundings
    _holders: list[Any]
    _batches: int
    _calls: int
    _coming_dice: deque[Dice]

    def _place(self, over: bool) -> Place | None:
        raise NotImplementedError

    def _start_at(self, progress: Progress, saved: State | None) -> None:
        self.progress = progress
        self._batches = saved.epoch.batches if saved and saved.epoch else 0
        self._calls = 0
        progress.miscounted = saved.epoch.miscounted if saved and saved.epoch else 0
        self._coming_dice = deque([{}, *saved.dice[1:]] if saved else [])

    def _tracked(self, call: Callable[[], Any]) -> Any:
        if self._coming_dice:
            self._surroundings.set_dice(self._coming_dice.popleft())
        self.progress.begin_call(self._surroundings.dice(), states_or_error(self._holders))
        try:
            batch = call()
        except WorkerError:
            raise
        except Exception as error:  # As in torch, that batch is gone and the iterator goes on.
            self._publish(over=isinstance(error, StopIteration))
            raise
        finally:
            self._calls += 1
            if self._calls.bit_count() == 1:  # A dataset may make a generator when it first needs one.
                self._surroundings.search_again()
        self._batches += 1
        self._publish(over=False)
        return batch

    def _publish(self, over: bool) -> None:
        if (place := self._place(over)) is not None:
            self.progress.end_call(place)


class SavableWorkerIterator(_Calls, SurvivingIterator):
    _feed: SavableFeed | None

    def __init__(self, loader: DataLoader[Any], policy: Policy, ledger: Ledger, rewound: Rewound | None) -> None:
        self._rewound = rewound
        self._holders = []
        self._surroundings = Surroundings(loader)
        super().__init__(loader if rewound is None else _Undisturbed(loader), policy, ledger)  # type: ignore[arg-type]

    def _make_feed(self, recipe: Recipe, *arguments: Any, **options: Any) -> SavableFeed:
        saved = self._rewound.state.epoch if self._rewound else None
        recipe = dataclasses.replace(recipe, always_save=True)
        if saved is not None:
            recipe = dataclasses.replace(recipe, base_seed=saved.base_seed, shared_seed=saved.shared_seed)
        self._seeds = recipe.base_seed, recipe.shared_seed
        self._at_birth = of_datasets(self._surroundings.counters())
        return SavableFeed(saved, recipe, *arguments, **options)

    @_torch.uncompiled
    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        if self._rewound is not None:
            try:
                self._continue(self._rewound)
            except BaseException:
                self._shutdown_workers()
                raise
            return
        self._surroundings = surroundings = Surroundings(loader)
        self._counters = surroundings.counters()
        self._reel = SamplerReel(surroundings.samplers)
        self._tape = None if isinstance(loader.dataset, IterableDataset) else Tape.blank(self._reel, surroundings)
        super()._reset(loader, first_iter)
        self._publish(over=False)

    def _continue(self, rewound: Rewound) -> None:
        saved, feed = rewound.state.epoch, self._feed
        assert saved is not None and feed is not None
        self._tape, self._counters = rewound.tape, saved.counters
        if self._tape is not None:
            self._tape.surroundings = self._surroundings
        iterable = isinstance(self._dataset, IterableDataset)
        if not iterable:
            self._index_sampler = self._surroundings.samplers[0]
        self._begin_epoch(feed)
        convictions.continue_epoch(rewound.state, self.progress.bad_samples)
        tasks = [self._next_index() for _ in saved.owed] if iterable else rewound.owed
        feed.continue_epoch(saved, tasks, self._tape.spot.latest.mark if self._tape else None)
        self._num_yielded, self._rewound = saved.batches, None
        self._publish(over=False)

    def _begin_epoch(self, feed: Any) -> None:
        if self._tape is not None and self._rewound is None:
            self._reel.adopt(self._sampler_iter)
        super()._begin_epoch(feed)
        counters, notes = self._counters | self._at_birth, self._tape.notes if self._tape else None
        progress = Progress(self._ledger.epochs - 1, counters, *self._seeds, notes, feed.bad_samples)
        progress.amendments = feed.amendments
        self._start_at(progress, self._rewound.state if self._rewound else None)

    def _next_index(self) -> Any:
        if self._tape is None:
            return next(self._sampler_iter)
        task = self._tape.step()
        assert self._feed is not None
        self._feed.draw = self._tape.spot.latest
        return task

    def _next_data(self) -> Any:
        return self._tracked(super()._next_data)

    def _abandon_call(self) -> None:
        self.progress.undo_call()
        super()._abandon_call()

    def _place(self, over: bool) -> Place | None:
        if self._feed is None or (self._feed.closed and not over):
            return None
        return self._feed.place(self._batches, over, self._tape.spot if self._tape else Spot())


class SavableInProcessIterator(_Calls, InProcessIterator):
    def __init__(
        self,
        loader: DataLoader[Any],
        policy: Policy,
        ledger: Ledger,
        rewound: Rewound | None,
        loaded: LoadedPosition | None,
    ) -> None:
        self._surroundings = surroundings = Surroundings(loader)
        iterable = isinstance(loader.dataset, IterableDataset)
        self._holders = [] if iterable else state_holders(loader.dataset)
        self._owed: deque[tuple[Draw, Any]] = deque()
        self._drawn: deque[Draw] = deque(maxlen=8)
        """The last few, of which some may be waiting in `_ahead`."""
        self._last_tried: list[Any] = []
        if rewound is None:
            counters = surroundings.counters()
            reel = StreamReel(loader, loaded=loaded) if iterable else SamplerReel(surroundings.samplers)
            self._tape = Tape.blank(reel, surroundings)
            super().__init__(loader, policy, ledger)
            reel.adopt(self._dataset_fetcher if iterable else self._sampler_iter)
        else:
            assert rewound.state.epoch is not None
            super().__init__(_Undisturbed(loader), policy, ledger)  # type: ignore[arg-type]
            counters = rewound.state.epoch.counters
            self._continue(loader, rewound)
        if iterable:
            self._dataset_fetcher = _TapedFetcher(self._tape)
        progress = Progress(ledger.epochs - 1, counters, 0, self._shared_seed, self._tape.notes, self._bad_samples)
        self._start_at(progress, rewound.state if rewound else None)
        self._publish(over=False)

    def _continue(self, loader: DataLoader[Any], rewound: Rewound) -> None:
        saved = rewound.state.epoch
        assert saved is not None and rewound.tape is not None
        self._tape, self._shared_seed, self._num_yielded = rewound.tape, saved.shared_seed, saved.batches
        self._tape.surroundings = self._surroundings
        self._dataset_kind, self._index_sampler = loader._dataset_kind, loader._index_sampler
        self._bad_samples = BadSamples(self._policy, self._index_sampler, self._auto_collation, self._dataset)
        self._bad_samples.quarantined = self._ledger.quarantined
        convictions.continue_epoch(rewound.state, self._bad_samples)
        self._last_good = list(saved.last_good[0])
        mark = self._tape.spot.latest.mark
        self._owed.extend((Draw(owed.step, mark), task) for owed, task in zip(saved.owed, rewound.owed, strict=True))

    def _next_index(self) -> Any:
        if self._iterable:
            return next(self._sampler_iter)
        if self._owed:
            draw, task = self._owed.popleft()
        else:
            task, draw = self._tape.step(), self._tape.spot.latest
        self._drawn.append(draw)
        if not self._is_filtering() and (not self._auto_collation or isinstance(task, Sized)):
            self._last_tried = keys_in(task, self._auto_collation)
        return task

    @_torch.uncompiled
    def _next_data(self) -> Any:
        return self._tracked(self._next_noting_keys)

    def _next_noting_keys(self) -> Any:
        batch = super()._next_data()
        if self._last_tried and not self._is_filtering():
            self._last_good = self._last_tried
        return batch

    def _place(self, over: bool) -> Place:
        ahead = list(self._drawn)[-len(self._ahead) :] if self._ahead else []
        owed = tuple(map(Order, [*ahead, *(draw for draw, _ in self._owed)]))
        return Place(
            self._batches,
            over,
            self._tape.spot,
            owed,
            numbered=self._bad_samples.tasks_seen,
            last_good=tuple(self._last_good),
            last_tried=tuple(self._last_tried),
        )


class _TapedFetcher:
    """Takes the place of torch's fetcher for an iterable dataset."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def fetch(self, task: Any) -> Any:
        return self._tape.step()
