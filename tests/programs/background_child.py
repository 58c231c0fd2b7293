"""A sample starts a command that waits for a pipe to be written to, and then says much on standard error."""

import os
import signal
import subprocess
import sys

import rollcage

COMMAND = 'read line < "$0"; head -c 300000 /dev/zero >&2 && echo uploaded >&2 && echo finished'


class Uploading:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        if index == 0:
            subprocess.Popen(["sh", "-c", COMMAND, sys.argv[1]])
        return index


if __name__ == "__main__":
    batches = iter(rollcage.DataLoader(Uploading(), num_workers=2, multiprocessing_context="fork"))
    next(batches)
    if sys.argv[2] == "sigkill":
        os.kill(os.getpid(), signal.SIGKILL)
    list(batches)
