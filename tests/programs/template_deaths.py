"""Loses a template and a worker, with fork handlers of the user's in place: template_deaths.py CASE"""

import os
import signal
import sys
from pathlib import Path

import rollcage
from rollcage.supervisor import fork_launcher
from tests.support import eventually, processes_of


class Bytes:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return os.pread(self.file.fileno(), 1, index)[0]

    def reopen(self):
        self.file = open("data", "rb")  # noqa: SIM115


def die_after_forking():
    if Path("/proc/self/comm").read_text() == "rollcage-fork\n" and Path("doomed").exists():
        Path("doomed").unlink()
        os.kill(os.getpid(), signal.SIGKILL)


Path("data").write_bytes(bytes(range(20)))
fork_launcher.SPARE_AFTER_SECONDS, dataset = 0, Bytes()
os.register_at_fork(after_in_child=dataset.reopen, after_in_parent=die_after_forking)
batches = iter(rollcage.DataLoader(dataset, None, num_workers=1, timeout=60))
templates = batches._dispatcher._pool._launcher._templates
assert eventually(lambda: len(templates) == 2)
if sys.argv[1] == "killed as it launches":
    Path("doomed").touch()
else:
    os.kill(templates[0]._process.pid, signal.SIGKILL)
os.kill(processes_of(batches)[0].pid, signal.SIGKILL)
print(list(batches) == list(range(20)), [incident.kind for incident in rollcage.incidents()])
