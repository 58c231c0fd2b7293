"""Follows what the workers of one iterator spend their time on."""

from __future__ import annotations

from rollcage.loader.processes import Processes
from rollcage.loader.record import LoaderRecord
from rollcage.records.policy import Policy
from rollcage.records.protocol import WorkerConfig


class ActivityWatch:
    """Looks at the workers from the pool's thread."""

    def __init__(self, config: WorkerConfig, policy: Policy, record: LoaderRecord, processes: Processes) -> None:
        self._config, self._policy, self._record, self._processes = config, policy, record, processes

    def look(self, seconds: float) -> None:
        """Note what each worker is doing, `seconds` after the time before."""

    def close(self) -> None:
        """Note that the workers are about to be ended."""
