"""Writes a worker's replies to its channel, and reads them in the training process."""

from __future__ import annotations

import pickle
from typing import Any

from rollcage.records.protocol import BATCH, STANDBY, UNCHANGED, RandomState, Reply
from rollcage.transport import encoding
from rollcage.transport.arena import Arena
from rollcage.transport.channel import Channel, Garbled
from rollcage.transport.leases import Leases
from rollcage.worker.status_page import BLOCKED, IDLE, STAGE

_SOCKET_BUDGET = 160 << 10
"""A socket holds this many bytes under the kernel's default limits, with room to spare."""
_new_tuple = tuple.__new__


class ReplyWriter:
    """Sends replies from a worker. A long reply is placed in the arena, the worker's shared memory."""

    def __init__(self, channel: Channel, arena: Arena, status: memoryview, prefetch_factor: int) -> None:
        self._channel = channel
        self._arena = arena
        self._status = status
        # Replies that filled the socket would stop the worker short of its prefetch.
        self._longest = _SOCKET_BUDGET // prefetch_factor

    def send(
        self,
        kind: int,
        serial: int = 0,
        body: Any = None,
        random: RandomState = UNCHANGED,
        saved: bytes | None = None,
        digest: int = 0,
        seconds: float = 0.0,
    ) -> None:
        arena, status = self._arena, self._status
        message = pickle.dumps((kind, serial, body, random, saved, digest, seconds), 4)
        placed = None
        if len(message) > self._longest and (slot := arena.take(len(message))):
            placed = encoding.place(message, len(message), slot)
            arena.lend(slot)
        descriptors: tuple[int, ...] = ()
        if arena.finish_batch() or placed:
            descriptors, dropped = arena.pending_updates()
            message = pickle.dumps((placed or message, len(descriptors), dropped), 4)
        stage, status[STAGE] = status[STAGE], BLOCKED
        self._channel.send(message, descriptors)
        status[STAGE] = stage if not serial else IDLE

    def send_standby(self, pid: int, end: int) -> None:
        self._channel.send(pickle.dumps((STANDBY, 0, pid, UNCHANGED, None, 0, 0.0), 4), (end,))


class ReplyReader:
    """Decodes and checks the replies of one worker."""

    def __init__(self, channel: Channel) -> None:
        self.leases: Leases | None = None
        self.garbled = False
        """This is true if the worker has sent anything but a reply that was due."""
        self._channel = channel

    def take(self) -> Reply | None:
        """Return the next reply among what the channel has read, if it is complete. Raises Garbled."""
        try:
            message = self._channel.take()
            return None if message is None else self._decode(message)
        except OSError:  # The fault lies in this process, as when a slot cannot be mapped.
            raise
        except Exception as error:  # A damaged pickle can raise any exception.
            self.garbled = True
            raise Garbled from error

    def _decode(self, message: bytearray) -> Reply:
        fields = pickle.loads(message)
        if len(fields) == 3:
            fields = self._unwrap(*fields)
        kind, serial, body, (_, _, _, _), _, digest, seconds = fields
        if not (BATCH <= kind <= STANDBY and serial >= 0 and digest >= 0 and seconds >= 0):
            raise Garbled
        if kind == BATCH and body[2]:
            fields = kind, serial, (body[0], body[1], encoding.lease_blocks(body[2], self.leases)), *fields[3:]
        elif kind == STANDBY:
            fields = kind, serial, (int(body), self._channel.files.popleft()), *fields[3:]
        return _new_tuple(Reply, fields)

    def _unwrap(self, block: Any, new_file: int, dropped: list[int]) -> Any:
        """Apply the changes to the arena that came with a reply, and return the reply, which may itself lie there."""
        if dropped and self.leases is not None:
            self.leases.drop(dropped)
        if new_file:
            self.close()
            self.leases = Leases(self._channel.files.popleft())
        if not isinstance(block, bytes):
            (block,) = encoding.lease_blocks([block], self.leases)
        return pickle.loads(encoding.read(block))

    def close(self) -> None:
        if self.leases is not None:
            self.leases.close()
