"""The loader's two iterators, extended so that each can say where it is and can start from there."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from rollcage import _torch
from rollcage.dataset.loaded_position import LoadedPosition
from rollcage.dataset.parts import has_position, state_holders
from rollcage.loader.any_worker import AnyWorkerDispatcher
from rollcage.loader.dispatcher import Dispatcher
from rollcage.loader.epoch import Epoch
from rollcage.loader.in_process import InProcessIterator
from rollcage.loader.iterator import MultiprocessIterator
from rollcage.loader.read_ahead import ReadAhead, SampledTask
from rollcage.loader.record import LoaderRecord
from rollcage.loader.resume import known_bad, saved_workers
from rollcage.loader.resume.epoch_progress import EpochPosition, PendingTask, Progress
from rollcage.loader.resume.implicit_state import ImplicitState, of_datasets
from rollcage.loader.resume.recorder import StepPosition, StepRecorder, TaskOrigin
from rollcage.loader.resume.state_format import GeneratorStates, SavedEpoch, State
from rollcage.loader.resume.steppers import SamplerStepper, StreamStepper, states_or_error
from rollcage.records import log, words
from rollcage.records.incident import WorkerError
from rollcage.records.policy import Policy
from rollcage.records.protocol import WorkerConfig
from rollcage.recovery.state import Worker
from rollcage.transport.tasks import keys_in


@dataclasses.dataclass
class ReplayedState:
    """A state whose sampler, or whose stream in this process, has been replayed."""

    state: State
    recorder: StepRecorder | None
    pending: list[Any]
    """The keys that the replay gave for each task whose batch the training loop has not had."""

    def read_ahead(self) -> ReadAhead:
        """Return the pending tasks of a loader with `seeding="batch"`."""
        saved, checkpoint = self.state.epoch, self.recorder.position.latest.checkpoint if self.recorder else None
        assert saved is not None
        pending = [
            SampledTask(keys, task.number, TaskOrigin(task.step, checkpoint))
            for task, keys in zip(saved.pending, self.pending, strict=True)
        ]
        return ReadAhead(saved.base_seed, saved.tasks, pending)


def _warn_of_unsaved_state(dataset: Any) -> None:
    if (holder := next(filter(has_position, state_holders(dataset)), None)) is not None:
        text = (
            f"with seeding='batch', {type(holder).__name__}.state_dict() is not taken in the workers. A resume is "
            "exact only if no batch depends on what its worker has loaded before, apart from random generators."
        )
        log.say_once(text, words.printable(text))


class _InertLoader:
    """Stands for the loader in a constructor that must neither start its sampler or stream nor draw a seed."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self.generator = torch.Generator()
        if not isinstance(loader.dataset, IterableDataset):
            self._index_sampler = ()
        if not loader.num_workers:
            self._dataset_kind = _torch.MAP_KIND  # Otherwise the constructor would call `iter(dataset)`.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class _TracksProgress:
    """Keeps a `Progress` up to date around each `next()`."""

    progress: Progress
    _implicit: ImplicitState
    _holders: list[Any]
    _batches: int
    _calls: int
    _coming_generators: deque[GeneratorStates]

    def _epoch_position(self, over: bool) -> EpochPosition | None:
        raise NotImplementedError

    def _start_at(self, progress: Progress, saved: State | None) -> None:
        self.progress = progress
        self._batches = saved.epoch.batches if saved and saved.epoch else 0
        self._calls = 0
        progress.miscounted = saved.epoch.miscounted if saved and saved.epoch else 0
        self._coming_generators = deque([{}, *saved.generators[1:]] if saved else [])

    def _tracked(self, call: Callable[[], Any]) -> Any:
        if self._coming_generators:
            self._implicit.set_generators(self._coming_generators.popleft())
        self.progress.begin_call(self._implicit.generators(), states_or_error(self._holders))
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
                self._implicit.search_again()
        self._batches += 1
        self._publish(over=False)
        return batch

    def _publish(self, over: bool) -> None:
        if (position := self._epoch_position(over)) is not None:
            self.progress.end_call(position)


class SavableWorkerIterator(_TracksProgress, MultiprocessIterator):
    """The iterator of a StatefulDataLoader that has workers."""

    _origin = TaskOrigin(0, None)

    def __init__(
        self, loader: DataLoader[Any], policy: Policy, record: LoaderRecord, replayed: ReplayedState | None
    ) -> None:
        self._replayed = replayed
        self._holders = []
        self._implicit = ImplicitState(loader)
        super().__init__(loader if replayed is None else _InertLoader(loader), policy, record)  # type: ignore[arg-type]

    def _open(self, loader: DataLoader[Any]) -> None:
        if self._seeds_batches and self._replayed is None:  # Then it is torch's constructor that starts the sampler.
            self._begin_recording(loader)
        super()._open(loader)

    def _prepare_workers(self, config: WorkerConfig) -> tuple[WorkerConfig, list[Worker]]:
        config, workers = super()._prepare_workers(dataclasses.replace(config, always_save=not self._seeds_batches))
        if self._seeds_batches:
            _warn_of_unsaved_state(config.dataset)
        if self._replayed is not None and (saved := self._replayed.state.epoch) is not None:
            config = dataclasses.replace(config, base_seed=saved.base_seed, shared_seed=saved.shared_seed)
            self._base_seed = saved.base_seed
            workers = workers if self._seeds_batches else saved_workers.read(saved, config.iterable)
        self._seeds = config.base_seed, config.shared_seed
        self._at_worker_start = of_datasets(self._implicit.counters())
        return config, workers

    @_torch.uncompiled
    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        if self._replayed is not None:
            try:
                self._continue(self._replayed)
            except BaseException:
                self._shutdown_workers()
                raise
            return
        if not (first_iter and self._seeds_batches):
            self._begin_recording(loader)
        super()._reset(loader, first_iter)
        self._publish(over=False)

    def _begin_recording(self, loader: DataLoader[Any]) -> None:
        self._implicit = implicit = ImplicitState(loader)
        self._counters = implicit.counters()
        self._stepper = SamplerStepper(implicit.samplers)
        is_stream = isinstance(loader.dataset, IterableDataset)
        self._recorder = None if is_stream else StepRecorder.blank(self._stepper, implicit)

    def _new_read_ahead(self) -> ReadAhead:
        self._seeds = int(self._base_seed), None
        return super()._new_read_ahead() if self._replayed is None else self._replayed.read_ahead()

    def _continue(self, replayed: ReplayedState) -> None:
        """Go on with a saved epoch."""
        saved, dispatcher, recorder = replayed.state.epoch, self._dispatcher, replayed.recorder
        assert saved is not None and dispatcher is not None
        self._recorder, self._counters = recorder, saved.counters
        if recorder is not None:
            recorder.implicit = self._implicit
        if not self._iterable:
            self._index_sampler = self._implicit.samplers[0]
        self._begin_epoch(dispatcher)
        known_bad.continue_epoch(replayed.state, self._epoch)
        if isinstance(dispatcher, AnyWorkerDispatcher):
            dispatcher.give_out()
        else:
            self._submit_pending(replayed, saved, dispatcher)
        self._num_yielded, self._replayed = saved.batches, None
        self._publish(over=False)

    def _submit_pending(self, replayed: ReplayedState, saved: SavedEpoch, dispatcher: Dispatcher) -> None:
        """Give each task that was pending to the worker that had it."""
        checkpoint = replayed.recorder.position.latest.checkpoint if replayed.recorder else None
        all_keys = [self._next_index() for _ in saved.pending] if self._iterable else replayed.pending
        for task, keys in zip(saved.pending, all_keys, strict=True):
            edit = None
            if task.edit is not None and self._epoch.mode != "raise":
                edit = known_bad.read_edit(task.edit, keys_in(keys, self._auto_collation))
            dispatcher.submit(keys, TaskOrigin(task.step, checkpoint), (task.worker, task.number, edit))
        dispatcher.assignment.begin_at(saved.turn)
        for worker_id in saved.ended:
            dispatcher.workers[worker_id].set_active(False)

    def _begin_epoch(self, dispatcher: Dispatcher) -> None:
        if self._recorder is not None and self._replayed is None:
            self._stepper.adopt(self._sampler_iter)
        super()._begin_epoch(dispatcher)
        counters, step_log = self._counters | self._at_worker_start, self._recorder.step_log if self._recorder else None
        progress = Progress(self._epoch.number, counters, *self._seeds, step_log, self._epoch.bad_samples)
        self._start_at(progress, self._replayed.state if self._replayed else None)

    def _next_index(self) -> Any:
        if self._recorder is None:
            return next(self._sampler_iter)
        keys = self._recorder.step()
        self._origin = self._recorder.position.latest
        return keys

    def _next_data(self) -> Any:
        return self._tracked(super()._next_data)

    def _abandon_call(self) -> None:
        self.progress.undo_call()
        super()._abandon_call()

    def _epoch_position(self, over: bool) -> EpochPosition | None:
        if (dispatcher := self._dispatcher) is None or (dispatcher.closed and not over):
            return None
        workers, steps = dispatcher.workers, self._recorder.position if self._recorder else StepPosition()
        if (ahead := self._epoch.read_ahead) is not None:
            return EpochPosition(self._batches, over, steps, (*dispatcher.queue, *ahead.waiting), tasks=ahead.sampled)
        return EpochPosition(
            self._batches,
            over,
            steps,
            tuple(dispatcher.queue),
            tuple([worker.taken_history for worker in workers]),
            tuple([worker.id for worker in workers if not worker.is_active]) if self._iterable else (),
            dispatcher.assignment.turn,
            self._epoch.tasks,
            tuple([worker.taken_batch for worker in workers]),
        )


class SavableInProcessIterator(_TracksProgress, InProcessIterator):
    """The iterator of a StatefulDataLoader without workers."""

    def __init__(
        self,
        loader: DataLoader[Any],
        policy: Policy,
        record: LoaderRecord,
        replayed: ReplayedState | None,
        loaded: LoadedPosition | None,
    ) -> None:
        self._implicit = implicit = ImplicitState(loader)
        iterable = isinstance(loader.dataset, IterableDataset)
        self._holders = [] if iterable else state_holders(loader.dataset)
        self._pending: deque[tuple[TaskOrigin, Any]] = deque()
        """The tasks that a saved state had taken from the sampler early."""
        self._origins: deque[TaskOrigin] = deque(maxlen=8)
        """The origins of the last few tasks, some of which may be waiting in `_ahead`."""
        self._last_tried: list[Any] = []
        if replayed is None:
            counters = implicit.counters()
            stepper = StreamStepper(loader, loaded=loaded) if iterable else SamplerStepper(implicit.samplers)
            self._recorder = StepRecorder.blank(stepper, implicit)
            super().__init__(loader, policy, record)
            stepper.adopt(self._dataset_fetcher if iterable else self._sampler_iter)
            if self._seeding is not None:
                super()._begin_reading_ahead()
        else:
            assert replayed.state.epoch is not None
            super().__init__(_InertLoader(loader), policy, record)  # type: ignore[arg-type]
            counters = replayed.state.epoch.counters
            self._continue(loader, replayed)
        if iterable:
            self._dataset_fetcher = _RecordedFetcher(self._recorder)
        epoch = self._epoch
        seeds = int(self._base_seed) if self._seeding else 0, self._shared_seed
        progress = Progress(epoch.number, counters, *seeds, self._recorder.step_log, epoch.bad_samples)
        self._start_at(progress, replayed.state if replayed else None)
        self._publish(over=False)

    def _begin_reading_ahead(self) -> None:
        """Do nothing yet, because the sampler's steps cannot be recorded before torch's constructor has returned."""

    def _continue(self, loader: DataLoader[Any], replayed: ReplayedState) -> None:
        saved = replayed.state.epoch
        assert saved is not None and replayed.recorder is not None
        self._recorder, self._shared_seed, self._num_yielded = replayed.recorder, saved.shared_seed, saved.batches
        self._recorder.implicit = self._implicit
        self._dataset_kind, self._index_sampler = loader._dataset_kind, loader._index_sampler
        sampling = self._index_sampler, self._auto_collation, self._dataset
        self._epoch = Epoch(self._epoch.number, self._policy, self._record, *sampling)
        self._epoch.read_ahead = replayed.read_ahead() if self._seeding else None
        known_bad.continue_epoch(replayed.state, self._epoch)
        if self._seeding is not None:
            self._base_seed = saved.base_seed
            return
        self._last_good = list(saved.last_good[0])
        origins = [TaskOrigin(task.step, self._recorder.position.latest.checkpoint) for task in saved.pending]
        self._pending.extend(zip(origins, replayed.pending, strict=True))

    def _next_index(self) -> Any:
        if self._iterable:
            return next(self._sampler_iter)
        if self._pending:
            origin, task = self._pending.popleft()
        else:
            task, origin = self._recorder.step(), self._recorder.position.latest
        self._origins.append(origin)
        self._origin = origin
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

    def _epoch_position(self, over: bool) -> EpochPosition:
        if (read := self._epoch.read_ahead) is not None:
            return EpochPosition(self._batches, over, self._recorder.position, tuple(read.waiting), tasks=read.sampled)
        ahead = list(self._origins)[-len(self._ahead) :] if self._ahead else []
        return EpochPosition(
            self._batches,
            over,
            self._recorder.position,
            tuple(map(PendingTask, [*ahead, *(origin for origin, _ in self._pending)])),
            tasks=self._epoch.tasks,
            last_good=tuple(self._last_good),
            last_tried=tuple(self._last_tried),
        )


class _RecordedFetcher:
    """Takes the place of torch's fetcher for an iterable dataset, so that each of its steps is recorded."""

    def __init__(self, recorder: StepRecorder) -> None:
        self._recorder = recorder

    def fetch(self, task: Any) -> Any:
        return self._recorder.step()
