"""Ranks the differences between machines that crash (the bad side) and machines that do not (the good side).

A fact counts when no bad machine shares its value with any good one. A fact that a profile could not read is not a
difference. Damaged files and hardware errors count on even one bad machine, because they are faults in themselves.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from rollcage.machine import installed, libraries
from rollcage.records import words
from rollcage.records.profile import ERROR, CheckResult, Library, Profile, Value

Machines = Mapping[str, Profile]
"""This maps the names that the user gave to their profiles."""

_DAMAGE, _FINDING, _LIMIT, _BUILD, _PLATFORM, _SETTING, _MINOR = 90, 80, 60, 50, 40, 30, 10
_CHECK_OF = {
    "open_files": "file-descriptors",
    "dev_shm_bytes": "shared-memory",
    "processes": "processes",
    "cgroup_processes": "processes",
    "locked_memory_bytes": "locked-memory",
    "address_space_bytes": "address-space",
    "cgroup_memory_bytes": "memory-limit",
    "cgroup_cpus": "cpu-quota",
}
_WEIGHTS = {
    **dict.fromkeys(["python", "glibc", "nvidia_driver", "architecture", "start_method"], _BUILD),
    **dict.fromkeys(["model", "microcode", "kernel", "overcommit"], _PLATFORM),
    "LD_PRELOAD": _LIMIT,
}
_NOISE = {"CUDA_VISIBLE_DEVICES"}
_VECTOR_FLAGS = ("avx", "amx", "sse", "fma", "f16c", "bmi", "sve", "asimd")
_SAME_AMOUNT = 0.9
"""Amounts within this ratio count as equal. Memory, and the limits that the kernel derives from it, differ a little
between machines of the same kind."""
_AMPLE = {"processes": 16384, "cgroup_processes": 16384}
"""A limit above these values is far more than a job uses. The defaults grow with the memory, so they often differ."""


@dataclass(frozen=True, kw_only=True)
class Difference:
    """Describes one fact that separates the bad machines from the good ones, with its value on each."""

    what: str
    bad: dict[str, str]
    good: dict[str, str]
    weight: int
    note: str | None = None
    fix: str | None = None
    on_stack: bool = False


@dataclass(frozen=True)
class Comparison:
    """Holds the differences, most important first, and what could not be compared."""

    differences: list[Difference]
    hidden: int
    """This counts the facts that differ without separating the bad machines from the good ones."""
    not_compared: list[str]


def compare(bad: Machines, good: Machines) -> Comparison:
    sides = _Sides(bad, good)
    found = [*sides.libraries(), *sides.amounts(), *sides.facts(), *sides.packages(), *sides.findings()]
    separating = [difference for difference in found if difference is not None]
    separating.sort(key=lambda difference: (not difference.on_stack, -difference.weight))
    partial = [
        f"Most libraries of {name}, which has only {words.counted(len(profile.libraries), 'hash', 'hashes')}. "
        "For all of them, run `rollcage doctor --json` on that machine."
        for name, profile in {**bad, **good}.items()
        if len(profile.libraries) < max(len(other.libraries) for other in sides.all) / 2
    ]
    return Comparison(separating, len(found) - len(separating), partial or list(sides.unmatched()))


def _shown(name: str, value: Value) -> str:
    if isinstance(value, int | float):
        return words.size(value) if name.endswith("_bytes") else f"{value:,}"
    return "unlimited" if value is None else value


def _title(section: str, name: str) -> str:
    words = name.removesuffix("_bytes").replace("_", " ")
    titles = {"limits": f"limit on {words}", "cpu": f"CPU {words}", "memory": f"{words} memory"}
    return "size of /dev/shm" if name == "dev_shm_bytes" else titles.get(section, words)


class _Sides:
    """Compares the two sides, one kind of fact at a time.

    Each method yields a Difference for a fact that separates the sides, and None for a fact that only varies.
    """

    def __init__(self, bad: Machines, good: Machines) -> None:
        self._bad, self._good = bad, good
        self.all = [*bad.values(), *good.values()]
        self._owners = {name: found.package for profile in self.all for name, found in profile.libraries.items()}
        self._stack = {name for profile in bad.values() for name in profile.crashed_in}
        self._stack_packages = {package for name in self._stack if "/" in name for package in self._packages_of(name)}
        self._reported: set[str] = set()

    def _packages_of(self, file: str) -> set[str]:
        """Return the packages that a file may belong to.

        They are the ones whose libraries lie nearest to it, because many packages share a folder such as nvidia/.
        """
        folder = file
        found = {package} if (package := self._owners.get(file)) else set()
        while not found and (folder := folder.rpartition("/")[0]):
            found = {owner for name, owner in self._owners.items() if owner and name.startswith(f"{folder}/")}
        return found | {installed.normal(file.partition("/")[0].removesuffix(".libs"))}

    def _apart(self, what: str, values: Sequence[str], weight: int) -> Iterator[Difference | None]:
        """Compare one fact, whose `values` are in the same order as the profiles in `self.all`."""
        if len(set(values)) == 1:
            return
        bad, good = values[: len(self._bad)], values[len(self._bad) :]
        if set(bad) & set(good) or (len(set(bad)) > 1 and len(set(good)) > 1):
            yield None
        else:  # A fact weighs less if the good machines differ in it too, since it can evidently vary without harm.
            yield self._difference(what, values, weight - 15 * (len(set(good)) > 1))

    def _difference(self, what: str, values: Sequence[str], weight: int) -> Difference:
        bad, good = dict(zip(self._bad, values, strict=False)), values[len(self._bad) :]
        return Difference(what=what, bad=bad, good=dict(zip(self._good, good, strict=True)), weight=weight)

    def _shared(self, section: str) -> Iterator[tuple[str, list[Value]]]:
        """Yield the name and values of each fact in a section that all the profiles have."""
        tables = [getattr(profile, section) for profile in self.all]
        for name in tables[0]:
            if all(name in table for table in tables):
                yield name, [table[name] for table in tables]

    def amounts(self) -> Iterator[Difference | None]:
        for section in ("limits", "memory"):
            for name, values in self._shared(section):
                sizes = [value if isinstance(value, int | float) else math.inf for value in values]
                bad, good = sizes[: len(self._bad)], sizes[len(self._bad) :]
                shown, title = [_shown(name, value) for value in values], _title(section, name)
                if max(bad) < _SAME_AMOUNT * min(good):
                    check = _CHECK_OF.get(name, "")
                    found = self._difference(title, shown, _LIMIT if section == "limits" else _SETTING)
                    if min(bad) >= _AMPLE.get(name, math.inf):
                        found = replace(found, weight=_MINOR)
                    concerns = [c for profile in self._bad.values() for c in profile.concerns if c.check == check]
                    if concerns:
                        self._reported.add(check)
                        found = replace(found, weight=_FINDING, note=concerns[0].seen, fix=concerns[0].fix)
                    yield found
                elif max(good) < _SAME_AMOUNT * min(bad):
                    yield replace(self._difference(title, shown, _MINOR), note="The bad side has more, not less.")
                elif len(set(sizes)) > 1:
                    yield None

    def facts(self) -> Iterator[Difference | None]:
        for section in ("cpu", "system"):
            for name, values in self._shared(section):
                if name == "flags":
                    yield from self._flags([set(str(value).split()) for value in values])
                else:
                    shown = [_shown(name, value) for value in values]
                    yield from self._apart(_title(section, name), shown, _WEIGHTS.get(name, _SETTING))
        for name in sorted({name for profile in self.all for name in profile.environment} - _NOISE):
            settings = [profile.environment.get(name, "not set") for profile in self.all]
            yield from self._apart(f"variable {name}", settings, _WEIGHTS.get(name, _PLATFORM))

    def _flags(self, flags: list[set[str]]) -> Iterator[Difference | None]:
        bad, good = flags[: len(self._bad)], flags[len(self._bad) :]
        apart = (set.intersection(*good) - set.union(*bad)) | (set.intersection(*bad) - set.union(*good))
        vector = {flag for flag in apart if flag.startswith(_VECTOR_FLAGS)}
        shown = [" ".join(sorted(vector & own)) or "none of these" for own in flags]
        yield from self._apart("CPU instruction sets", shown, _PLATFORM)

    def packages(self) -> Iterator[Difference | None]:
        native = set(self._owners.values())
        for name in sorted({name for profile in self.all for name in profile.packages}):
            versions = [profile.packages.get(name, "not installed") for profile in self.all]
            weight = (_BUILD if name in native else _SETTING - 5) - 10 * ("not installed" in versions)
            for found in self._apart(f"package {name}", versions, weight):
                yield found and replace(found, on_stack=name in self._stack_packages)

    def libraries(self) -> Iterator[Difference | None]:
        """Compare the libraries' hashes.

        Yield one difference per package, so that another build cannot fill the list.
        """
        groups: dict[str, list[Difference]] = {}
        for name, package in self._owners.items():
            for found in self._library(name, package) if package else ():
                if found is None:
                    yield None
                else:
                    on_stack = name in self._stack or package in self._stack_packages
                    groups.setdefault(package or name, []).append(replace(found, on_stack=on_stack))
        yield from self._unowned()
        for group in groups.values():
            group.sort(key=lambda found: (-found.weight, found.what not in self._stack))
            yield replace(group[0], what=f"library {libraries.some([found.what for found in group])}")

    def _unowned(self) -> Iterator[Difference | None]:
        """Compare the system's and conda's libraries, whose file names change with their versions."""
        stack = set(map(_unversioned, self._stack))
        for stem in dict.fromkeys(_unversioned(name) for name, package in self._owners.items() if not package):
            copies = [_copies(profile, stem) for profile in self.all]
            for found in self._apart(f"library {stem}", copies, _SETTING) if all(copies) else ():
                yield found and replace(found, on_stack=stem in stack)

    def unmatched(self) -> Iterator[str]:
        """Yield a sentence for each system library on a crash's stack that a good machine has no hash of."""
        for name in sorted(self._stack):
            lacking = [label for label, profile in self._good.items() if not _copies(profile, _unversioned(name))]
            if lacking and name in self._owners and not self._owners[name]:
                yield (
                    f"{name}, which is on the crash's stack: there is no hash of it in {', '.join(lacking)}. "
                    "Run sha256sum on it on each machine."
                )

    def _library(self, name: str, package: str) -> Iterator[Difference | None]:
        copies = [profile.libraries.get(name) for profile in self.all]
        shown = [f"sha256 {copy.sha256[:12]}" if copy else "no hash" for copy in copies]
        versions = [profile.packages.get(package) for profile in self.all]
        count = len(self._bad)
        good = [(copy, version) for copy, version in zip(copies[count:], versions[count:], strict=True) if copy]
        changes = []
        for label, copy, version in zip(self._bad, copies, versions, strict=False):
            peers = [other for other, its_version in good if its_version == version]
            if copy and (peers or copy.intact is False) and all(copy.sha256 != other.sha256 for other, _ in good):
                changes.append((*_altered(f"{package} {version}", label, copy, peers), version))
        if changes:
            weight, note, version = max(changes, key=lambda change: change[0])
            if weight < _DAMAGE and len(changes) < count:
                yield None
                return
            if weight == _DAMAGE:
                self._reported.add("damaged-install")
            fix = libraries.reinstall(package, version) if weight >= _FINDING else None
            yield replace(self._difference(name, shown, weight), note=note, fix=fix)

    def findings(self) -> Iterator[Difference | None]:
        """Compare the findings of the machines' checks. Call this last, as it skips what the other methods reported."""
        for check in dict.fromkeys(c.check for profile in self._bad.values() for c in profile.concerns):
            own = [next((c for c in profile.concerns if c.check == check), None) for profile in self.all]
            bad, good = own[: len(self._bad)], own[len(self._bad) :]
            worse = _has_error(bad) and not _has_error(good)
            if check in self._reported or (all(own) and not worse):
                continue
            if (any(good) and not worse) or not (all(bad) or check in ("hardware", "stress")):
                yield None
                continue
            shown = [concern.seen if concern else "not reported" for concern in own]
            found = self._difference(f"finding {check}", shown, _FINDING - 5)
            yield replace(found, fix=next(filter(None, bad)).fix)


def _has_error(findings: Sequence[CheckResult | None]) -> bool:
    return any(finding and finding.severity == ERROR for finding in findings)


def _unversioned(name: str) -> str:
    return re.sub(r"(-r?\d+(\.\d+)+)?\.so(\.\d+)*$", ".so", name)


def _copies(profile: Profile, stem: str) -> str:
    return ", ".join(
        f"sha256 {copy.sha256[:12]}" + f" of {name}" * (name != stem)
        for name, copy in profile.libraries.items()
        if _unversioned(name) == stem
    )


def _altered(release: str, label: str, copy: Library, peers: Sequence[Library]) -> tuple[int, str]:
    """Return the weight and the explanation for a library whose hash no good machine has."""
    if copy.intact is False:
        return _DAMAGE, f"A damaged install: on {label} this file of {release} has changed since it was installed."
    if copy.intact is None:
        return _FINDING, (
            f"The same version, {release}, with another hash: a damaged install, unless it was built or patched "
            f"separately. {label} has no recorded hash to tell which."
        )
    if all(peer.intact is False for peer in peers):
        return _BUILD, f"On {label} this file of {release} is as it was installed; on the good side it was changed."
    return _BUILD + 5, f"Another build of {release}. On {label} the file is as it was installed."
