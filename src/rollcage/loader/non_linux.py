"""Stands in for the public names whose own modules cannot be imported on anything but Linux."""

from __future__ import annotations

from typing import Any, NoReturn, TypeVar

from rollcage.loader import fallback
from rollcage.loader.dataloader import DataLoader

T_co = TypeVar("T_co", covariant=True)


class StatefulDataLoader(DataLoader[T_co]):
    """On this platform it loads as torch's loader does, and has no state."""

    def state_dict(self) -> NoReturn:
        raise fallback.no_state(fallback.NEEDS_LINUX)

    def load_state_dict(self, state_dict: Any) -> NoReturn:
        raise fallback.no_state(fallback.NEEDS_LINUX)


def check(target: Any) -> NoReturn:
    """Raise ValueError, because the experiments need Linux."""
    raise ValueError("check needs Linux. Run it on the machine where the job runs.")


def why(target: Any, incident: Any = None, *, budget: float = 0.0) -> NoReturn:
    """Raise ValueError, because finding a cause needs Linux."""
    raise ValueError("why needs Linux. Run it on the machine where the job runs.")
