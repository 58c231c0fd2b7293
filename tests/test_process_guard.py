"""The suite's own guard, which keeps `make test-fast` free of processes."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.processes

WAYS = {
    "fork": ("os.wait() if os.fork() else os._exit(0)", "os.fork"),
    "subprocess": ("subprocess.run(['true'])", "subprocess.Popen"),
    "system": ("os.system('true')", "os.system"),
    "posix_spawn": ("os.waitpid(os.posix_spawnp('true', ['true'], os.environ), 0)", "os.posix_spawn"),
    "exec": ("pytest.raises(OSError, os.execv, '/no/such/program', ['program'])", "os.exec"),
    "spawn": ("start_and_join('spawn')", "multiprocessing's start"),
    "forkserver": ("start_and_join('forkserver')", "multiprocessing's start"),
    "tracker": ("multiprocessing.get_context('spawn').Lock()", "multiprocessing's spawnv_passfds"),
    "caught": ("with contextlib.suppress(BaseException): os.system('true')", "os.system"),
    "fixture": ("pass", "os.system"),
}
"""For each way to start a process: the body of a test, and what the guard calls it."""
HEAD = """
import contextlib, multiprocessing, os, subprocess, pytest

def start_and_join(method):
    (process := multiprocessing.get_context(method).Process()).start()
    process.join()

@pytest.fixture
def program():
    os.system('true')

def test_no_process(): pass
"""


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """Run each way in an unmarked and in a marked test, and return each test's failure, or None."""
    folder, source = tmp_path_factory.mktemp("guard"), HEAD
    for kind, mark in [("unmarked", ""), ("marked", "@pytest.mark.processes\n")]:
        for way, (body, _) in WAYS.items():
            source += f"{mark}def test_{kind}_{way}({'program' * (way == 'fixture')}):\n    {body}\n"
    (folder / "test_ways.py").write_text(source)
    (folder / "pytest.ini").write_text("[pytest]\nmarkers = processes\n")
    options = ["--disable-plugin-autoload", "-p", "tests.process_guard", "--junit-xml", "results.xml"]
    subprocess.run(
        [sys.executable, "-m", "pytest", *options], cwd=folder, env=os.environ | {"PYTEST_ADDOPTS": ""}, timeout=200
    )
    cases = ElementTree.parse(folder / "results.xml").iter("testcase")
    return {case.get("name"): next((problem.get("message") for problem in case), None) for case in cases}


@pytest.mark.parametrize("way", WAYS)
def test_a_test_that_starts_a_process_fails_unless_it_is_marked(way, failures):
    assert f"This test starts a process ({WAYS[way][1]})" in failures[f"test_unmarked_{way}"]
    assert failures[f"test_marked_{way}"] is None


def test_an_unmarked_test_that_starts_no_process_passes(failures):
    assert failures["test_no_process"] is None
