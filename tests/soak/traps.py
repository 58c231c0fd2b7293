"""Deaths at places that no signal from outside could be aimed at. A trap is a file, sprung by whoever removes it."""

import contextlib
import ctypes
import gc
import json
import os
import pickle
import random
import signal
from pathlib import Path

from rollcage.capture.handler import CRASH_SIGNALS
from rollcage.transport.channel import Channel, Closed, framed
from tests.soak import family

SCRIBBLES = [
    "status page",
    "small numbers",
    "zeros",
    "report",
    "bytes",
    "half a message",
    "long message",
    "wrong message",
]
_FIELDS, _PAGE = 16, 4096


def lay(folder, place, **trap):
    (draft := Path(folder, "draft")).write_text(json.dumps(trap))
    return draft.rename(Path(folder, place))


def claim(folder, place):
    """The trap, for only one of the processes that come by."""
    path = os.path.join(folder, place)
    with contextlib.suppress(FileNotFoundError), open(path) as file:
        os.unlink(path)
        return json.load(file)
    return None


def pass_by(folder, place):
    if folder and (trap := claim(folder, place)):
        for kind in trap["scribbles"]:
            with contextlib.suppress(OSError, Closed):  # The training process may have hung up at the first.
                scribble(kind, random.Random(trap["seed"]))
        die(trap["signal"])


def die(number):
    if number == signal.SIGSEGV:
        ctypes.string_at(8)
    if number <= 0:
        os._exit(-number)
    if number not in (*CRASH_SIGNALS, signal.SIGKILL):
        signal.signal(number, signal.SIG_DFL)  # Python ignores some.
    signal.raise_signal(number)


def scribble(kind, generator):
    """Write nonsense over this worker's own status page, crash report or channel."""
    status_page = next(number for number, target in family.descriptors("self").items() if "rollcage-notes" in target)
    if kind == "status page":
        os.pwrite(status_page, generator.randbytes(_PAGE), 0)
    elif kind == "small numbers":  # Which pass for stages, tasks and positions.
        os.pwrite(
            status_page, bytes((ctypes.c_int64 * _FIELDS)(*(generator.randint(-2, 9) for _ in range(_FIELDS)))), 0
        )
    elif kind == "zeros":
        os.pwrite(status_page, bytes(_PAGE), 0)
    elif kind == "report":
        for name in ("start", "frames", "maps", "sender", "status", "python", "snapshot"):
            os.write(
                status_page,
                f"\n@@rollcage {name}\n".encode() + generator.choice([generator.randbytes(200), b"[1]", b"pid 1\n"]),
            )
    else:
        _scribble_on_channel(kind, generator)


def _scribble_on_channel(kind, generator):
    (channel,) = (thing for thing in gc.get_objects() if type(thing) is Channel and thing.fileno() >= 0)
    if kind == "bytes":
        channel.socket.sendall(generator.randbytes(generator.choice([1, 11, 100, 1 << 20])))
    elif kind == "half a message":
        channel.socket.sendall(
            framed(generator.randbytes(3000))[:1000] + generator.randbytes(generator.choice([0, 5000]))
        )
    elif kind == "long message":
        channel.socket.sendall(framed(bytes(1 << 24))[:100])
    else:
        junk = [None, 0, -1, 10, 17, 1 << 70, "text", b"bytes", (), [(0, 1 << 40, 0, 9)], (b"", [], [(0, 4096, 0, 1)])]
        fields = tuple(generator.choice(junk) for _ in range(generator.choice([0, 3, 7, 7])))
        channel.send(generator.choice([pickle.dumps(fields), pickle.dumps(fields)[:-3], b"cnowhere\nnothing\n."]))
