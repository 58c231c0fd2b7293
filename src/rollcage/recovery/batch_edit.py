"""A batch with its bad samples replaced or left out. No choice here draws a random number."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from rollcage.records.keys import distinct, identity


class Row(NamedTuple):
    """One sample that is loaded for a batch."""

    key: Any
    position: int
    """The row's place in the batch that the sampler made."""
    stand_in: bool = False


class BatchEdit(Struct, frozen=True, eq=False):
    """The keys that the sampler gave for one batch, and the rows that are loaded for it instead."""

    keys: Sequence[Any]
    rows: Sequence[Row]
    bad: frozenset[int] = frozenset()
    """The positions of the samples that are left out."""
    uses_other_batches: bool = False
    """Whether stand-ins come from another batch first, because one from this batch has failed."""
    distrusted: frozenset[Hashable] = frozenset()
    """Samples that serve as stand-ins only if nothing else is left."""

    @classmethod
    def of(cls, keys: Sequence[Any]) -> BatchEdit:
        """Make an edit that changes nothing yet."""
        return cls(keys, [Row(key, position) for position, key in enumerate(keys)])

    @property
    def loaded_keys(self) -> list[Any]:
        return [row.key for row in self.rows]

    @property
    def has_stand_ins(self) -> bool:
        return any(row.stand_in for row in self.rows)

    @property
    def may_need_spares(self) -> bool:
        return self.uses_other_batches or bool(self.distrusted) or len(self.bad) == len(self.keys)

    def positions_of(self, key: Any) -> set[int]:
        wanted = identity(key)
        return {position for position, other in enumerate(self.keys) if identity(other) == wanted}

    def suspects(self, row_number: int | None) -> list[int]:
        """Return the positions of the samples that a failure in this row, or with None in any, is evidence against.

        A stand-in as such is never a suspect. But one that was taken from further on in the batch was about to be
        loaded for its own sake, and may be tried as that.
        """
        if row_number is None:
            return [row.position for row in self.rows if not row.stand_in]
        if row_number >= len(self.rows):
            return []
        if not (row := self.rows[row_number]).stand_in:
            return [row.position]
        own = min(self.positions_of(row.key), default=-1)
        return [own] if own > row.position and own not in self.bad else []

    def with_bad(self, positions: Iterable[int]) -> BatchEdit:
        """Mark more positions as bad. The rows stay as they are until `skipped` or `replaced` is called."""
        return replace(self, bad=self.bad.union(positions))

    def distrusting(self, keys: Iterable[Any]) -> BatchEdit:
        return replace(self, distrusted=self.distrusted.union(map(identity, keys)))

    def distrusting_stand_ins(self) -> BatchEdit:
        return replace(self.distrusting(row.key for row in self.rows if row.stand_in), uses_other_batches=True)

    def skipped(self) -> BatchEdit:
        return replace(self, rows=[Row(key, at) for at, key in enumerate(self.keys) if at not in self.bad])

    def replaced(self, spares: Sequence[Any]) -> BatchEdit | None:
        """Fill each bad row from this batch, or else from `spares`. Returns None if there is nothing to use."""
        good = [key for position, key in enumerate(self.keys) if position not in self.bad]
        own = set(map(identity, self.keys if spares else ()))
        spares = [key for key in distinct(spares) if identity(key) not in own]
        trusted = [[key for key in keys if identity(key) not in self.distrusted] for keys in (good, spares)]
        choices = next(filter(None, [*(reversed(trusted) if self.uses_other_batches else trusted), spares, good]), None)
        if choices is None:
            return None
        stand_ins = {position: choices[number % len(choices)] for number, position in enumerate(sorted(self.bad))}
        rows = [Row(stand_ins.get(at, key), at, at in stand_ins) for at, key in enumerate(self.keys)]
        return replace(self, rows=rows)
