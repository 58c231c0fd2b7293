"""Says how long one `next()` may spend on recovery before the other ranks of its job give up on it."""

from __future__ import annotations

from rollcage import _torch

_SHARE_OF_GROUP_TIMEOUT = 0.8
_REREAD_SECONDS = 1.0
"""Reading the process groups' timeouts costs as much as a small batch, so it is done this often while all is well."""


def _read() -> float | None:
    timeout = _torch.process_group_timeout()
    return None if timeout is None else timeout * _SHARE_OF_GROUP_TIMEOUT


class TimeAllowance:
    """Follows the process groups, which may be made, changed and destroyed at any point."""

    def __init__(self) -> None:
        self.seconds = _read()
        """This is None if no other rank waits for this one."""
        self._groups = 0
        self._reread_at = 0.0

    def has_changed(self, now: float, must_read: bool) -> bool:
        """Bring `seconds` up to date if that is due, and return whether it has changed."""
        groups, before = len(_torch.process_groups()), self.seconds
        if must_read or groups != self._groups or now >= self._reread_at:
            self._groups, self._reread_at, self.seconds = groups, now + _REREAD_SECONDS, _read()
        return self.seconds != before
