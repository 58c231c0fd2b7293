"""Checks the installed packages for builds against another torch or NumPy, and for runtimes that come twice."""

from __future__ import annotations

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from packaging.requirements import Requirement

from rollcage.machine import installed, known
from rollcage.machine.installed import NativeFile
from rollcage.machine.kernel import text
from rollcage.machine.libraries import some
from rollcage.records.profile import NOTE, WARNING, CheckResult

RUNTIMES = {
    "OpenMP": re.compile(r"lib(gomp|iomp5|omp)[-.]"),
    "BLAS": re.compile(r"lib(scipy_)?(openblas|mkl_rt|blis)"),
    "FFmpeg": re.compile(r"libavcodec[-.]"),
}
_OPENMP_SOURCE = "https://github.com/joblib/threadpoolctl/blob/master/multiple_openmp.md"
_MOST_READ = 128 << 20
_TABLES = 4 << 20
"""This much is read from each end of a file. The names of the libraries that it needs lie near its start, or at its
end after patchelf."""


def rebuild(package: str) -> str:
    """Return the advice for a package that was built against another torch or NumPy."""
    return f"Install a build of {package} for these versions, as with: pip install --upgrade {package}"


def unmet_requirements(files: Sequence[NativeFile]) -> Iterator[CheckResult]:
    """Find packages that ask for another torch or NumPy than the installed one.

    Only packages with native code are checked, because for those another version can mean a crash.
    """
    present = installed.distributions()
    for package in sorted({file.package for file in files if file.package}):
        version, folder = present[package]
        for line in re.findall(r"^Requires-Dist: *((?:torch|numpy)\b.*)", text(folder / "METADATA"), re.M | re.I):
            with contextlib.suppress(ValueError, KeyError):
                wanted = Requirement(line)
                have = present[name := installed.normal(wanted.name)][0]
                applies = wanted.marker is None or wanted.marker.evaluate({"extra": ""})
                if applies and name in ("torch", "numpy") and not wanted.specifier.contains(have, prereleases=True):
                    seen = f"{package} {version} has native code and asks for {name}{wanted.specifier}, but {name} "
                    yield CheckResult(WARNING, "mismatched-build", seen + f"{have} is installed.", rebuild(package))


def _part(file: NativeFile, start: int, amount: int) -> bytes:
    """Read part of a file. A negative `start` counts from its end."""
    with contextlib.suppress(OSError), open(file.path, "rb") as opened:
        opened.seek(start if start >= 0 else max(0, os.path.getsize(file.path) + start))
        return opened.read(amount)
    return b""


def built_for_numpy_1(files: Sequence[NativeFile], numpy: str) -> Iterator[CheckResult]:
    """Find extensions that were compiled against NumPy 1, if NumPy 2 or later is installed.

    NumPy's headers put the name of the module to import into each extension, and 2.0 changed that name.
    """
    if known.release(numpy) < (2,):
        return
    old: defaultdict[str, list[str]] = defaultdict(list)
    for file in files:
        if file.package and file.package != "numpy" and not file.path.name.startswith("lib"):
            data = _part(file, 0, _MOST_READ)
            uses = len(data) < _MOST_READ and b"module compiled against ABI version" in data
            if uses and b"numpy.core._multiarray_umath" in data and b"numpy._core" not in data:
                old[file.package].append(file.name)
    for package, names in old.items():
        seen = f"{package} was compiled against NumPy 1 ({some(names)}), but NumPy {numpy} is installed."
        yield CheckResult(WARNING, "mismatched-build", seen, rebuild(package))


def torch_extensions(files: Sequence[NativeFile]) -> list[NativeFile]:
    """Return the files of other packages that link against torch."""
    others = (file for file in files if file.package and not re.match(r"torch$|nvidia-", file.package))
    return [file for file in others if any(b"libc10.so\0" in _part(file, at, _TABLES) for at in (0, -_TABLES))]


def copies(files: Sequence[NativeFile], loaded: Sequence[str]) -> Iterator[CheckResult]:
    """Find runtimes such as OpenMP that are installed more than once.

    Wheels usually bring their own copies, so only a pair that is known to clash gets a warning.
    """
    for runtime, pattern in RUNTIMES.items():
        found = {os.path.realpath(file.path): file for file in files if pattern.match(file.path.name)}
        if len(found) > 1:
            listed = ", ".join(f"{file.path.name} ({file.package or file.path.parent})" for file in found.values())
            seen = f"There are {len(found)} copies of {runtime}: {listed}. That is usual, and mostly harmless."
            fix = "Only if a crash is in one of them: import just one of these packages, or change their order."
            yield CheckResult(NOTE, "several-copies", seen, fix)
    names = {re.split(r"[-.]", os.path.basename(path))[0] for path in loaded}
    if names >= {"libomp", "libiomp5"}:
        seen = "Importing torch and NumPy loads both Intel's and LLVM's OpenMP, which together can crash or deadlock."
        yield CheckResult(WARNING, "several-copies", seen, "export MKL_THREADING_LAYER=GNU", _OPENMP_SOURCE)
