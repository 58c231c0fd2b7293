"""A Python that lacks one of the private names in `_stdlib.py` still loads data, and no other file uses one."""

import ast
import multiprocessing.popen_fork
import os
import re
import subprocess
import sys

import pytest

from rollcage import _stdlib
from tests.test_project import MODULES, PACKAGE

NEEDED = [
    ("multiprocessing.process", "_process_counter"),
    ("multiprocessing.process", "_children"),
    ("multiprocessing.process", "_identity"),
    ("multiprocessing.process", "_popen"),
    ("multiprocessing.popen_fork", "finalizer"),
    ("multiprocessing.util", "_args"),
    ("multiprocessing.forkserver", "_forkserver"),
    ("multiprocessing.forkserver", "_forkserver_pid"),
]
OPTIONAL = [
    ("threading", "_bootstrap_inner"),
    ("multiprocessing.process,multiprocessing.popen_fork", "_bootstrap"),
    ("ctypes", "_Pointer"),
    ("ctypes", "_name"),
    ("", "_signal"),
]
DOCUMENTED = {"sys._current_frames", "sys._getframe", "sys._xoptions", "os._exit"}

JOB = """
import ctypes, importlib, multiprocessing, os, pathlib, sys, threading, warnings
import torch

# Each case goes on in a fork of its own, so that torch is imported only once.
for case in sys.argv[1:]:
    if not os.fork():
        break
    pathlib.Path(f"{case}.status").write_text(str(os.wait()[1]))
else:
    sys.exit()
for descriptor in (1, 2):
    os.dup2(os.open(f"{case}.{descriptor}", os.O_WRONLY | os.O_CREAT), descriptor)
modules, missing = case.split(":")

def rename(module, old):
    '''Give a name another spelling throughout a module, as a later Python might.'''
    classes = [one for one in vars(module).values() if getattr(one, "__module__", "") == module.__name__]
    instances = [multiprocessing.current_process()] if module is multiprocessing.process else []
    instances += [one for one in vars(module).values() if type(one) in classes]
    for owner in [module, *(one for one in classes if isinstance(one, type)), *instances]:
        for member in vars(owner).values():
            functions = [member.fget, member.fset] if type(member) is property else [member]
            for function in (one for one in functions if type(one) is type(rename)):
                names = tuple(name + "_2" * (name == old) for name in function.__code__.co_names)
                function.__code__ = function.__code__.replace(co_names=names)
        if old in vars(owner):
            setattr(owner, old + "_2", vars(owner)[old])
            delattr(owner, old)

for module in filter(None, modules.split(",")):
    rename(importlib.import_module(module), missing)
if missing == "_signal":
    signal_module, sys.modules["_signal"] = sys.modules["_signal"], None
    import rollcage.capture.handler
    sys.modules["_signal"] = signal_module

import rollcage
from rollcage.capture import handler, uncaught

warnings.simplefilter("always")
handler.cover_new_threads()
uncaught.hook_interpreter()
loader = rollcage.DataLoader(range(3), num_workers=1, multiprocessing_context="fork")
for _ in range(2):
    print(type(batches := iter(loader)).__module__.partition(".")[0], [batch.item() for batch in batches])
try:
    print(rollcage.scan(range(3), workers=1).scanned)
except RuntimeError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def run_without(tmp_path_factory):
    """Run every case, and return a function that gives one case's output and its warnings."""
    folder, cases = tmp_path_factory.mktemp("stdlib"), map(":".join, NEEDED + OPTIONAL)
    variables = {**os.environ, "ROLLCAGE_DIR": str(folder / "store")}
    subprocess.run([sys.executable, "-c", JOB, *cases], cwd=folder, env=variables, check=True, timeout=200)

    def result(modules, name):
        status, output, errors = ((folder / f"{modules}:{name}.{part}").read_text() for part in ("status", 1, 2))
        assert status == "0", errors
        return output.splitlines(), [line for line in errors.splitlines() if "rollcage does not" in line]

    return result


def test_this_python_is_recognised():
    assert _stdlib.unrecognised() is None


def test_a_method_that_another_library_has_wrapped_is_not_taken_for_a_change(monkeypatch):
    launch = multiprocessing.popen_fork.Popen._launch
    monkeypatch.setattr(multiprocessing.popen_fork.Popen, "_launch", lambda *arguments: launch(*arguments))
    assert _stdlib.unrecognised() is None


@pytest.mark.processes
@pytest.mark.parametrize(("modules", "name"), NEEDED)
def test_without_a_needed_name_a_loader_gets_torchs_iterator_and_one_warning(modules, name, run_without):
    (*epochs, refusal), (warning,) = run_without(modules, name)
    assert epochs == ["torch [0, 1, 2]"] * 2
    assert all(f".{name} is missing. Upgrade rollcage" in text for text in (warning, refusal))


@pytest.mark.processes
@pytest.mark.parametrize(("modules", "name"), OPTIONAL)
def test_without_an_optional_name_a_loader_keeps_our_iterator(modules, name, run_without):
    assert run_without(modules, name) == (["rollcage [0, 1, 2]", "rollcage [0, 1, 2]", "3"], [])


def private_uses(source):
    """Yield the private names that are reached through a standard module, and the known ones on any other object."""
    nodes, standard = list(ast.walk(ast.parse(source))), set()
    known = {name for _, name in NEEDED + OPTIONAL if name.startswith("_")}
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if path.partition(".")[0] in sys.stdlib_module_names:
                standard.add(alias.asname or alias.name.partition(".")[0])
                yield from [path] if re.search(r"(^|\.)_(?!_)", path) else []
    for node in nodes:
        if isinstance(node, ast.Attribute) and re.match("_(?!_)", node.attr):
            path = ast.unparse(node)
            is_known = node.attr in known and ast.unparse(node.value) != "self"
            if is_known or (re.fullmatch(r"[\w.]+", path) and path.partition(".")[0] in standard):
                yield from {path} - DOCUMENTED
        elif isinstance(node, ast.Constant) and node.value in known:
            yield node.value


@pytest.mark.parametrize(
    "source",
    ["import _thread", "from os import _fspath", "import threading as t; t._active", "a._popen", "getattr(a, '_args')"],
)
def test_the_search_sees_each_way_of_using_a_private_name(source):
    assert list(private_uses(source))


def test_the_standard_librarys_private_names_are_used_in_one_place():
    uses = {str(path.relative_to(PACKAGE)): list(private_uses(path.read_text())) for path in MODULES}
    assert uses.pop("_stdlib.py")
    assert {path: names for path, names in uses.items() if names} == {}
