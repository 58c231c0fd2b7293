"""A pytest plugin that fails a test which starts a process without being marked `processes`."""

import multiprocessing.process
import multiprocessing.util
import sys

import pytest

AUDIT_EVENTS = {"os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "os.spawn", "os.system", "subprocess.Popen"}
UNAUDITED = [(multiprocessing.process.BaseProcess, "start"), (multiprocessing.util, "spawnv_passfds")]
"""Under spawn and forkserver, multiprocessing starts its processes and its helpers without any of those events."""

attempts = None
"""How the running test has tried to start a process, or None while that is allowed."""


def refuse(how):
    attempts.append(how)
    fail()


def fail():
    pytest.fail(f"This test starts a process ({attempts[0]}). Mark it with @pytest.mark.processes.")


def audit(event, _arguments):
    if attempts is not None and event in AUDIT_EVENTS:
        refuse(event)


def pytest_configure():
    sys.addaudithook(audit)


def guard(item):
    global attempts
    if item.get_closest_marker("processes"):
        return (yield)
    attempts = []
    try:
        with pytest.MonkeyPatch.context() as patch:
            for owner, name in UNAUDITED:
                patch.setattr(owner, name, lambda *_, name=name: refuse(f"multiprocessing's {name}"))
            result = yield
        if attempts:  # The code under test has caught the refusal.
            fail()
        return result
    finally:
        attempts = None


pytest_runtest_setup = pytest_runtest_call = pytest.hookimpl(wrapper=True)(guard)
