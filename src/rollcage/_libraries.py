"""Finds the modules in `libraries/` that apply to this process.

Each of those knows the insides of one library, so it is imported only once the user has imported that library, and only
for the versions that it was checked against. It offers its knowledge as functions, which callers look up by name.
docs/architecture.md lists those names.
"""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rollcage.records import log


class Library(NamedTuple):
    """Describes a library that has a module in `libraries/`."""

    file: str
    distribution: str
    module: str
    """One of the library's modules. It is an inner one, since users often have a `datasets` module of their own."""
    versions: str
    otherwise: str
    """This says what is lost with any other version."""
    has_streams: bool = False
    """If this is true, the library is prepared in each worker of a stream, whose class may only wrap the library's."""


_NO_RECORDS = "its bad records are neither named nor stepped over"
_NO_SHUFFLING = "its samplers are not known to shuffle"
_OWN_ITERATOR = "its loader keeps its own iterator, and does not survive a worker's death"

LIBRARIES = (
    Library("webdataset", "webdataset", "webdataset.pipeline", ">=0.2.100,<1.1", _NO_RECORDS, has_streams=True),
    Library("huggingface", "datasets", "datasets.iterable_dataset", ">=4.8,<6", _NO_RECORDS, has_streams=True),
    Library("torchdata", "torchdata", "torchdata.stateful_dataloader", ">=0.11,<0.12", _OWN_ITERATOR),
    Library("litdata", "litdata", "litdata.streaming.dataloader", "==0.2.78", _OWN_ITERATOR),
    Library(
        "timm", "timm", "timm.data.loader", ">=1,<1.1", f"{_NO_SHUFFLING}, and no budget renews within an iterator"
    ),
    Library("transformers", "transformers", "transformers.trainer_pt_utils", ">=4.57,<6", _NO_SHUFFLING),
    Library(
        "mosaic", "mosaicml-streaming", "streaming.base.dataset", ">=0.13,<0.14", "a worker's death may end in a hang"
    ),
)


@functools.cache
def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache
def _is_among(version: str, versions: str) -> bool:
    from packaging.specifiers import SpecifierSet  # Most jobs use none of the libraries, and need not import this.

    return SpecifierSet(versions).contains(version, prereleases=True)


def _function(library: Library, name: str, warns: bool) -> Callable[..., Any] | None:
    if library.module not in sys.modules:
        return None
    version = _version(library.distribution)
    if version is not None and _is_among(version, library.versions):
        return getattr(importlib.import_module(f"rollcage.libraries.{library.file}"), name, None)
    if warns:
        log.say_once(
            f"version of {library.distribution}",
            f"{library.distribution} {version or 'of an unknown version'} is not one that rollcage knows "
            f"({library.versions}), so {library.otherwise}. Upgrade rollcage, or install such a version.",
        )
    return None


def defines(kind: type) -> bool:
    """Return whether the class is one of a library that has a module in `libraries/`, whatever its version."""
    package = str(kind.__module__).partition(".")[0]
    return any(library.module.partition(".")[0] == package for library in LIBRARIES)


def function_for(thing: object, name: str) -> Callable[..., Any] | None:
    """Return the function of that name for the library that defines the object's class or one of its bases."""
    packages = {str(base.__module__).partition(".")[0] for base in type(thing).__mro__}
    own = (library for library in LIBRARIES if library.module.partition(".")[0] in packages)
    return next(filter(None, (_function(library, name, warns=True) for library in own)), None)


def functions_for_streams(name: str, warns: bool = False) -> Iterator[Callable[..., Any]]:
    """Yield the function of that name for each imported library that has streams."""
    return filter(None, (_function(library, name, warns) for library in LIBRARIES if library.has_streams))


def check_stream(dataset: object) -> str | None:
    """Warn of each imported library whose streams are not known. Return why no worker can be replaced, if so."""
    list(functions_for_streams("prepare_worker", warns=True))
    why_unrecoverable = function_for(dataset, "why_unrecoverable")
    return None if why_unrecoverable is None else why_unrecoverable(dataset)
