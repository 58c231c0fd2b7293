"""The processes of a job, each with its part. The job leads a session, so no other process is ever among them."""

import contextlib
import os
from pathlib import Path

import psutil

from rollcage.capture.handler import INSPECTOR_OPTION


def members(job):
    """Pairs of a role and a process. A trial counts as a "worker", and a fork server as a "template"."""
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) == job and (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                found.append((_role(process, job), process))
    return found


def in_role(job, role):
    return [process for own, process in members(job) if own == role]


def _role(process, job):
    command = " ".join(process.cmdline())
    if process.pid == job:
        return "job"
    if INSPECTOR_OPTION in command:
        return "inspector"
    if process.name() == "rollcage-fork" or ("forkserver import main" in command and process.ppid() == job):
        return "template"
    return "worker" if any("rollcage-notes" in target for target in descriptors(process.pid).values()) else "other"


def descriptors(pid):
    targets = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            targets[int(link.name)] = os.readlink(link)
    return targets


def send(process, number):
    """Returns whether it was still there."""
    with contextlib.suppress(psutil.Error):
        process.send_signal(number)
        return True
    return False
