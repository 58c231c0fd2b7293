"""Counts what the workers of a loader with `seeding="batch"` have done, which decides how far ahead they may get."""

from __future__ import annotations

from dataclasses import dataclass

from rollcage.records.protocol import Reply
from rollcage.transport import encoding


@dataclass(slots=True)
class Tally:
    """Totals since the iterator began."""

    batches: int = 0
    working: float = 0.0
    """The seconds that workers took for those batches."""
    waited: float = 0.0
    """The seconds that the training loop has waited for workers."""
    recovering: float = 0.0
    """The seconds that it has spent on deaths and trials."""
    batch_bytes: float = 0.0
    """The size of the largest recent batch."""
    has_cuda: bool = False
    """Whether a batch has had CUDA tensors, whose size is not known and which last only as long as their worker."""

    def count_batch(self, reply: Reply) -> None:
        self.batches += 1
        self.working += reply.seconds
        self.batch_bytes = max(self.batch_bytes * 0.999, encoding.size_of(reply.body))
        self.has_cuda = self.has_cuda or encoding.needs_its_worker(reply.body)
