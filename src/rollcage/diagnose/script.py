"""Writes out a dataset and one of its tasks as the source of a script. This runs in a trial.

Installed code is imported. What the user's own script defines is copied, since importing that might start
the training. Data stands as literals where it is small, and otherwise in a pickle beside the script.
"""

from __future__ import annotations

import ast
import ctypes
import functools
import inspect
import io
import os
import pathlib
import pickle
import pkgutil
import sys
import textwrap
import types
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import torch

from rollcage import _stdlib
from rollcage.capture.evidence import SECRET
from rollcage.dataset import pickling, sample_names
from rollcage.records.incident import Frame
from rollcage.records.messages import is_users
from rollcage.records.protocol import WorkerConfig
from rollcage.transport.tasks import is_batch

FORMS = ("rows", "tables", "pickle")
"""These are the forms of a script, shortest first.

"rows" has only these samples' rows of the dataset's tables, "tables" has the whole tables, and "pickle" has the dataset
as one pickle.
"""
DATA_SUFFIX = ".pickle"

_MOST_DATA = 32 << 20
_LONGEST_LITERAL = 400
_REBUILD = """def rebuild(kind, **attributes):
    thing = object.__new__(kind)
    vars(thing).update(attributes)
    return thing"""
_LOAD = f'data = pickle.loads(pathlib.Path(__file__).with_suffix("{DATA_SUFFIX}").read_bytes())'


@dataclass(frozen=True)
class Request:
    """Says which pickled task a script loads, what its heading is, and whether it collates the samples."""

    task: bytes
    title: str
    collate: bool


def compose(request: Request, form: str, config: WorkerConfig) -> tuple[str, bytes]:
    """Return the script, and the pickle that it needs, which may be empty."""
    task, dataset, writer = pickle.loads(request.task), config.dataset, _Writer()
    batched = is_batch(task, config.batched)
    keys = (task.tolist() if hasattr(task, "tolist") else list(task)) if batched else [task]
    data = io.BytesIO()
    if form == "pickle":
        cloudpickle.register_pickle_by_value(pickling)
        pickling.dump({**config.users_parts, "task": task}, data, _MOST_DATA, may_import=False)
        sampling = (
            'batch_sampler=[data.pop("task")]' if config.batched else 'batch_size=None, sampler=[data.pop("task")]'
        )
        writer.imports.add("import torch")
        work = [f"list(torch.utils.data.DataLoader({sampling}, num_workers=1, multiprocessing_context='fork', **data))"]
    else:
        found = [sample_names.beneath(dataset, key) for key in keys]
        if form == "rows" and len({id(inner) for inner, _ in found}) == 1:
            dataset, keys = found[0][0], [key for _, key in found]
            writer.sparse = dataset, keys
        work = [f"dataset = {writer.source(dataset)}", f"keys = {writer.source(keys)}"]
        if config.worker_init_fn is not None and form != "rows":
            work.append(f"{writer.source(config.worker_init_fn)}(0)")
        in_bulk = batched and getattr(dataset, "__getitems__", None)
        work.append("samples = dataset.__getitems__(keys)" if in_bulk else "samples = [dataset[key] for key in keys]")
        if request.collate:
            work.append(f"{writer.source(config.collate_fn)}({'samples' if batched else 'samples[0]'})")
        writer.dump(data)
    return writer.text(request.title, work, needs_data=bool(data.tell())), data.getvalue()


class _Writer:
    """Turns objects into source code, and collects the imports, definitions and pickled data that this needs."""

    def __init__(self) -> None:
        self.imports = {"import faulthandler"}
        self.sparse: tuple[Any, list[Any]] = (None, [])
        """This has a dataset and some of its keys. Only their rows of its tables are written."""
        self._definitions: dict[str, str] = {}
        self._begun: set[str] = set()
        self._data: list[Any] = []
        self._needs_path = False

    def text(self, title: str, work: list[str], needs_data: bool) -> str:
        """Return the whole script, which ends with the lines in `work`."""
        versions = f"Python {sys.version.split()[0]}, torch {torch.__version__}, run in {os.getcwd()}"
        if needs_data:
            self.imports |= {"import pathlib", "import pickle"}
        own = [
            entry or os.getcwd()
            for entry in sys.path
            if is_users(Frame("", f"{entry}/")) and os.path.isdir(entry or ".")
        ]
        path = [f"import sys\n\nsys.path[:0] = {own!r}"] if self._needs_path or needs_data else []
        head = ["\n".join(f"# {line}" for line in [*textwrap.wrap(title, 110), versions])]
        head += ["from __future__ import annotations"] * bool(self._definitions)
        head += [*path, "\n".join(sorted(self.imports, key=lambda line: (line[0] != "i", line)))]
        early = [text for text in self._definitions.values() if "data[" not in text.partition("\n")[0]]
        late = [text for text in self._definitions.values() if text not in early]
        tail = "\n".join(["faulthandler.enable()", *[_LOAD] * needs_data, *late, *work])
        return "\n\n\n".join(["\n\n".join(head), *early, tail]) + "\n"

    def dump(self, file: io.BytesIO) -> None:
        """Pickle the objects that could not be written as source."""
        writer = self

        class Pickler(pickle.Pickler):
            """Refers to a script's classes and functions by the copies that the writer makes of them."""

            def reducer_override(self, thing: Any) -> Any:
                if isinstance(thing, np.ndarray) and thing.nbytes > _MOST_DATA:
                    raise pickling.NotPortable("its data is too large")
                if _is_definition(thing) and thing.__module__ in pickling.scripts:
                    return pkgutil.resolve_name, (f"__main__:{writer.source(thing)}",)
                return NotImplemented

        done = 0
        while done < len(self._data):  # A definition that the data needs may need more data.
            done = len(self._data)
            file.seek(0)
            Pickler(file, 4).dump(list(self._data))
        if file.tell() > _MOST_DATA:
            raise pickling.NotPortable("its data is too large")

    def source(self, thing: Any) -> str:
        """Return an expression that rebuilds the object in the script."""
        if _is_definition(thing):
            return self._definition(thing)
        if isinstance(thing, types.MethodType):
            return f"{self.source(thing.__self__)}.{thing.__name__}"
        if isinstance(thing, functools.partial):
            named = [f"{name}={self.source(value)}" for name, value in thing.keywords.items()]
            return self._call("functools.partial", *map(self.source, (thing.func, *thing.args)), *named)
        if isinstance(thing, ctypes.CDLL):
            path = _stdlib.library_path(thing)
            return self._call("ctypes.CDLL", repr(os.fspath(path) if path else None))
        if thing is self.sparse[0] or (
            _is_users(type(thing)) and not any("__new__" in vars(base) for base in type(thing).__mro__[:-1])
        ):
            return self._instance(thing)
        literal = self._literal(thing)
        if literal is not None and len(literal) <= _LONGEST_LITERAL:
            return literal
        # A tensor is cloned, so that the pickle does not hold all that it is a view of.
        self._data.append(thing.clone() if isinstance(thing, torch.Tensor) else thing)
        return f"data[{len(self._data) - 1}]"

    def _call(self, function: str, *arguments: str) -> str:
        self.imports.add(f"import {function.partition('.')[0]}")
        return f"{function}({', '.join(arguments)})"

    def _literal(self, thing: Any) -> str | None:
        if thing is None or type(thing) in (bool, int, str, bytes, range):
            return repr(thing)
        if type(thing) is float:
            return repr(thing) if np.isfinite(thing) else f"float('{thing}')"
        if isinstance(thing, pathlib.PurePath):
            return self._call("pathlib.Path", repr(str(thing)))
        if type(thing) in (np.ndarray, torch.Tensor) and 0 < np.prod(thing.shape) <= 32:
            if type(thing) is torch.Tensor:
                return self._call("torch.tensor", self.source(thing.tolist()), f"dtype={thing.dtype}")
            return self._call("numpy.array", self.source(thing.tolist()), repr(str(thing.dtype)))
        if type(thing) in (list, tuple) and len(thing) <= 32:
            items = ", ".join(map(self.source, thing))
            return f"[{items}]" if type(thing) is list else f"({items}{',' * (len(thing) == 1)})"
        if type(thing) is set and len(thing) <= 32:
            return "{" + ", ".join(map(self.source, thing)) + "}" if thing else "set()"
        if type(thing) is dict and len(thing) <= 32:
            return (
                "{" + ", ".join(f"{self.source(key)}: {self._value(key, value)}" for key, value in thing.items()) + "}"
            )
        return None

    def _value(self, name: object, value: Any) -> str:
        """Return the source of a named value, but hide a string whose name suggests a secret."""
        return "'(hidden)'" if isinstance(value, str) and SECRET.search(str(name)) else self.source(value)

    def _instance(self, thing: Any) -> str:
        dataset, keys = self.sparse
        lines = [self.source(type(thing))]
        for name, value in vars(thing).items():
            if thing is dataset and _is_table_of(dataset, value, keys):
                value = {key: value[key] for key in keys}
            lines.append(f"{name}={self._value(name, value)}")
        self._definitions["rebuild"] = _REBUILD
        short = f"rebuild({', '.join(lines)})"
        return short if len(short) <= 100 else "rebuild(\n" + textwrap.indent(",\n".join(lines), "    ") + ",\n)"

    def _definition(self, thing: Any) -> str:
        """Import or copy a class or a function, and return its name."""
        name: str = thing.__qualname__
        if "<" in name:
            raise pickling.NotPortable(f"{name} has no name to be called by")
        if thing.__module__ not in pickling.scripts:
            self._needs_path |= _is_users(thing)
            self.imports.add(f"from {thing.__module__} import {name.partition('.')[0]}")
        elif name not in self._begun:
            self._begun.add(name)
            text, scope = textwrap.dedent(inspect.getsource(thing)).rstrip(), vars(sys.modules[thing.__module__])
            for used in dict.fromkeys(node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)):
                if used in scope and used not in self._begun and not used.startswith("__"):
                    self._global(used, scope[used], text)
            self._definitions[name] = text
        return name

    def _global(self, name: str, value: Any, user: str) -> None:
        """Import or define a global that the source code in `user` refers to."""
        if isinstance(value, types.ModuleType):
            self._needs_path |= is_users(Frame("", getattr(value, "__file__", None)))
            self.imports.add(f"import {value.__name__}" + f" as {name}" * (name != value.__name__))
            # The code may use a submodule, such as scipy.sparse, which `import scipy` may not load.
            for node in ast.walk(ast.parse(user)):
                dotted = ast.unparse(node) if isinstance(node, ast.Attribute) else ""
                if dotted.startswith(f"{value.__name__}.") and dotted in sys.modules:
                    self.imports.add(f"import {dotted}")
        elif (source := self._value(name, value)) != name:
            self._begun.add(name)
            self._definitions[name] = f"{name} = {source}"


def _is_definition(thing: Any) -> bool:
    return isinstance(thing, type | types.FunctionType | pickling.Memoised)


def _is_users(definition: Any) -> bool:
    module = definition.__module__
    return module in pickling.scripts or is_users(Frame("", getattr(sys.modules.get(module), "__file__", None)))


def _is_table_of(dataset: Any, value: Any, keys: list[Any]) -> bool:
    if type(value) is dict:
        return all(isinstance(key, int | str) and key in value for key in keys)
    rows = isinstance(value, list | tuple) or (isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 0)
    return rows and all(type(key) is int for key in keys) and hasattr(dataset, "__len__") and len(value) == len(dataset)
