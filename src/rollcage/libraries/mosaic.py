"""Says why a worker of Mosaic's StreamingDataset cannot be replaced."""

from __future__ import annotations

from typing import Any

from streaming.base.dataset import StreamingDataset


def why_unrecoverable(dataset: Any) -> str | None:
    """Return the reason for a StreamingDataset, which even a worker that is alone would take up at the next epoch."""
    if not isinstance(dataset, StreamingDataset):
        return None
    return (
        "the workers of Mosaic's StreamingDataset begin each epoch together at a barrier, where a new one would wait "
        "for ever, so restart the job from the loader's state_dict"
    )
