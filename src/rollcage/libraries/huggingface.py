"""Puts guards into the streams of Hugging Face's `datasets`, which are chains of objects that yield keys with rows.

Two kinds of object can fail on one row: that of `map` and `filter`, and the one that decodes images, audio and video.
The chain is built anew inside `__iter__`, so their classes are changed, in the worker alone. Each still runs the
library's own code, on a shallow copy of itself that reads from a guard.
"""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow
from datasets import iterable_dataset as library
from datasets.utils.sharding import _split_gen_kwargs

from rollcage.worker.record_kinds import RecordKind
from rollcage.worker.stream_steps import StreamSteps

_NAMING = ("id", "key", "uid", "uuid", "url", "uri", "path", "file", "filename", "file_name", "filepath")
_FILE_LISTS = ("base_files", "files", "filepaths", "tar_paths")
_MOST_COLUMNS, _LONGEST_VALUE = 2, 120
_REASON = "rollcage_leaves_none_out"

_Method = Callable[[Any], Iterator[Any]]


class _Origin(str):
    """Names a file and a row. It takes the place of the library's key, which is only ever passed on or joined."""

    __slots__ = ()


class _Rows(RecordKind):
    """Knows a row by the columns that look like names, and by its content. Its file and row are lost in a shuffle."""

    is_unique = True

    def __init__(self, stage: Any) -> None:
        self.why_none_is_left_out = vars(stage).get(_REASON)
        self._columns: list[str] | None = None

    def names(self, record: Any) -> tuple[str, str] | None:
        origin, row = record
        if type(row) is pyarrow.Table and len(row) != 1:
            return None
        if self._columns is None:
            self._columns = _naming_columns(self.content(record))
        key = ""
        for column in self._columns:
            value = _cell(row, column)
            if type(value) is int or (type(value) is str and len(value) <= _LONGEST_VALUE):
                key = f"{key}, {column}={value!r}" if key else f"{column}={value!r}"
        if type(origin) is _Origin:
            return key or "row", f"{origin}, {key}" if key else origin
        return key or "row", key

    def quarantine_key(self, record: Any, key: str) -> str | None:
        return None if (checksum := self.checksum(record)) is None else f"{key} #{checksum:08x}"

    def content(self, record: Any) -> Any:
        return record[1].to_pylist()[0] if type(record[1]) is pyarrow.Table else record[1]

    def detached(self, record: Any) -> Any:
        key, row = record
        return key, row.take([0]) if type(row) is pyarrow.Table and len(row) == 1 else copy.copy(row)


def _naming_columns(row: dict[str, Any]) -> list[str]:
    """Return the columns that seem to name a row, by their names alone. An image or a sound has a path within it."""
    return [
        column
        for column, value in row.items()
        if (isinstance(value, dict) and "path" in value) or column.strip("_").lower().rpartition("_")[2] in _NAMING
    ][:_MOST_COLUMNS]


def _cell(row: Any, column: str) -> Any:
    if type(row) is not pyarrow.Table:
        return value.get("path") if type(value := row.get(column)) is dict else value
    scalar = row[column][0]
    if isinstance(scalar, pyarrow.StructScalar):
        return scalar["path"].as_py() if scalar.is_valid and "path" in scalar.type.names else None
    return scalar.as_py() if pyarrow.types.is_integer(scalar.type) or isinstance(scalar, pyarrow.StringScalar) else None


class _Feed:
    """Stands for the object that a stage reads from, and gives it these records instead."""

    def __init__(self, inner: Any, records: Iterator[Any]) -> None:
        self._inner, self._records = inner, records
        self.iter_arrow = inner.iter_arrow and self._iter_arrow

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __iter__(self) -> Iterator[Any]:
        return self._records

    _iter_arrow = __iter__


def _run(method: _Method, stage: Any, state: Any, records: Iterator[Any]) -> Iterator[Any]:
    twin = copy.copy(stage)
    twin.ex_iterable, twin._state_dict = _Feed(stage.ex_iterable, records), state
    return method(twin)


def _depth(stage: Any) -> int:
    return 1 + _depth(stage.ex_iterable) if hasattr(stage, "ex_iterable") else 0


def _guarded(steps: StreamSteps, method: _Method, stage: Any, name: str, records: Any) -> Iterator[Any]:
    """Yield what the method yields, from rows that have passed a guard."""
    guard, clear = steps.guard(f"{name} {_depth(stage)}", _Rows(stage), iter(records)), steps.guards.marks.clear
    keys: list[Any] = [None]
    mask = getattr(stage, "mask_column_name", None)  # `filter` is a `map` that adds this column.

    def noting_keys() -> Iterator[Any]:
        for record in guard:
            keys[0] = record[0]
            yield record

    def apply(record: Any) -> list[Any]:
        rows = (row for _, row in _run(method, stage, None, iter([record])))
        return [(record[0], row) for row in rows if mask is None or row[mask]]

    if steps.maps_in_place(guard):
        for result in steps.mapped(guard, apply):
            clear()
            yield result
    else:  # `map` gives its rows numbers for keys, and the next stage is to know their origin too.
        for _, row in _run(method, stage, stage._state_dict, noting_keys()):
            clear()
            yield keys[0], row


def _leave_none_out(stage: Any, what: str) -> None:
    """Note on a stage and on all that it reads from, before they start, that the positions of their rows matter."""
    vars(stage)[_REASON] = (
        f"{what} goes by the rows' positions, which leaving one out would shift. Put the step that fails after it."
    )
    for inner in getattr(stage, "ex_iterables", [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []):
        _leave_none_out(inner, what)


def _side_by_side(method: _Method, stage: Any) -> Iterator[Any]:
    _leave_none_out(stage, "concatenate_datasets(axis=1)")
    return method(stage)


def _numbering(method: Callable[..., Iterator[Any]], stage: Any, **options: Any) -> Iterator[Any]:
    if stage.with_indices:
        _leave_none_out(stage, "add_column() or with_indices=True")
    return method(stage, **options)


def _mapping(steps: StreamSteps, method: _Method, stage: Any) -> Iterator[Any]:
    if stage.batched or inspect.iscoroutinefunction(stage.function):
        return method(stage)
    function = getattr(stage, "mask_function", stage.function)
    settings = {name: value for name, value in stage.fn_kwargs.items() if isinstance(value, str | int)}
    name = f"{getattr(function, '__name__', type(function).__name__)} {settings}"
    return _guarded(steps, method, stage, name, stage.ex_iterable)


def _decoding(steps: StreamSteps, method: _Method, stage: Any) -> Iterator[Any]:
    inner = stage.ex_iterable
    decodes = stage.features and any(stage.features._column_requires_decoding.values())
    # Tables of several rows are on their way to a batched `map`.
    if not decodes or isinstance(inner, _Feed) or (inner.iter_arrow and getattr(inner, "batch_size", None) != 1):
        return method(stage)
    if method.__name__ == "_iter_arrow":  # The caller decodes, so the row stays in hand.
        return _run(method, stage, None, steps.guard(f"tables {_depth(stage)}", _Rows(stage), inner._iter_arrow()))
    return _guarded(steps, method, stage, "decode", inner._iter_arrow() if inner.iter_arrow else inner)


def _files_of(source: Any) -> list[str | None]:
    """Return the start of an origin for each shard of a source, or None where its rows are not those of one file."""
    builder = getattr(getattr(source, "generate_tables_fn", None), "__self__", None)
    is_filtered = getattr(getattr(builder, "config", None), "filters", None) is not None
    starts: list[str | None] = []
    for shard in _split_gen_kwargs(source.kwargs, max_num_jobs=source.num_shards):
        files: list[Any] = next((shard[name] for name in _FILE_LISTS if isinstance(shard.get(name), list)), [])
        is_whole = len(files) == 1 and isinstance(files[0], str) and not any(shard.get("row_groups_list") or ())
        starts.append(f"file={str(files[0])!r}, row=" if is_whole and not is_filtered else None)
    return starts


def _rows_with_origins(method: _Method, source: Any) -> Iterator[Any]:
    files: list[str | None] = _files_of(source) if source._state_dict else []
    if not any(files):
        yield from method(source)
        return
    for key, row in method(source):
        state = source._state_dict
        file = files[state["shard_idx"]]
        yield _Origin(f"{file}{state['shard_example_idx'] - 1}") if file else key, row


def _tables_with_origins(method: _Method, stage: Any) -> Iterator[Any]:
    """Give origins to the tables of one row into which a stage cuts those of a source."""
    source, state = stage.ex_iterable, stage._state_dict
    if stage.batch_size != 1 or type(source) is not library.ArrowExamplesIterable or not state:
        yield from method(stage)
        return
    files, read, shift = _files_of(source), 0, 0

    def tables() -> Iterator[Any]:
        nonlocal read, shift
        for key, table in source.iter_arrow():
            read += len(table)
            shift = source._state_dict["shard_example_idx"] - read
            yield key, table

    # From a loaded state, the stage first passes over the rows that it had given.
    numbers = itertools.count(state["num_chunks_since_previous_state"])
    for (key, table), number in zip(_run(method, stage, state, tables()), numbers, strict=False):
        file = files[source._state_dict["shard_idx"]]
        yield _Origin(f"{file}{number + shift}") if file else key, table


def _wrap(kind: type, name: str, wrapper: Callable[..., Iterator[Any]]) -> None:
    method = inspect.unwrap(getattr(kind, name))
    setattr(kind, name, functools.wraps(method)(lambda stage, **options: wrapper(method, stage, **options)))


def prepare_worker(steps: StreamSteps) -> None:
    """Have every stream in this process use guards, also one inside another dataset."""
    _wrap(library.MappedExamplesIterable, "_iter", functools.partial(_mapping, steps))
    for name in ("__iter__", "_iter_arrow"):
        _wrap(library.MappedExamplesIterable, name, _numbering)
        _wrap(library.HorizontallyConcatenatedMultiSourcesExamplesIterable, name, _side_by_side)
    _wrap(library.FormattedExamplesIterable, "__iter__", functools.partial(_decoding, steps))
    _wrap(library.FormattedExamplesIterable, "_iter_arrow", functools.partial(_decoding, steps))
    _wrap(library.ExamplesIterable, "__iter__", _rows_with_origins)
    _wrap(library.ArrowExamplesIterable, "__iter__", _rows_with_origins)
    _wrap(library.RebatchedArrowExamplesIterable, "_iter_arrow", _tables_with_origins)
