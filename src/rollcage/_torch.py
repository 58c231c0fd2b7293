"""Wraps every private name of torch's that rollcage uses. tests/test_torch.py checks what each one does.

The only other code that touches private attributes is in our iterators, which use those of their torch base class.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import operator
import random
import sys
import threading
from collections.abc import Callable, Collection, Container, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader as StockLoader

from rollcage.records import job

_F = TypeVar("_F", bound=Callable[..., Any])

__all__ = ["ExceptionWrapper", "StockLoader", "reduce_storage", "reduce_tensor"]


_missing: str | None = None
try:
    from torch._compile import _disable_dynamo
    from torch._utils import ExceptionWrapper
    from torch.multiprocessing.reductions import reduce_storage, reduce_tensor
    from torch.utils.data import IterDataPipe, MapDataPipe, dataloader, graph_settings
    from torch.utils.data._utils import collate, fetch, pin_memory, signal_handling, worker

    BaseIterator = dataloader._BaseDataLoaderIter
    InProcessIterator = dataloader._SingleProcessDataLoaderIter
    WorkerIterator = dataloader._MultiProcessingDataLoaderIter
    MAP_KIND = dataloader._DatasetKind.Map

    collate_rules: dict[Any, Callable[..., Any]] = collate.default_collate_fn_map
    collate_tensors: Callable[..., Any] = collate.collate_tensor_fn
    collate_with: Callable[..., Any] = collate.collate
    profiler_is_on: Callable[[], bool] = torch._C._autograd._profiler_enabled
    pin: Callable[[Any, Any], Any] = pin_memory.pin_memory
    make_subclass: Callable[[type, torch.Tensor, bool], torch.Tensor] = torch.Tensor._make_subclass
    without_overrides: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
    pinned_copy: Callable[[torch.Tensor], torch.Tensor] = torch._pin_memory
except (ImportError, AttributeError) as error:
    _missing = str(error).partition(" (")[0]
    if not TYPE_CHECKING:  # This lets our iterator classes be defined, though no instance will be made.
        InProcessIterator = WorkerIterator = object

_DISTRIBUTED = dist.is_available()
_CALLED = {
    "utils.data.dataloader._get_distributed_settings": 0,
    "utils.data.dataloader._sharding_worker_init_fn": 4,
    "utils.data.dataloader._BaseDataLoaderIter._reset": 3,
    "utils.data.dataloader._BaseDataLoaderIter._next_index": 1,
    "utils.data.dataloader._BaseDataLoaderIter._next_data": 1,
    "utils.data.dataloader._MultiProcessingDataLoaderIter._shutdown_workers": 1,
    "utils.data.DataLoader._get_iterator": 1,
    "utils.data.DataLoader.check_worker_number_rationality": 1,
    "utils.data.graph_settings.apply_random_seed": 2,
    "utils.data.graph_settings.apply_sharding": 3,
    "utils.data._utils.fetch._IterableDatasetFetcher": 4,
    "utils.data._utils.pin_memory.pin_memory": 2,
    "utils.data._utils.worker._generate_state": 2,
    "UntypedStorage._expired": 1,
    "UntypedStorage._free_weak_ref": 1,
    "UntypedStorage._new_shared": 1,
    "UntypedStorage._weak_ref": 1,
}
"""These are the functions of torch's that rollcage calls or overrides, each with its number of arguments."""
_READ = (
    "Generator._cdata",
    "utils.data._utils.signal_handling._set_worker_signal_handlers",
    "utils.data._utils.worker.WorkerInfo",
    "utils.data._utils.worker._worker_info",
    *(["distributed.distributed_c10d._world.pg_map"] if _DISTRIBUTED else []),
)
"""These names of torch's only have to exist."""
_ITERATORS_FIELDS = frozenset(
    "_IterableDataset_len_called _auto_collation _base_seed _collate_fn _dataset _dataset_kind _drop_last "  # noqa: SIM905
    "_index_sampler _num_workers _num_yielded _persistent_workers _pin_memory _pin_memory_device _rank "
    "_sampler_iter _shared_seed _timeout _world_size".split()
)
"""Our iterators read these attributes, which the constructor of torch's base iterator sets."""


@functools.cache
def unrecognised() -> str | None:
    """Return why rollcage cannot work with this torch, and the remedy. Return None if it can."""
    remedy = "Upgrade rollcage, or use a version of torch that its README lists."
    return (what := _changed()) and f"rollcage does not recognise torch {torch.__version__}: {what}. {remedy}"


def _changed() -> str | None:
    """Describe the first name that this module needs and this torch lacks or has changed, if there is one."""
    if _missing is not None:
        return _missing
    for name in (*_CALLED, *_READ):
        try:
            found = operator.attrgetter(name)(torch)
            if name in _CALLED:
                with contextlib.suppress(ValueError):  # A function that is written in C may not show its signature.
                    inspect.signature(found).bind(*range(_CALLED[name]))
        except (AttributeError, TypeError):
            return f"torch.{name} is missing or takes other arguments"
    constructor = getattr(inspect.unwrap(BaseIterator.__init__), "__code__", None)
    # The check is skipped if another library has replaced the constructor, as that says nothing about torch's.
    if constructor is not None and constructor.co_filename == StockLoader.__len__.__code__.co_filename:
        for field in sorted(_ITERATORS_FIELDS.difference(constructor.co_names)):
            return f"its iterators have no {field}"
    return None


def unknown_option(loader: Any, known: Container[str]) -> str | None:
    """Return the name of an argument of torch's loader that this loader has set and that is not `known`, if any."""
    for name, default in _options().items():
        if name not in known and (value := getattr(loader, name, default)) is not default and value != default:
            return name
    return None


@functools.cache
def _options() -> dict[str, Any]:
    """Return the default of each optional argument of torch's loader."""
    parameters = inspect.signature(StockLoader.__init__).parameters.values()
    return {one.name: one.default for one in parameters if one.default is not one.empty}


def require_recognised() -> None:
    if why := unrecognised():
        raise RuntimeError(why)


def seed_worker(base_seed: int, worker_id: int) -> None:
    """Prepare this process's thread name, thread count and three generators as torch's workers do."""
    if name_thread := getattr(torch.multiprocessing, "_set_thread_name", None):
        name_thread("pt_data_worker")
    torch.set_num_threads(1)
    random.seed(base_seed + worker_id)
    with _empty_stacks():
        torch.manual_seed(base_seed + worker_id)
    np.random.seed(worker._generate_state(base_seed, worker_id))


@contextlib.contextmanager
def _empty_stacks() -> Iterator[None]:
    """Keep torch from formatting the stack each time that it defers the seeding of an accelerator.

    That reads the source file of every frame, which would be the slowest step of a worker's start.
    """
    users_limit = {name: value for name, value in vars(sys).items() if name == "tracebacklimit"}
    sys.tracebacklimit = 0
    try:
        yield
    finally:
        del sys.tracebacklimit
        vars(sys).update(users_limit)


def address_of(generator: torch.Generator) -> int:
    """Return the address of the generator's C++ object."""
    return cast(int, generator._cdata)  # type: ignore[attr-defined]


def draw_seed(generator: torch.Generator | None) -> int:
    """Draw a loader's seed for one epoch, as torch's iterator does when it is made."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def set_worker_info(worker_id: int, num_workers: int, seed: int, dataset: Any) -> None:
    worker._worker_info = worker.WorkerInfo(id=worker_id, num_workers=num_workers, seed=seed, dataset=dataset)


def set_worker_seed(seed: int) -> None:
    """Change the seed that `get_worker_info()` reports, if it reports anything."""
    if (info := worker._worker_info) is not None:
        set_worker_info(info.id, info.num_workers, seed, info.dataset)


def forget_worker_info() -> None:
    worker._worker_info = None


def seed_datapipe(dataset: Any, shared_seed: int | None) -> None:
    if isinstance(dataset, IterDataPipe) and shared_seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(shared_seed))


def with_sharding(dataset: Any, init_fn: Any, world_size: int, rank: int) -> Any:
    """Return the `worker_init_fn` that torch would run for this dataset."""
    if isinstance(dataset, IterDataPipe | MapDataPipe):
        return functools.partial(dataloader._sharding_worker_init_fn, init_fn, world_size, rank)
    return init_fn


def shard_in_process(dataset: Any) -> None:
    """Shard a DataPipe among the ranks, as torch's iterator does when it has no workers."""
    if isinstance(dataset, IterDataPipe):
        graph_settings.apply_sharding(dataset, *dataloader._get_distributed_settings())


def stream_fetcher(dataset: Any, batched: bool, collate_fn: Any, drop_last: bool) -> Any:
    """Return torch's fetcher for an iterable dataset.

    It calls `iter(dataset)` at once and keeps the result as `dataset_iter`. Its `fetch(task)` makes a batch.
    """
    return fetch._IterableDatasetFetcher(dataset, batched, collate_fn, drop_last)


def keep_collation_private() -> None:
    """Stop `default_collate`, and libraries that copy its trick, from allocating in /dev/shm."""

    def private(cls: type[torch.UntypedStorage], size: int, *, device: Any = "cpu") -> torch.UntypedStorage:
        return cls(size, device=device)

    torch.UntypedStorage._new_shared = classmethod(private)  # type: ignore[method-assign,assignment]


def reducers() -> dict[type, Callable[[Any], Any]]:
    """Return a copy of the table that `multiprocessing` pickles with, which has torch's reducers and the user's."""
    return dict(ForkingPickler(io.BytesIO()).dispatch_table)


CUDA_TENSOR_IN_PICKLE = b"\x8c\x13rebuild_cuda_tensor\x94\x93"
"""With these bytes, pickle protocol 4 names the function that opens another process's CUDA memory. No text has them."""


def watch_storage(storage: torch.UntypedStorage) -> int:
    """Return a weak reference to the C++ storage. Pass it to `release_if_expired` until that returns True.

    It is a bare handle because `StorageWeakRef` has a `__del__`, and Ctrl-C is lost if it lands in one.
    """
    return cast(int, storage._weak_ref())


def release_if_expired(handle: int) -> bool:
    """Return whether the storage has been freed, and if so release the weak reference."""
    expired = bool(torch.UntypedStorage._expired(handle))
    if expired:
        torch.UntypedStorage._free_weak_ref(handle)
    return expired


def count_storage_user(storage: torch.UntypedStorage, change: int) -> None:
    """Raise or lower a storage's count of users.

    Under the `file_system` sharing strategy, each process that unpickles a storage uses up one count.
    """
    if change > 0:
        storage._shared_incref()
    else:
        storage._shared_decref()


def bind_thread_to_current_device() -> Callable[[], None]:
    """Return a function that makes this thread's current device the current one of the thread that calls it."""
    accelerator = getattr(torch, "accelerator", None)
    if accelerator is not None and hasattr(accelerator, "set_device_index"):
        if accelerator.is_available():
            return functools.partial(accelerator.set_device_index, accelerator.current_device_index())
    elif torch.cuda.is_available():
        return functools.partial(torch.cuda.set_device, torch.cuda.current_device())
    return lambda: None


def cuda_devices_in_use() -> list[int]:
    """Return the CUDA devices that have a context in this process, without creating any context."""
    has_context = vars(torch._C)["_cuda_hasPrimaryContext"]  # Only builds for a GPU have this function.
    return list(filter(has_context, range(torch.cuda.device_count())))


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int | None:
    return dist.get_rank() if in_process_group() else job.rank_from_environment()


def uncompiled(function: _F) -> _F:
    """Keep torch.compile out of the function and all that it calls, without importing the compiler."""
    if _missing is not None:
        return function
    hidden = _disable_dynamo(function)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return (hidden if "torch._dynamo" in sys.modules else function)(*arguments, **keywords)

    return cast(_F, call)


def hook_loaders(
    on_built: Callable[[Any], None],
    choose_iterator: Callable[[Any], Any],
    on_iterator: Callable[[Any, Any], None],
    on_worker: Callable[[int | None], None],
) -> None:
    """Patch torch so that it calls these functions.

    They are called, in the order of the arguments, when a loader is built, when it needs an iterator, when any iterator
    is made, and when one of torch's workers starts.

    Where `choose_iterator` returns None, torch makes its own. The constructor itself is left alone,
    because Lightning inspects and patches it.
    """
    check, get_iterator = StockLoader.check_worker_number_rationality, StockLoader._get_iterator
    construct, set_handlers = BaseIterator.__init__, vars(signal_handling)["_set_worker_signal_handlers"]

    def check_worker_number_rationality(loader: Any) -> None:  # The constructor calls this last.
        if sys._getframe(1).f_code.co_name == "__init__":
            on_built(loader)
        check(loader)

    def _get_iterator(loader: Any) -> Any:
        iterator = choose_iterator(loader)
        return get_iterator(loader) if iterator is None else iterator

    def __init__(iterator: Any, loader: Any) -> None:
        on_iterator(iterator, loader)
        construct(iterator, loader)

    def _set_worker_signal_handlers() -> None:
        set_handlers()
        # A context may run torch's workers as threads, and the training process must not be mistaken for a worker.
        own_process = threading.current_thread() is threading.main_thread()
        on_worker(sys._getframe(1).f_locals.get("worker_id") if own_process else None)

    for owner, hook in [
        (StockLoader, check_worker_number_rationality),
        (StockLoader, _get_iterator),
        (BaseIterator, __init__),
        (signal_handling, _set_worker_signal_handlers),
    ]:
        setattr(owner, hook.__name__, functools.wraps(getattr(owner, hook.__name__))(hook))  # type: ignore[arg-type]


def hook_subclasses(is_wanted: Callable[[type], bool], choose_iterator: Callable[[Any], Any]) -> None:
    """Patch each wanted subclass of torch's loader that has a `_get_iterator`, whether it exists or is defined later.

    Where `choose_iterator` returns None, the subclass makes its own.
    """

    def patch(kind: Any) -> None:
        if (get_iterator := vars(kind).get("_get_iterator")) is not None and is_wanted(kind):

            @functools.wraps(get_iterator)
            def _get_iterator(loader: Any) -> Any:
                iterator = choose_iterator(loader)
                return get_iterator(loader) if iterator is None else iterator

            kind._get_iterator = _get_iterator

    earlier = vars(StockLoader).get("__init_subclass__")

    def __init_subclass__(kind: Any, /, **options: Any) -> None:
        (earlier.__get__(None, kind) if earlier else super(StockLoader, kind).__init_subclass__)(**options)
        patch(kind)

    StockLoader.__init_subclass__ = classmethod(__init_subclass__)  # type: ignore[method-assign,assignment]
    for kind in _subclasses_of(StockLoader):
        patch(kind)


def _subclasses_of(kind: type) -> set[type]:
    children: list[type] = type.__subclasses__(kind)
    return {one for child in children for one in (child, *_subclasses_of(child))}


def process_groups() -> Collection[Any]:
    """Return the process groups that this rank is in. The collection is torch's own, so it stays up to date."""
    return dist.distributed_c10d._world.pg_map if _DISTRIBUTED else ()


def process_group_timeout() -> float | None:
    """Return the fewest seconds that other ranks wait for this one in a collective, or None without a group."""
    return min(map(_timeout_of, list(process_groups())), default=None)


def _timeout_of(group: Any) -> float:
    timeouts = []
    for device in group._device_types:
        with contextlib.suppress(AttributeError, RuntimeError):  # Not every backend shows its options.
            timeouts.append(group._get_backend(device).options._timeout.total_seconds())
    return float(min(timeouts, default=600))
