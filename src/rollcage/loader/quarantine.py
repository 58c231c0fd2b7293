"""`Policy.quarantine`: which of a loader's samples are never to be loaded."""

from __future__ import annotations

import contextlib
from typing import Any, cast

from torch.utils.data import IterableDataset

from rollcage.dataset import quarantine_matching
from rollcage.loader.record import LoaderRecord
from rollcage.records import log, quarantine, words
from rollcage.records.policy import Policy
from rollcage.records.quarantine import Entry, Invalid, key_cell


def keys_for(dataset: Any, policy: Policy, ledger: LoaderRecord) -> dict[str, Any]:
    """By their cells. They are matched anew for each epoch, as the dataset may have changed. Raises Invalid."""
    if (source := policy.quarantine) is None:
        return {}
    if ledger.entries is None and isinstance(source, tuple):
        ledger.entries = [Entry("", key_cell(key)) for key in source]
    elif ledger.entries is None:
        ledger.entries = quarantine.read(cast(str, source))
    bare = {entry.key: int(entry.key) for entry in ledger.entries if not entry.dataset}
    loader = ledger.describe(dataset)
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
    found = quarantine_matching.match(dataset, ledger.entries)
    keys = found.keys | bare
    if found.doubts:
        count = words.counted(len(found.doubts), "entry", "entries")
        text = f"{count} of the quarantine not applied to {loader}: {found.doubts[0]}."
        text += " If it is the same data, scan it again."
        log.say_once(f"doubts about {loader}", words.printable(text))
    if keys and keys.keys() != ledger.quarantined.keys():
        log.say(words.printable(f"in quarantine for {loader}: {words.samples(list(keys.values()))}."))
    return keys
