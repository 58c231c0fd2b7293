"""Puts guards into WebDataset's pipelines, which are lists of stages that each take an iterator and return one.

A guard goes before each run of stages that take one sample at a time, such as `decode`, `to_tuple` and `map_tuple`. So
a failure in any of them is known by the shard and the key that the sample had at the start of the run.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

from webdataset import filters, pipeline, shardlists

from rollcage.capture import counting
from rollcage.worker.record_kinds import RecordKind
from rollcage.worker.stream_steps import StreamSteps

_ONE_AT_A_TIME = frozenset(
    "_decode _xdecode _map _map_dict _map_tuple _to_tuple _select _rename _rename_keys _extract_keys".split()  # noqa: SIM905
)
_BATCHING, _UNBATCHING = ("_batched",), ("_unbatched", "_unlisted")
_OF_PLAIN_ITERATORS = ("builtins", "itertools", "rollcage")
_PASSING = ("reraise_exception", "warn_and_continue", "ignore_and_continue")
"""With any other handler, an exception may end the stage, which a stage that is run for each sample cannot show."""


class _Samples(RecordKind):
    """Names a sample by its shard and its key."""

    is_unique = True

    def __init__(self, has_fixed_length: bool, may_be_other: bool, why_none_is_left_out: str | None) -> None:
        self.has_fixed_length, self.why_none_is_left_out = has_fixed_length, why_none_is_left_out
        self._may_be_other = may_be_other

    def names(self, record: Any) -> tuple[str, str] | None:
        if type(record) is dict and type(key := record.get("__key__")) is str:
            if type(url := record.get("__url__")) is str:
                return (name := f"shard={_shard_of(url)}, key={key!r}"), name
            return "", f"key={key!r}"
        return None if self._may_be_other else ("", "")

    def quarantine_key(self, record: Any, key: str) -> str | None:
        return key or None


@functools.lru_cache(256)
def _shard_of(url: str) -> str:
    """Return the shard's name without the command or the query around it, which may hold a token."""
    words = [word.strip("'\"") for word in url.removeprefix("pipe:").split()] if url.startswith("pipe:") else [url]
    shard = next((word for word in words if ".tar" in word or ".tgz" in word or "://" in word), url)
    name, _, query = shard.partition("?") if "://" in shard else (shard, "", "")
    return repr(shard if query and ".t" not in name.rpartition("/")[2] else name)


def _function_of(stage: Any) -> Any:
    return stage.f if isinstance(stage, filters.FilterFunction) else stage


def _own_name(stage: Any) -> str | None:
    """Return the name of one of the library's own stages, and None for any other."""
    function = _function_of(stage)
    is_own = str(getattr(function, "__module__", "")).startswith("webdataset.")
    return str(getattr(function, "__name__", type(function).__name__)) if is_own else None


def _runs(stages: list[Any]) -> Iterator[tuple[int, list[Any]]]:
    """Yield the stages with their indices. Those in a row that take one sample at a time are yielded together."""
    start = 1
    for end in range(2, len(stages) + 1):
        if end == len(stages) or not {_own_name(stages[end - 1]), _own_name(stages[end])} <= _ONE_AT_A_TIME:
            yield start, stages[start:end]
            start = end


def _can_run_alone(stage: Any) -> bool:
    if _own_name(stage) not in _ONE_AT_A_TIME:
        return False
    handlers = stage.args[1:] if _own_name(stage) == "_map" else ()
    handlers += (stage.kw["handler"],) if "handler" in stage.kw else ()
    return all(_own_name(handler) in _PASSING for handler in handlers)


def _is_plain_iterator(source: Any) -> bool:
    return isinstance(source, Iterator) and type(source).__module__.partition(".")[0] in _OF_PLAIN_ITERATORS


def _why_none_is_left_out(stage: Any) -> str | None:
    """Return the reason, if a stage of the user's goes by the positions of its samples."""
    function = _function_of(stage)
    while isinstance(function, functools.partial):
        function = function.func
    methods = (getattr(function, name, None) for name in ("run", "__call__"))
    code = next(filter(None, (getattr(one, "__code__", None) for one in (function, *methods))), None)
    if code is None or (found := counting.in_stage(code)) is None:
        return None
    return (
        f"{found} of {os.path.basename(code.co_filename)} goes by the samples' positions, which leaving one out would "
        "shift. Move the code that fails out of that stage, into a map() after it."
    )


def _let_go(steps: StreamSteps, records: Any) -> Iterator[Any]:
    """Yield the records as no longer in hand, since a failure in collating them is not the last one's fault."""
    for record in records:
        steps.guards.marks.clear()
        yield record


def _through(dataset: Any, stages: list[Any], records: Any) -> Any:
    return functools.reduce(lambda source, stage: dataset.invoke(stage, source), stages, records)


def _one_pass(steps: StreamSteps, dataset: Any) -> Any:
    """Do as `DataPipeline.iterator1` does, with guards."""
    first = dataset.pipeline[0]
    is_endless = isinstance(first, shardlists.ResampledShards) and first.nshards == sys.maxsize
    has_fixed_length = is_endless or dataset.repetitions == sys.maxsize
    source, is_batched = dataset.invoke(first), hasattr(first, "batch_size")
    # Until a stage is known to have made samples, what passes may be shards, or batches from another pipeline.
    has_samples = False
    origin = _shard_of(urls[0]) if isinstance(urls := getattr(first, "urls", None), list) and urls else ""
    for index, stages in _runs(dataset.pipeline):
        name = _own_name(stages[0])
        if is_batched or not (name is None or name in _ONE_AT_A_TIME):
            is_batched = name in _BATCHING or (is_batched and name not in _UNBATCHING)
            has_samples |= name in ("group_by_keys", "tarfile_samples")
            source = _through(dataset, stages, _let_go(steps, source) if name in _BATCHING else source)
            continue
        if name is None and not _is_plain_iterator(source):  # The stage may need more of it than a guard has.
            source, has_samples = _through(dataset, stages, source), False
            continue
        kind = _Samples(has_fixed_length, not has_samples, None if name else _why_none_is_left_out(stages[0]))
        guard = steps.guard(f"{origin} {index}", kind, iter(source))
        if has_samples and steps.maps_in_place(guard) and all(map(_can_run_alone, stages)):
            source = steps.mapped(guard, functools.partial(_alone, dataset, stages))
        else:
            source = _through(dataset, stages, guard)
        has_samples &= name is not None
    return source


def _alone(dataset: Any, stages: list[Any], record: Any) -> list[Any]:
    return list(_through(dataset, stages, iter([record])))


def prepare_worker(steps: StreamSteps) -> None:
    """Have every pipeline in this process use guards, also one inside a mix or another dataset."""
    pipeline.DataPipeline.iterator1 = lambda dataset: _one_pass(steps, dataset)


def wrapped_error(error: Exception) -> BaseException | None:
    """Return the decoder's own exception, if `decode` has wrapped it in this one."""
    return error.__cause__ if type(error).__name__ == "DecodingError" else None
