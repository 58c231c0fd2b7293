"""Serves small JPEGs over HTTP on loopback, each after a delay, and has the datasets that read them.

Run as a program, it is the server: it prints its port, and ends when its standard input closes.
"""

import asyncio
import contextlib
import http.client
import io
import os
import subprocess
import sys
import threading
import zlib
from collections.abc import Iterator

import numpy as np
from PIL import Image

SIDE = 64


class Remote:
    """Fetches each sample with one request, over a connection that each thread keeps, and decodes it."""

    def __init__(self, port: int, milliseconds: float, has_tail: bool = False) -> None:
        """With `has_tail`, one sample in 100, chosen by a hash, takes 100 times as long."""
        self.port, self.milliseconds, self.has_tail = port, milliseconds, has_tail
        self.connections: dict[tuple[int, int], http.client.HTTPConnection] = {}

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> np.ndarray:
        if (thread := (os.getpid(), threading.get_ident())) not in self.connections:
            self.connections[thread] = http.client.HTTPConnection("127.0.0.1", self.port)
        is_slow = self.has_tail and zlib.crc32(b"%d" % index) % 100 == 0
        self.connections[thread].request("GET", f"/{self.milliseconds * (100 if is_slow else 1)}/{index}.jpg")
        return np.array(Image.open(io.BytesIO(self.connections[thread].getresponse().read())))


@contextlib.contextmanager
def running() -> Iterator[int]:
    """Start the server, and yield its port."""
    with subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield int(server.stdout.readline())


async def _serve() -> None:
    coarse = np.random.default_rng(0).integers(0, 255, (8, 8, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((SIDE, SIDE), Image.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=90)
    response = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (file.tell(), file.getvalue())
    loop = asyncio.get_running_loop()

    class Connection(asyncio.Protocol):
        """Takes as little of the cores as it can, since real storage would take none."""

        def connection_made(self, transport: asyncio.Transport) -> None:
            self.transport = transport

        def data_received(self, request: bytes) -> None:
            loop.call_later(float(request.split(b"/")[1]) / 1000, self.transport.write, response)

    async with await loop.create_server(Connection, "127.0.0.1", 0, backlog=1024) as server:
        print(server.sockets[0].getsockname()[1], flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_serve())
