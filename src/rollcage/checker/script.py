"""Reads what the user's code says about the parts of the job that a check does not run, such as its training loop."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import inspect
import re
import sys
import types
from pathlib import Path
from typing import Any

from rollcage.checker.pipeline import Pipeline
from rollcage.dataset import reachable, target
from rollcage.records import messages
from rollcage.records.incident import Frame

_STARTS_RANKS = frozenset({"init_process_group", "DistributedDataParallel"})
_FRAMEWORKS = frozenset({"accelerate", "deepspeed", "ignite", "lightning", "pytorch_lightning", "ray", "Trainer"})
"""These give a loader to the ranks themselves, and call `set_epoch`."""
_ABOUT_RANKS = re.compile(r"rank|world|replica|shard_?(id|index)|num_shards|node", re.IGNORECASE)
_MOST_MODULES = 500


@dataclasses.dataclass(frozen=True)
class Script:
    """Describes the file that defines the target."""

    name: str = "the target's file"
    starts_ranks: bool = False
    """This is true if the file sets up a process group, and leaves the loader to no framework."""
    has_training_loop: bool = False
    may_call_set_epoch: bool = False
    has_parameters: bool = False
    """This is true if the target is a function that the job may call with other arguments than its defaults."""
    has_default_rank: bool = False
    """This is true if one of those is a rank, for which the target is called with a fixed number."""
    may_be_given_rank: bool = True
    """This is true unless the job has no visible way to tell the target its rank, other than being asked for it."""


def of(given: Any, pipeline: Pipeline) -> Script:
    """Describe the file of a target that has been resolved in this process."""
    maker = target.named(given) if isinstance(given, str) else given
    module = target.module_of(given) if isinstance(given, str) else sys.modules.get(getattr(given, "__module__", ""))
    if not (file := _users_file(module)) or not (isinstance(given, str) or inspect.isroutine(given)):
        return Script()
    names = _names_in(file)
    others = list(filter(None, map(_users_file, list(sys.modules.values()))))
    has_framework = bool(names & _FRAMEWORKS)
    parameters = list(inspect.signature(maker).parameters.values()) if type(maker) is types.FunctionType else []
    return Script(
        name=messages.file_name(file),
        starts_ranks=bool(names & _STARTS_RANKS) and not has_framework,
        has_training_loop="backward" in names and len(others) <= _MOST_MODULES,
        may_call_set_epoch=has_framework or any("set_epoch" in _names_in(one) for one in others[:_MOST_MODULES]),
        has_parameters=bool(parameters),
        has_default_rank=any(type(one.default) is int and _ABOUT_RANKS.search(one.name) for one in parameters),
        may_be_given_rank=bool(parameters) or _may_be_given_rank(maker, pipeline),
    )


def _users_file(module: object) -> str | None:
    file = reachable.attributes_of(module).get("__file__")
    return file if isinstance(file, str) and file.endswith(".py") and messages.is_users(Frame("", file)) else None


def _names_in(file: str) -> set[str]:
    """Return the variables, attributes and imported packages that a source file names."""
    names = set()
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(Path(file).read_bytes())):
            if isinstance(node, ast.Name | ast.Attribute):
                names.add(node.id if isinstance(node, ast.Name) else node.attr)
            elif isinstance(node, ast.alias | ast.ImportFrom):
                names.add((node.name if isinstance(node, ast.alias) else node.module or "").partition(".")[0])
    return names


def _may_be_given_rank(maker: Any, pipeline: Pipeline) -> bool:
    names = [name for part in pipeline.objects.values() for name in reachable.attributes_of(part) if _is_users(part)]
    if type(maker) is types.FunctionType:
        names += reachable.names_in(maker.__code__)
    codes = [part.__code__ for part in pipeline.objects.values() if type(part) is types.FunctionType]
    names += [name for code in codes if messages.is_users(Frame("", code.co_filename)) for name in code.co_names]
    # A library's dataset may have a method with which the script divides it later.
    return not _is_users(pipeline.dataset) or any(_ABOUT_RANKS.search(name) for name in names)


def _is_users(thing: object) -> bool:
    return reachable.is_users_class(thing if isinstance(thing, type) else type(thing))
