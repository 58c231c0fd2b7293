"""Makes the full profile of this machine, for `rollcage doctor`."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from rollcage.machine import builds, checks, facts, installed, libraries, stacks
from rollcage.machine.kernel import text
from rollcage.machine.probe import Probe
from rollcage.records.incident import Incident
from rollcage.records.profile import Profile
from rollcage.records.words import counted

_SYSTEM = re.compile(r"(libc|libm|libstdc\+\+|libgcc_s|libcuda)[-.]")


def examine(incidents: Sequence[Incident], hashing_seconds: float) -> Profile:
    """Profile and check this machine. The libraries that this host's `incidents` passed through are hashed first."""
    profile = facts.read()
    ours = [incident for incident in incidents if incident.host == profile.host]
    owned = list(installed.native_files())
    with contextlib.closing(Probe(builds.torch_extensions(owned))) as probe:
        profile = profile.with_results(checks.of(profile))
        files = [*libraries.at(stacks.libraries_in(ours), owned), *libraries.by_size(owned)]
        profile = libraries.hashed(profile, files, hashing_seconds)
        results = [
            *builds.unmet_requirements(owned),
            *builds.built_for_numpy_1(owned, profile.packages.get("numpy", "")),
            *probe.finish(),
        ]
    shared = libraries.at(_shared(probe.loaded), owned)
    profile = libraries.hashed(profile, [file for file in shared if file.package is None], hashing_seconds)
    results += builds.copies([*owned, *shared], probe.loaded)
    unlisted = [name for name, (_, folder) in installed.distributions().items() if not (folder / "RECORD").exists()]
    if unlisted:
        names = ", ".join(unlisted[:5]) + ", ..." * bool(unlisted[5:])
        results.append(f"The libraries of {counted(len(unlisted), 'package')} with no list of files: {names}.")
    system = profile.system | ({"start_method": probe.start_method} if probe.start_method else {})
    return msgspec.structs.replace(profile, system=system, crashed_in=stacks.names_in(ours)).with_results(results)


def _shared(loaded: Sequence[str]) -> list[str]:
    """Return the paths of libraries that no wheel brings: the system's, conda's and the preloaded ones."""
    mapped = re.findall(r" (/.*\.so.*)$", text("/proc/self/maps"), re.MULTILINE)
    patterns = [_SYSTEM, *builds.RUNTIMES.values()]
    paths = [*loaded, *mapped]
    if Path(sys.prefix, "conda-meta").is_dir():
        paths += map(str, Path(sys.prefix, "lib").glob("lib*.so*"))
    wanted = [path for path in paths if any(pattern.match(os.path.basename(path)) for pattern in patterns)]
    return wanted + re.split("[: ]", os.environ.get("LD_PRELOAD", ""))
