"""Uses every public name after hiding what macOS and Windows lack."""

import _signal
import signal
import socket
import sys

import torch  # noqa: F401

sys.platform, sys.modules["fcntl"], sys.modules["resource"] = "darwin", None, None
del _signal.SIGRTMAX, signal.SIGRTMAX, socket.MSG_CMSG_CLOEXEC

from rollcage import *  # noqa: E402, F403

rollcage = sys.modules["rollcage"]
rollcage.install()
loader = rollcage.StatefulDataLoader(range(3))
print([batch.item() for batch in loader])
for needs_linux in (loader.state_dict, lambda: rollcage.why(loader), lambda: rollcage.scan(loader)):
    try:
        needs_linux()
    except (RuntimeError, ValueError) as error:
        print(error)
