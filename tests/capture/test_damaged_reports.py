"""A dying process may write anything. Reading it neither raises nor waits, and gives an incident that can be kept."""

import json
import os
import random
import re
import subprocess
import sys

import pytest

from rollcage.capture import evidence, stacks
from rollcage.capture.report import Report
from rollcage.cli.views import terminal
from rollcage.records import messages
from rollcage.records.failure import Failure
from rollcage.records.store import Store
from tests.support import PROGRAMS, functions, stored

ROUNDS = 300
ODD_VALUES = [None, -1, 1 << 70, 1.5, "", "\0", "\ud800", [], [[]], {}, {"": 1}, True]


@pytest.fixture
def real_report(native, tmp_path):
    start = "from rollcage.capture.handler import arm_worker; arm_worker(1, 0, False); import runpy, sys; "
    start += "del sys.argv[0]; runpy.run_path(sys.argv[0])"
    with open(tmp_path / "status_page", "w+b", buffering=0) as status_page:
        status_page.write(bytes(4096))
        subprocess.run([sys.executable, "-c", start, PROGRAMS / "crashes.py", native, "null_read"], stdout=status_page)
    written = (tmp_path / "status_page").read_bytes()[4096:]
    assert evidence.gather(Report(written), whole_stack=False).python_stack[-1].locals
    return written


def with_odd_value(value, draws):
    """One part, at any depth, is exchanged."""
    if not (value and isinstance(value, list | dict)) or draws.random() < 0.1:
        return draws.choice(ODD_VALUES)
    value = value.copy()
    place = draws.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[place] = with_odd_value(value[place], draws)
    return value


def damaged(report, draws, words):
    sections = re.split(rb"(?=\n@@rollcage )", report)
    for _ in range(draws.randint(1, 4)):
        at = draws.randrange(len(sections))
        part, way = sections[at], draws.randrange(6)
        cut = draws.randint(0, len(part))
        if way == 0:
            part = part[:cut]
        elif way == 1:
            part = part[:cut] + draws.randbytes(16) + part[cut + 16 :]
        elif way == 2:
            part += b"\n@@rollcage %s\n%s" % (
                draws.choice([b"core_wanted", b"start", b"snapshot"]),
                draws.choice(words),
            )
        elif way < 5:
            pattern, word = draws.choice([rb"\b\d+\b", rb'/[^\s"]+']), draws.choice(words)
            part = re.sub(pattern, lambda found, word=word: word if draws.random() < 0.7 else found[0], part)
        else:
            part += b"\n@@rollcage snapshot\n"
            part += json.dumps(with_odd_value(json.loads(Report(report).text("snapshot")), draws)).encode()
            at = -1
        sections[at] = part
    return b"".join(sections)


@pytest.mark.processes
def test_whatever_a_report_holds_it_gives_an_incident_that_can_be_stored_and_shown(real_report, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "text").write_bytes(b"# coding: none\n\xff")
    (tmp_path / "library").write_bytes(b"\x7fELF\x02" + b"\xff" * 200)
    words = [bytes(tmp_path / name) for name in ("pipe", "text", "library")]
    words += [b"/dev/zero", b"/", b"/a\0b", b"[heap]", b"\xff", b"0", b"9" * 400, b"9" * 5000, b"[" * 5000]
    draws, store = random.Random(0), Store(tmp_path / "fuzz")
    for _ in range(ROUNDS):
        found = evidence.gather(Report(damaged(real_report, draws, words)), whole_stack=False)
        incident = Failure(kind="crash", stage="fetch", evidence=found).incident()
        "".join([messages.describe(incident), *terminal.details(incident, 100)]).encode()
        store.save(incident)
    assert len(stored(store.directory)) == ROUNDS


def test_a_script_that_came_through_a_pipe_is_not_read_again(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert stacks.frame(str(tmp_path / "pipe"), 1, "<module>").source is None


def test_the_c_stack_that_python_3_14_adds_does_not_hide_the_thread_at_fault():
    dump = """Current thread 0x00007f87a2ec76c0 [Thread-1 (read)] (most recent call first):
  File "data.py", line 7 in read

Thread 0x00007f87a32c7780 [python] (most recent call first):
  File "data.py", line 30 in <module>

Current thread's C stack trace (most recent call first):
  Binary file "/lib/libc.so.6", at +0x3c050 [0x7f87a3306050]
"""
    at_fault, (other,) = stacks.parse(dump)
    assert (functions(at_fault), functions(other)) == (["read"], ["<module>"])
