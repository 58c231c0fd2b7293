"""Uses every public name after hiding what macOS and Windows lack."""

import _signal
import contextlib
import signal
import socket
import sys
from functools import partial

import torch  # noqa: F401

sys.platform, sys.modules["fcntl"], sys.modules["resource"] = "darwin", None, None
del _signal.SIGRTMAX, signal.SIGRTMAX, socket.MSG_CMSG_CLOEXEC

from rollcage import *  # noqa: E402, F403

rollcage = sys.modules["rollcage"]
rollcage.install()
loader = rollcage.StatefulDataLoader(range(3))
print([batch.item() for batch in loader])
for needs_linux in (
    loader.state_dict,
    *(partial(getattr(rollcage, name), loader) for name in ("why", "scan", "check")),
):
    try:
        needs_linux()
    except (RuntimeError, ValueError) as error:
        print(error)

from rollcage.cli import main  # noqa: E402

sys.stderr = sys.stdout
for command in ("why", "scan", "check"):
    with contextlib.suppress(SystemExit):
        main([command, "train.py:loader"])
