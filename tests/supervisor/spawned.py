"""A dataset that notes which kind of process loads each sample. It imports little, as every process has to."""

import ctypes
import json
import mmap
import multiprocessing
import os
import random
import socket
import threading
from pathlib import Path


def is_fork():
    return Path(f"/proc/{os.getppid()}/comm").read_text().strip() == "rollcage-fork"


def a_thread(_):
    threading.Thread(target=threading.Event().wait, daemon=True).start()


def a_native_thread(_):
    libc = ctypes.CDLL(None)
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)


def a_connection(_):
    return socket.socketpair()


def a_file_for_writing(folder):
    return os.open(folder / "scratch", os.O_RDWR | os.O_CREAT)


def shared_memory(_):
    return mmap.mmap(-1, 4096)


def a_file_for_reading(_):
    return os.open(__file__, os.O_RDONLY)


class Noted:
    def __init__(self, folder, bad=(), bad_in_forks=(), bad_if_spawned=(), opens=None):
        self.folder, self.opens = folder, opens
        self.bad, self.bad_in_forks, self.bad_if_spawned = bad, bad_in_forks, bad_if_spawned

    def __setstate__(self, state):
        vars(self).update(state)
        self.opened = self.opens and self.opens(self.folder)

    def __len__(self):
        return 32

    def __getitem__(self, index):
        process = multiprocessing.current_process()
        with open(self.folder / str(index), "a") as notes:
            print(json.dumps([is_fork(), multiprocessing.get_start_method(), process.name]), file=notes)
        if index in self.bad or (index in self.bad_if_spawned and not is_fork()):
            ctypes.string_at(8)
        # The first load in a spawned process stands for a crash by chance.
        if index in self.bad_in_forks and (is_fork() or self.spawned_loads(index) == 1):
            ctypes.string_at(8)
        if index == -1 and is_fork():
            raise RuntimeError("cannot be used after a fork")
        return index, random.random(), process.name

    def loads_of(self, index):
        """Return, for each load, whether it was in a fork, the start method that it saw, and its process's name."""
        return list(map(json.loads, (self.folder / str(index)).read_text().splitlines()))

    def spawned_loads(self, index):
        return sum(not forked for forked, *_ in self.loads_of(index))
