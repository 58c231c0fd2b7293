"""Sends messages over a socket that belongs to one worker. No queue or lock is shared with a process that may die."""

from __future__ import annotations

import array
import contextlib
import io
import mmap
import socket
import struct
import threading
from collections import deque

_HEADER = struct.Struct("<IQ")
_HEADER_SIZE, _pack_header, _unpack_header = _HEADER.size, _HEADER.pack, _HEADER.unpack_from
_MAGIC = 0x52434147
_END = b"\x93rcend\x07\xd1"
"""This marker ends each message. A long message is written in pieces, and a stray write to the socket may land
between two of them. The marker is then not where it should be."""
_CHUNK = 1 << 18
_ANCILLARY = socket.CMSG_SPACE(64)
# The flags are plain integers, because arithmetic on the enumerations costs more than the system call.
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)
_NO_WAIT = int(socket.MSG_DONTWAIT)
_CLOEXEC = int(socket.MSG_CMSG_CLOEXEC)
_TRUNCATED = int(socket.MSG_CTRUNC)


class Closed(Exception):
    """The other end is gone, and all that it sent has been read."""


class Garbled(Closed):
    """The other end sent something that is not a message."""


def socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # This overrides socket.setdefaulttimeout().
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)  # The kernel may grant less.
    return pair


def framed(message: bytes) -> bytes:
    """Wrap a message in its header and its end marker."""
    return b"".join((_pack_header(_MAGIC, len(message)), message, _END))


class Channel:
    """Wraps one end of a socket.

    A worker uses `send`, which blocks. The training process uses `post`, which never does.
    """

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)
        self.socket = end
        self.files: deque[io.FileIO] = deque()
        """These are the files that came with the messages, in order."""
        self.backlog = bytearray()
        """These bytes were posted, and have not gone into the socket yet."""
        self.received = bytearray()
        """These bytes were read from the socket, and have not been taken as messages yet."""
        self._sending = threading.Lock()
        # The buffer is mapped, because after a worker's death malloc would keep its memory for the thread that had
        # allocated it.
        self._chunks = [memoryview(mmap.mmap(-1, _CHUNK, mmap.MAP_PRIVATE))]

    def fileno(self) -> int:
        return self.socket.fileno()

    def limit_waits(self, seconds: int) -> None:
        """Have a waiting `read` give up after this long."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))

    def send(self, message: bytes, descriptors: tuple[int, ...] = ()) -> None:
        frame = framed(message)
        try:
            if descriptors:
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors)
                frame = frame[self.socket.sendmsg([frame], [rights], _NO_SIGNAL) :]
            if frame:
                self.socket.sendall(frame, _NO_SIGNAL)
        except ConnectionError:
            raise Closed from None

    def post(self, message: bytes) -> None:
        with self._sending:
            self.backlog += framed(message)
            self._send_backlog()

    def flush(self) -> None:
        with self._sending:
            self._send_backlog()

    def _send_backlog(self) -> None:
        try:
            del self.backlog[: self.socket.send(self.backlog, _NO_SIGNAL | _NO_WAIT)]
        except BlockingIOError:
            pass
        except OSError:  # The reader will learn of it from the end of the stream.
            self.backlog.clear()

    def read(self, wait: bool) -> bool:
        """Read the bytes that have arrived, and return whether there were any."""
        try:
            size, ancillary, flags, _ = self.socket.recvmsg_into(
                self._chunks, _ANCILLARY, _CLOEXEC if wait else _CLOEXEC | _NO_WAIT
            )
        except BlockingIOError:
            return False
        except ConnectionError:
            raise Closed from None
        for _, _, data in ancillary:
            self.files.extend(io.FileIO(descriptor, "r+") for descriptor in array.array("i", data))
        if flags & _TRUNCATED:
            raise OSError(24, "Too many open files to receive a worker's memory; raise `ulimit -n`")
        if not size:
            raise Closed
        self.received += self._chunks[0][:size]
        return True

    def take(self) -> bytearray | None:
        """Return the next whole message among the bytes that were read, or None if there is none yet."""
        received = self.received
        if len(received) < _HEADER_SIZE:
            return None
        magic, size = _unpack_header(received)
        if magic != _MAGIC:
            raise Garbled
        end = _HEADER_SIZE + size
        if len(received) < (after := end + len(_END)):
            return None
        if not received.startswith(_END, end):
            raise Garbled
        message = received[_HEADER_SIZE:end]
        del received[:after]
        return message

    def hang_up(self) -> None:
        """End the stream for both sides, even if a third process has inherited one of them."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()
        while self.files:
            self.files.pop().close()
