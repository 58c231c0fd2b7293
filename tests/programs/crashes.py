"""Dies in one of libcrashes's functions, without torch: crashes.py FOLDER FUNCTION [WAY...]"""

import ctypes
import faulthandler
import os
import resource
import sys
import threading
from pathlib import Path

folder, function, *ways = sys.argv[1:]
library = ctypes.CDLL(f"{folder}/libcrashes.so")


def decode(path, api_key):
    getattr(library, function)()


def through_native_code():
    library.call_back(ctypes.CFUNCTYPE(None)(lambda: decode(__file__, "hunter2")))


def bystander():
    threading.Event().wait()


threading.Thread(target=bystander, daemon=True).start()
if "faulthandler" in ways:
    faulthandler.enable()
if "undumpable" in ways:
    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)
if "no-descriptors" in ways:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    while library.open(os.devnull.encode(), os.O_RDONLY) >= 0:  # As native code does, without O_CLOEXEC.
        pass
if "threads" in ways:
    crashers = [threading.Thread(target=through_native_code, daemon=True) for _ in range(2)]
    for thread in crashers:
        thread.start()
    # A clean exit, as soon as a crashed thread has started the inspector.
    while not any(Path(f"/proc/self/task/{thread.native_id}/children").read_text() for thread in crashers):
        pass
elif "thread" in ways:
    (thread := threading.Thread(target=through_native_code)).start()
    thread.join()
else:
    through_native_code()
