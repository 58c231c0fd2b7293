"""Applies `Policy.quarantine`: finds which of a loader's samples are never to be loaded."""

from __future__ import annotations

import contextlib
from typing import Any

from torch.utils.data import IterableDataset

from rollcage.dataset import quarantine_matching
from rollcage.loader.record import LoaderRecord
from rollcage.records import log, quarantine, words
from rollcage.records.policy import Policy
from rollcage.records.quarantine import Entry, Invalid, key_cell


def match(dataset: Any, policy: Policy, record: LoaderRecord) -> None:
    """Note in the record which keys are in quarantine. Call it for each epoch, as the dataset may have changed.

    Raises Invalid.
    """
    if policy.quarantine is not None and record.entries is None:
        record.set_entries(_read(policy.quarantine))
    keys = {} if policy.quarantine is None else _keys_of(record.entries or [], dataset, record.describe(dataset))
    if keys and keys.keys() != record.bad_samples.quarantined.keys():
        log.say(words.printable(f"in quarantine for {record.describe(dataset)}: {words.samples(list(keys.values()))}."))
    record.bad_samples.set_quarantined(keys)


def _read(source: Any) -> list[Entry]:
    return [Entry("", key_cell(key)) for key in source] if isinstance(source, tuple) else quarantine.read(source)


def _keys_of(entries: list[Entry], dataset: Any, loader: str) -> dict[str, Any]:
    """Return the keys that the entries mean, by their cells."""
    bare = {entry.key: int(entry.key) for entry in entries if not entry.dataset}
    if isinstance(dataset, IterableDataset):
        if bare:
            raise Invalid(
                f"the quarantine lists indices, but {loader} is iterable and has none. Filter it in __iter__."
            )
        return {}
    with contextlib.suppress(TypeError):
        if (last := max(bare.values(), default=-1)) >= len(dataset):
            raise Invalid(
                f"the quarantine lists index {last}, which {loader} does not have. Is it another dataset's list?"
            )
    found = quarantine_matching.match(dataset, entries)
    if found.doubts:
        count = words.counted(len(found.doubts), "entry", "entries")
        text = f"{count} of the quarantine not applied to {loader}: {found.doubts[0]}."
        text += " If it is the same data, scan it again."
        log.say_once(f"doubts about {loader}", words.printable(text))
    return found.keys | bare
