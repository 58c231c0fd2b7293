"""Implements `rollcage.install()`."""

from __future__ import annotations

import os
import sys

from rollcage.inject import environment, startup
from rollcage.records import job, log, settings
from rollcage.records.policy import Policy, require_policy


def install(policy: Policy | None = None) -> None:
    """Give every torch DataLoader our iterator, here and in the Python processes started from here on.

    Subclasses and loaders that exist already are included. A loader's own `policy` wins over this one,
    field by field. A crash of the process itself is reported too.
    """
    require_policy(policy)
    if sys.platform != "linux":
        log.say_once("platform", "install() needs Linux. Here loaders stay torch's own.")
        return
    settings.set_installed(policy)
    os.environ.update(environment.for_children(os.environ, job.job_id()))
    startup.start()
