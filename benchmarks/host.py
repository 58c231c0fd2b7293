"""Imports one loader's library once, and forks a new training process for each round.

Requests come in on stdin and rounds go out on stdout, as lines of JSON. A fork per round costs no import, leaves
nothing behind for the next, and can be killed when it hangs. Spawned workers import this file again, so torch is
imported only inside functions.
"""

import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

import msgspec
import psutil
import tree
from figures import Request, Round
from setups import SETUPS

_PR_SET_CHILD_SUBREAPER = 36
_SPARE_SECONDS = 60


def _train(loader: str, request: Request, channel: Connection) -> NoReturn:
    import measure

    def report(message: Round | str) -> None:
        channel.send(message)
        if message == "weighed":
            channel.recv()  # The host may be in the middle of measuring the memory, which would slow the recovery.

    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        measure.run(loader, request, report)
    except NotImplementedError as error:
        report(Round(problem=f"cannot express it: {error}"))
    except ModuleNotFoundError as error:
        report(Round(problem=f"not installed: {error.name}"))
    except Exception as error:
        traceback.print_exc()
        report(Round(problem=f"FAILED: {error!r}"))
    finally:
        report("done")
        os._exit(0)


def _watch(child: psutil.Process, request: Request, channel: Connection, shared_before: int) -> Round:
    found, phase, peak = {}, "count", 0
    deadline = time.monotonic() + request.seconds + _SPARE_SECONDS
    while phase != "done" and (left := deadline - time.monotonic()) > 0:
        if phase == "weigh":
            peak = max(peak, tree.memory(child, shared_before))
        # In every other phase this process sleeps, so that it takes nothing from what is being timed.
        if not channel.poll(0.01 if phase == "weigh" else min(left, 1)):
            if child.status() == psutil.STATUS_ZOMBIE and not channel.poll():
                break
            continue
        try:
            message = channel.recv()
        except EOFError:
            break
        if isinstance(message, Round) and message.failed and phase == "kill":
            # torch raises from its SIGCHLD handler, at whichever line the training process is on.
            found.setdefault("no_recovery", f"raises {message.problem.partition(': ')[2].partition('(')[0]}")
        elif isinstance(message, Round):
            found |= msgspec.to_builtins(message)
        elif (phase := message) == "weighed":
            found["memory"] = max(peak, tree.memory(child, shared_before))
            channel.send(None)
        elif phase == "kill":
            deadline = time.monotonic() + request.patience
    late = time.monotonic() >= deadline
    if phase == "kill" and "recovery" not in found:
        found.setdefault("no_recovery", f"none in {request.patience:g} s" if late else "the training process dies")
    elif phase not in ("kill", "done"):
        found["problem"] = "FAILED: it hung" if late else "FAILED: the training process died"
    return Round(**found)


def _round(loader: str, request: Request) -> Round:
    ours, theirs = multiprocessing.Pipe()
    shared_before = tree.shared_memory()
    # If a full collection were nearly due, the round's workers would each make it, which takes time and copies 34 MiB.
    # That would hit the other loaders by chance, and never rollcage, whose workers leave inherited objects alone.
    gc.collect()
    if (pid := os.fork()) == 0:
        _train(loader, request, theirs)
    theirs.close()
    try:
        return _watch(psutil.Process(pid), request, ours, shared_before)
    finally:
        tree.end_descendants()
        ours.close()


def main(loader: str) -> None:
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Whatever a library prints must not be taken for a reply.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Exit in an orderly way, so that the round in progress is ended too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))

    import measure  # noqa: F401  Before the fork, so that no round pays for it.
    import torch

    torch.set_num_threads(1)
    absent = None
    try:
        SETUPS[loader].load()
    except ModuleNotFoundError as error:
        absent = Round(problem=f"not installed: {error.name}")
    replies.write(b"{}\n")
    for line in sys.stdin:
        found = absent or _round(loader, msgspec.json.decode(line, type=Request))
        replies.write(msgspec.json.encode(found) + b"\n")


if __name__ == "__main__":
    main(sys.argv[1])
