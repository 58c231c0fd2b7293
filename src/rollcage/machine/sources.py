"""Finds the profiles that a command line names, and the crashes that go with them."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from rollcage.machine import stacks
from rollcage.machine.comparison import Machines
from rollcage.records import profile as profiles
from rollcage.records.incident import Incident
from rollcage.records.profile import NotAProfile, Profile
from rollcage.records.store import NotFound, Store, find


def load(bad: Sequence[str], good: Sequence[str], store: Path) -> tuple[Machines, Machines]:
    """Load the profiles of the bad and the good machines, each named by a file or an incident. Raises NotAProfile."""
    incidents: list[Incident] = []
    with contextlib.suppress(OSError):
        incidents = Store(store).load()[0]
    return {n: _one(n, incidents, store) for n in bad}, {n: _one(n, incidents, store) for n in good}


def _one(name: str, incidents: list[Incident], store: Path) -> Profile:
    if os.path.exists(name) or not re.fullmatch("[0-9a-fA-F]{1,8}", name):
        profile = profiles.read(Path(name))
        facts = {**profile.limits, **profile.memory, **profile.cpu, **profile.system}
        if absurd := [key for key, value in facts.items() if isinstance(value, int | float) and not abs(value) < 1e30]:
            raise NotAProfile(f"{name} is a damaged profile: {absurd[0]} is out of range. Make it again.")
        crashes = [incident for incident in incidents if incident.host == profile.host]
    else:
        try:
            crashes = [find(incidents, name, store)]
        except NotFound as error:
            raise NotAProfile(f"there is no file {name}, and {error}") from None
        if (found := profiles.stored(store, crashes[0].profile)) is None:
            raise NotAProfile(
                f"incident {crashes[0].id} has no profile in {store}. Run `rollcage doctor --json > FILE` on "
                f"{crashes[0].host}, and give that file."
            )
        profile = found
    return msgspec.structs.replace(profile, crashed_in=sorted({*profile.crashed_in, *stacks.names_in(crashes)}))
