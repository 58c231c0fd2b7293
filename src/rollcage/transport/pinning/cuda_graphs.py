"""Tells whether torch is capturing a CUDA graph, on any thread.

An event recorded on a whole context invalidates every capture in it, and the driver cannot be asked whether there is
one. Asking each of torch's streams was rejected, because a capture could begin right after the answer. So torch's graph
classes are wrapped to report here. That is done at import, because a capture may begin before the first loader is made.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from typing import Any

import torch

lock = threading.Lock()
"""No capture begins while this is held."""

_capturing: weakref.WeakSet[Any] = weakref.WeakSet()


def in_progress() -> bool:
    return bool(_capturing)


def watch(graph_class: Any) -> None:
    """Wrap a graph class's methods so that its captures are noted here."""
    begin, end = graph_class.capture_begin, graph_class.capture_end

    @functools.wraps(begin)
    def capture_begin(graph: Any, *arguments: Any, **keywords: Any) -> Any:
        with lock:
            _capturing.add(graph)
        try:
            return begin(graph, *arguments, **keywords)
        except Exception:
            _capturing.discard(graph)
            raise

    @functools.wraps(end)
    def capture_end(graph: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return end(graph, *arguments, **keywords)
        finally:
            _capturing.discard(graph)

    graph_class.capture_begin, graph_class.capture_end = capture_begin, capture_end


def watch_torch() -> None:
    watch(torch.cuda.CUDAGraph)
    if generic := getattr(getattr(torch, "accelerator", None), "Graph", None):
        watch(generic)


def _renew_lock() -> None:
    global lock
    lock = threading.Lock()  # The thread that held it does not exist in a child.


os.register_at_fork(after_in_child=_renew_lock)
