"""Finds the stages of a WebDataset pipeline that map one sample at a time, as webdataset 1.0 builds them.

The library is never imported here. A stage that is not recognised is left as it is, so its exceptions reach the loop.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

_MAPPING = ("_map", "_decode", "_map_dict", "_map_tuple")


def _is_instance(thing: object, module: str, name: str) -> bool:
    return isinstance(thing, getattr(sys.modules.get(f"webdataset.{module}"), name, ()))


def _is_one_of(function: Any, *names: str) -> bool:
    return str(getattr(function, "__module__", "")).startswith("webdataset.") and (
        getattr(function, "__name__", None) in names
    )


def mapping_stages(dataset: Any) -> Iterator[int]:
    """Yield the index in `dataset.pipeline` of each mapping stage that re-raises, and that gets single samples."""
    is_batched = False
    for index, stage in enumerate(dataset.pipeline if _is_instance(dataset, "pipeline", "DataPipeline") else ()):
        if not _is_instance(stage, "filters", "FilterFunction"):
            is_batched |= hasattr(stage, "pipeline") or hasattr(stage, "batch_size")  # It may yield batches.
        elif _is_one_of(stage.f, "_batched", "_unbatched", "_unlisted"):
            is_batched = _is_one_of(stage.f, "_batched")
        elif _is_one_of(stage.f, *_MAPPING) and not is_batched:
            handlers = [*stage.args[1:]] if _is_one_of(stage.f, "_map") else []
            handlers += [stage.kw["handler"]] if "handler" in stage.kw else []
            if all(_is_one_of(handler, "reraise_exception") for handler in handlers):
                yield index


def original(error: Exception) -> BaseException:
    """Return the decoder's own exception if `decode` has wrapped it, and otherwise the exception itself."""
    return (_is_instance(error, "autodecode", "DecodingError") and error.__cause__) or error


def name_of(record: Any) -> str | None:
    """Return the shard and the key of a sample, if it still has them."""
    if not isinstance(record, dict):
        return None
    fields = {"shard": record.get("__url__"), "key": record.get("__key__")}
    return ", ".join(f"{name}={value!r}" for name, value in fields.items() if isinstance(value, str)) or None
