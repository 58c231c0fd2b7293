"""Prints each signal that it gets, and exits after a line of input."""

import os
import select
import signal
import sys

# A handler would not do: Python puts it off until after the input if the signal comes just before it starts to read.
arrivals, write_end = os.pipe2(os.O_NONBLOCK)
signal.set_wakeup_fd(write_end)
for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"):
    signal.signal(signal.Signals[name], lambda *_: None)
print("ready", sys.stdin.isatty() and os.tcgetpgrp(0) == os.getpgrp(), flush=True)
while arrivals in select.select([arrivals, sys.stdin], [], [])[0]:
    os.write(1, f"{signal.Signals(os.read(arrivals, 1)[0]).name}\n".encode())
print("read", input(), flush=True)
