"""Applies `Policy.quarantine`: finds which of a loader's samples are never to be loaded."""

from __future__ import annotations

import contextlib
from typing import Any

from torch.utils.data import IterableDataset

from rollcage.dataset import quarantine_matching, quarantined_records
from rollcage.loader.record import LoaderRecord
from rollcage.records import log, quarantine, words
from rollcage.records.policy import Policy
from rollcage.records.quarantine import Entry, Invalid, key_cell


def match(dataset: Any, policy: Policy, record: LoaderRecord) -> None:
    """Note in the record which keys are in quarantine. Call it for each epoch, as the dataset may have changed.

    Raises Invalid.
    """
    keys = {} if policy.quarantine is None else _keys_of(_entries(policy, record), dataset, record.describe(dataset))
    if keys and keys.keys() != record.bad_samples.quarantined.keys():
        log.say(words.printable(f"in quarantine for {record.describe(dataset)}: {words.samples(list(keys.values()))}."))
    record.bad_samples.set_quarantined(keys)


def records_of(dataset: Any, policy: Policy, record: LoaderRecord) -> frozenset[str]:
    """Return the keys of the records of a stream that are in quarantine. Raises Invalid."""
    if policy.quarantine is None or not isinstance(dataset, IterableDataset):
        return frozenset()
    keys, doubts = quarantined_records.match(dataset, _entries(policy, record))
    loader = record.describe(dataset)
    _warn_of(doubts, loader)
    if keys:
        text = f"the quarantine lists {words.counted(len(keys), 'record')} to leave out of {loader}."
        log.say_once(text, words.printable(text))
    return keys


def warn_without_workers(dataset: Any, policy: Policy, record: LoaderRecord) -> None:
    """Say that a stream in the training process keeps the records that the quarantine lists for it."""
    is_listed = policy.quarantine is not None and isinstance(dataset, IterableDataset)
    if is_listed and quarantined_records.match(dataset, _entries(policy, record))[0]:
        text = f"the quarantine is not applied to {record.describe(dataset)}: a stream needs num_workers=1 or more."
        log.say_once(text, words.printable(text))


def _entries(policy: Policy, record: LoaderRecord) -> list[Entry]:
    if record.entries is None:
        record.set_entries(_read(policy.quarantine))
    return record.entries or []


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
    _warn_of(found.doubts, loader)
    return found.keys | bare


def _warn_of(doubts: list[str], loader: str) -> None:
    if doubts:
        count = words.counted(len(doubts), "entry", "entries")
        text = f"{count} of the quarantine not applied to {loader}: {doubts[0]}. If it is the same data, scan it again."
        log.say_once(f"doubts about {loader}", words.printable(text))
