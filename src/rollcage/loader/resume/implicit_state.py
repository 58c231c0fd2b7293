"""Reads and sets what decides a loader's batches and has no `state_dict`: random generators and counters."""

from __future__ import annotations

import pickle
import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import ChainDataset, DataLoader

from rollcage.dataset import random_state, reachable, samplers
from rollcage.dataset.parts import parts_of
from rollcage.loader.resume.safe_values import Pickled
from rollcage.loader.resume.state_format import Counters, GeneratorStates, refusal
from rollcage.records.protocol import PrivateStates, RandomState, TaskRun

_DAMAGED = "it is damaged (a generator's state is not one). Use an earlier checkpoint."
_GLOBAL = ("random", "numpy", "torch")
_PRIVATE = "private "
"""This begins the label of a generator that the search has found, or that a worker has made."""
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    """Return the loader's sampler and those that it wraps, outermost first."""
    return list(samplers.layers_of(loader.sampler if loader.batch_sampler is None else loader.batch_sampler))


def _datasets_in(dataset: Any) -> Iterator[Any]:
    chained = isinstance(dataset, ChainDataset) and isinstance(dataset.datasets, list | tuple)
    yield from parts_of(dataset)
    for part in dataset.datasets if chained else ():
        yield from _datasets_in(part)


def _attributes(thing: object) -> dict[str, Any]:
    return getattr(thing, "__dict__", {})


def _generators_in(thing: object) -> list[str]:
    found = _attributes(thing).items()
    return [name for name, value in found if isinstance(value, _GENERATORS) and type(value) is not random.SystemRandom]


def _transforms_of(dataset: Any) -> dict[str, Any]:
    return {name: value for name, value in _attributes(dataset).items() if "transform" in name or "augment" in name}


def _collator(loader: DataLoader[Any]) -> Any:
    return getattr(loader.collate_fn, "__self__", loader.collate_fn)


def _storable(state: bytes) -> bytes:
    return Pickled(state[1:]) if state[:1] == random_state.PICKLED else state


def _from_storable(state: Any) -> bytes:
    if isinstance(state, Pickled):
        return random_state.PICKLED + state
    if not isinstance(state, bytes) or state[:1] == random_state.PICKLED:  # Bytes from a file are never unpickled.
        raise refusal(_DAMAGED)
    return state


def as_generator_states(state: RandomState) -> GeneratorStates:
    named = zip(_GLOBAL, state[:3], strict=True)
    generators: GeneratorStates = {
        name: data if name == "torch" else _storable(data) for name, data in named if data is not None
    }
    for name, entry in (state[3] or {}).items():
        if isinstance(entry, TaskRun):
            generators[_PRIVATE + name] = [Pickled(entry.tasks[0]), as_generator_states(entry.random)]
        else:
            generators[_PRIVATE + name] = _storable(entry) if isinstance(entry, bytes) else entry
    return generators


def as_random_state(generators: GeneratorStates) -> RandomState:
    private: PrivateStates = {}
    for label, entry in generators.items():
        if label.startswith(_PRIVATE):
            private[label.removeprefix(_PRIVATE)] = _private_entry(entry)
    python, numpy = (
        _from_storable(generators[name]) if generators.get(name) is not None else None for name in _GLOBAL[:2]
    )
    return python, numpy, generators.get("torch"), private or None


def _private_entry(entry: Any) -> bytes | TaskRun | str:
    match entry:
        case str():
            return entry
        case [Pickled() as task, dict() as generators]:
            return TaskRun((bytes(task),), as_random_state(generators))
    return _from_storable(entry)


def _get(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    legacy = isinstance(generator, np.random.RandomState)
    return Pickled(pickle.dumps(generator.get_state(legacy=False) if legacy else generator.bit_generator.state))


def _set(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif not isinstance(state, Pickled):
        raise refusal("it has another kind of generator than this loader does. Build the loader as it was.")
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(pickle.loads(state))
    else:
        generator.bit_generator.state = pickle.loads(state)


class ImplicitState:
    """The generators and counters of one loader in the training process.

    It does not refer to the loader, which must be freed, with its workers, as soon as the user drops it.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.samplers = samplers_of(loader)
        named_samplers = {f"sampler {number}": one for number, one in enumerate(self.samplers)}
        datasets = {f"dataset {number}": one for number, one in enumerate(_datasets_in(loader.dataset))}
        self._counting = named_samplers | datasets
        drawing = {"loader": types.SimpleNamespace(generator=loader.generator), **named_samplers}
        if not loader.num_workers:
            drawing |= {**datasets, "collate_fn": _collator(loader)}
            for label, dataset in datasets.items():
                drawing |= {f"{label}.{name}": one for name, one in _transforms_of(dataset).items()}
        self._drawing = drawing
        self._has_workers = bool(loader.num_workers)
        self._roots = {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
        self.search_again()

    def search_again(self) -> None:
        # States of format 1 have these labels, so these generators do not take the names that the search gives.
        self._generators = {
            f"{label}.{name}": (part, name) for label, part in self._drawing.items() for name in _generators_in(part)
        }
        self._found: dict[str, tuple[Any, Callable[[], bytes]]] | None = None

    def _private(self) -> dict[str, tuple[Any, Callable[[], bytes]]]:
        """Return each further generator that the dataset or `collate_fn` can reach, with a reader of its state."""
        if self._found is None:
            known = {id(getattr(part, name, None)) for part, name in self._generators.values()}
            found = reachable.find(**self._roots).generators.items()
            self._found = {
                _PRIVATE + name: (one, random_state.reader_of(one)) for name, one in found if id(one) not in known
            }
        return self._found

    def private_generators(self) -> GeneratorStates:
        """Return the states of the generators that the search has found. New workers start from these."""
        return {label: _storable(read()) for label, (_, read) in self._private().items()}

    def lacking(self, generators: GeneratorStates) -> list[str]:
        """Return the names of the generators among these that this process does not have."""
        return [label.removeprefix(_PRIVATE) for label in sorted(generators.keys() - self.generators().keys())]

    def generators(self) -> GeneratorStates:
        generators = as_generator_states(random_state.capture())
        for label, (part, name) in self._generators.items():
            if isinstance(generator := getattr(part, name, None), _GENERATORS):
                generators[label] = _get(generator)
        return generators if self._has_workers else generators | self.private_generators()

    def set_generators(self, generators: GeneratorStates) -> None:
        random_state.restore(as_random_state(generators))
        for label, (part, name) in self._generators.items():
            if label in generators and isinstance(generator := getattr(part, name, None), _GENERATORS):
                _set(generator, generators[label])
        for label, state in generators.items():
            if label.startswith(_PRIVATE) and label in self._private():
                random_state.set_state(self._private()[label][0], _from_storable(state))

    def counters(self) -> Counters:
        """Return the samplers' integers and the datasets' epochs. Any other may be a pid or a descriptor."""
        return {
            f"{label}.{name}": value
            for label, part in self._counting.items()
            for name, value in _attributes(part).items()
            if type(value) is int and (label.startswith("sampler") or "epoch" in name)
        }

    def set_counters(self, counters: Counters) -> None:
        present = self.counters()
        for full_name, value in counters.items():
            label, _, name = full_name.partition(".")
            if present.get(full_name) == value or not hasattr(part := self._counting.get(label), "__dict__"):
                continue
            # The method may do more than store the number, such as shuffle a list.
            if name.lstrip("_") in ("epoch", "current_epoch") and callable(method := getattr(part, "set_epoch", None)):
                method(value)
            else:
                vars(part)[name] = value


def changed(counters: Counters, since: Counters) -> Counters:
    """Return the counters whose values differ from the earlier ones."""
    return {name: value for name, value in counters.items() if since.get(name) != value}


def of_datasets(counters: Counters) -> Counters:
    return {name: value for name, value in counters.items() if name.startswith("dataset")}
