"""Imports torch in another process, which may crash or hang, and tries the extensions that link against it."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from rollcage.machine import builds, facts
from rollcage.machine.installed import NativeFile
from rollcage.records import settings
from rollcage.records.profile import ERROR, NOTE, WARNING, CheckResult
from rollcage.records.words import signal_name

_SECONDS = 60
_SHORTEST_SECRET = 8
_PROGRAM = """
import sys
sys.path[:] = filter(None, sys.path)
import ctypes, json, multiprocessing, os, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
answers = open(os.dup(1), "w")
os.dup2(2, 1)
def tell(**fields):
    print(json.dumps(fields), file=answers, flush=True)
tell(start_method=multiprocessing.get_all_start_methods()[0])
import numpy
tell(numpy=True)
import torch
torch.from_numpy(numpy.ones(2)).sum()
with open("/proc/self/maps", errors="replace") as maps:
    tell(loaded=sorted({line[line.index("/"):].strip() for line in maps if "/" in line and ".so" in line}))
for path in sys.argv[1:]:
    if not (child := os.fork()):
        try:
            ctypes.CDLL(path, os.RTLD_NOW)
        except OSError as error:
            tell(**{path: str(error)})
        finally:
            os._exit(0)
    os.waitpid(child, 0)
tell(finished=True)
os._exit(0)
"""
_TORCHS_SYMBOL = re.compile(r"undefined symbol: (_Z[A-Z]*(?:3c10|2at|5torch|6caffe2)\w*)")


class Probe:
    """Runs the test process from construction until `finish`, so that the caller can do other work meanwhile."""

    def __init__(self, extensions: Sequence[NativeFile]) -> None:
        self._extensions = extensions
        self._answers: dict[str, Any] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._start_error = ""
        command = [sys.executable, "-X", "faulthandler", "-c", _PROGRAM, *(str(file.path) for file in extensions)]
        # The variable is removed, or a crash of the probe would become an incident under `rollcage run`.
        environment = {name: value for name, value in os.environ.items() if name != settings.VARIABLE}
        # MKL fails in a working directory that has been deleted.
        folder = None if os.path.exists(os.path.realpath("/proc/self/cwd")) else "/"
        try:
            self._process = subprocess.Popen(
                command,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        except OSError as error:
            self._start_error = f"no process could be started ({error.strerror})"

    @property
    def loaded(self) -> list[str]:
        return list(self._answers.get("loaded", []))

    @property
    def start_method(self) -> str | None:
        return self._answers.get("start_method")

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()

    def finish(self) -> list[CheckResult | str]:
        """Wait for the process, and return its findings and a sentence for whatever it could not check."""
        if self._process is None:
            return [f"Importing torch: {self._start_error}."]
        try:
            output, errors = self._process.communicate(timeout=_SECONDS)
        except subprocess.TimeoutExpired as late:
            output, errors = late.stdout or b"", b""
        for line in output.splitlines():
            if line.startswith(b'{"') and line.endswith(b"}"):  # A start-up hook may have printed too.
                self._answers |= json.loads(line)
        return list(self._results(self._process.poll(), errors.decode(errors="replace")))

    def _results(self, status: int | None, errors: str) -> Iterator[CheckResult | str]:
        if self.start_method == "fork":
            seen = "Workers start by fork unless the job chooses otherwise, and some libraries do not survive that."
            yield CheckResult(
                NOTE, "start-method", seen, "Only if `rollcage why` says so: rollcage run --start-method spawn"
            )
        if not self.loaded:
            module = "torch" if "numpy" in self._answers else "numpy"
            yield _failure(module, status, errors) if status else f"Importing {module}: not done in {_SECONDS} s."
        if self._extensions and "finished" not in self._answers:
            yield "Whether extensions were built against this torch: they could not be loaded with it."
        results: dict[str, CheckResult | str] = {}
        for file in self._extensions:
            package, error = file.package or file.name, self._answers.get(str(file.path))
            if symbol := _TORCHS_SYMBOL.search(error or ""):
                seen = f"{file.name} of {package} was built against another torch: this one lacks {symbol[1][:100]}."
                results[package] = CheckResult(WARNING, "mismatched-build", seen, builds.rebuild(package))
            # This is no finding, because the package may load what the file needs first, or never use the file.
            elif error:
                results.setdefault(package, f"Whether {file.name} fits this torch: {_without_values(error)}.")
        yield from results.values()


def _without_values(message: str) -> str:
    """Replace the values of environment variables in a message with their names.

    An error may quote a variable that profiles must not show, and users share their profiles.
    """
    names = {value: name for name, value in os.environ.items() if name not in facts.VARIABLES}
    for value in sorted(names, key=len, reverse=True):
        if len(value) >= _SHORTEST_SECRET and not os.path.isdir(value):
            message = message.replace(value, f"${names[value]}").replace(repr(value)[1:-1], f"${names[value]}")
    return message


def _failure(module: str, status: int, errors: str) -> CheckResult:
    if status < 0:
        frame = re.search(r'File "(/[^"]+)", line (\d+)', errors.partition("(most recent call first)")[2])
        how = f"ends with {signal_name(-status)}" + (f", at {frame[1]}:{frame[2]}" if frame else "")
    else:
        how = "fails: " + (_without_values(errors).strip().splitlines() or [f"status {status}"])[-1][:300].rstrip(".")
    fix = f"See where with `python -X faulthandler -c 'import {module}'`, and install that package again."
    return CheckResult(ERROR, f"{module}-import", f"Importing {module} {how}.", fix)
