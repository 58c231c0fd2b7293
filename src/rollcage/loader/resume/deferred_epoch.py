"""Holds back the first epoch after Lightning has restarted from a checkpoint between two epochs.

Lightning then calls `iter()` before `set_epoch`, and may call it again without having trained on anything. So the
epoch begins only with the first `next()`. Under `max_steps`, Lightning may also go on counting steps from where the
last epoch ended.
"""

from __future__ import annotations

from typing import Any

from rollcage.loader.resume import lightning
from rollcage.loader.resume.implicit_state import ImplicitState, of_datasets
from rollcage.loader.resume.state_format import Counters, refusal
from rollcage.records import log

_PREPARED_LATE = (
    "it was taken between epochs, and Lightning fetched the next epoch's first batch before the dataset's epoch was "
    "set. Give the Trainer an integer limit_train_batches or the dataset a length, so that it does not fetch ahead."
)
_NOT_PREPARED = (
    "a new epoch begins, and the dataset's set_epoch has not been called since the checkpoint. If on_train_epoch_start "
    "calls it, this epoch has the data of the one before: Lightning skips that hook when it resumes from an epoch's "
    "last step. Call set_epoch in on_train_start too."
)


class DeferredEpoch:
    """An iterator that begins the real epoch when its first batch is asked for."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._implicit = ImplicitState(loader)
        self._dataset_matters = not loader.persistent_workers
        self._epochs = self._dataset_epochs()
        """The dataset's epoch counters as the state was loaded, and later as the first batch was made."""
        self._batches: Any = None
        self._ahead: list[Any] = []
        """The first batch, if it was fetched ahead and no other has been asked for."""
        self._again = False

    def _dataset_epochs(self) -> Counters:
        return of_datasets(self._implicit.counters())

    def give_again(self) -> bool:
        """At another `iter()`, return whether Lightning has dropped the first batch unused and so gets it again."""
        self._again = bool(self._ahead)
        return self._again

    def __iter__(self) -> DeferredEpoch:
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            if lightning.steps_counted()[1]:  # Lightning would end the epoch after one batch, so let it begin the next.
                raise StopIteration
            return self._first()
        if self._ahead:
            self._batches.progress.miscounted = lightning.steps_counted()[0]
        if self._ahead and self._dataset_matters and self._dataset_epochs() != self._epochs:
            raise refusal(_PREPARED_LATE)
        ahead, self._ahead = self._ahead, []
        if self._again:
            self._again = False
            return ahead[0]
        return next(self._batches)

    def _first(self) -> Any:
        unprepared = hasattr(self._loader.dataset, "set_epoch") and self._dataset_epochs() == self._epochs
        if unprepared and self._dataset_matters:
            log.say(_NOT_PREPARED)
        self._batches = self._loader._begin()
        batch = next(self._batches)
        self._epochs, self._ahead = self._dataset_epochs(), [batch] if lightning.is_setting_up() else []
        return batch
