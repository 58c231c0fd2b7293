"""Sets up each loader. Each library has its own module, so that a process imports only the one it measures.

A set-up takes a workload and a number of workers, builds the dataset, and returns a function that starts an epoch. Only
that function is timed.
"""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

Epoch = Callable[[], Iterable[Any]]


@dataclass(frozen=True)
class Setup:
    module: str
    function: str
    package: str
    """The report gives this distribution's version."""
    has_processes: bool = True

    def load(self) -> Callable[..., Any]:
        return getattr(importlib.import_module(f"setups.{self.module}"), self.function)


BASELINE, OURS, LIMIT = "torch", "rollcage", "limit"
SETUPS = {
    BASELINE: Setup("with_torch", "processes", "torch"),
    "torchdata": Setup("with_torchdata", "processes", "torchdata"),
    "spdl-threads": Setup("with_spdl", "threads", "spdl", has_processes=False),
    "spdl-subprocess": Setup("with_spdl", "subprocess", "spdl"),
    "spdl-processes": Setup("with_spdl", "processes", "spdl"),
    "grain-threads": Setup("with_grain", "threads", "grain", has_processes=False),
    "grain-processes": Setup("with_grain", "processes", "grain"),
    OURS: Setup("with_rollcage", "processes", "rollcage"),
    LIMIT: Setup("bare", "rate", "torch"),
}
