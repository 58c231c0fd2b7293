"""Finds the entries of a quarantine that are about the records of a stream.

A key with a shard, or with a checksum of the record's content, means the same record in any pipeline. Any other key,
such as a number or a relative path, could mean a record of another stream too, so its entry must have this one's label.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from torch.utils.data import IterableDataset

from rollcage.dataset import labels
from rollcage.dataset.quarantine_matching import literal_in
from rollcage.records.quarantine import Entry

_STANDS_ALONE = re.compile(r"^shard=| #[0-9a-f]{8}$")
_OF_A_RECORD = re.compile(r"^(path|key)=")


def match(dataset: Any, entries: Sequence[Entry]) -> tuple[frozenset[str], list[str]]:
    """Return the keys that apply to the stream, and why each other entry for a stream of its class does not."""
    inner = getattr(dataset, "__dict__", {}).get("dataset")  # Accelerate wraps a stream to divide it among ranks.
    own = [
        label for one in (dataset, inner) if isinstance(one, IterableDataset) for label in labels.accepted_labels(one)
    ]
    classes = {label.split()[0] for label in own}
    keys, doubts = set(), []
    for entry in entries:
        key = _text_of(entry.key)
        if _STANDS_ALONE.search(key) or (_OF_A_RECORD.match(key) and entry.dataset in (*own, *classes)):
            keys.add(key)
        elif entry.dataset.partition(" #")[0] in classes:
            why = (
                f"it is for {entry.dataset}, and this is {own[0]}"
                if _OF_A_RECORD.match(key)
                else "it is no record's key"
            )
            doubts.append(f"{entry.key}: {why}")
    return frozenset(keys), doubts


def _text_of(cell: str) -> str:
    return text if isinstance(text := literal_in(cell, otherwise=None), str) else ""
