"""Makes a script that reproduces a failure without rollcage, for a bug report.

Each form of the script is run before it is offered, unless the failure is a hang or a kill.
"""

from __future__ import annotations

import functools
import os
import signal
import sys
from typing import NoReturn

from rollcage.diagnose import script
from rollcage.diagnose.runner import TrialRunner
from rollcage.records import log, messages, words
from rollcage.records.failure import Failure
from rollcage.records.protocol import WorkerConfig
from rollcage.records.verdict import TrialCount
from rollcage.recovery.blame import Keys
from rollcage.worker import new_interpreter

_DIFFERENT = "none failed the same way"
_TERSELY = "import runpy, sys; sys.tracebacklimit = 0; runpy.run_path(sys.argv[1], run_name='__main__')"


def write(runner: TrialRunner, keys: Keys, evidence: list[str]) -> str | None:
    """Store a script and return its path. If there is none, or it was not run, a line in `evidence` says so."""
    context, incident = runner.context, runner.context.incident
    title = f"Loading {words.samples(keys)}: {messages.manner(incident)} in {context.library or context.line}."
    request = script.Request(
        context.task_of(keys), words.printable(title), context.collates and incident.stage != "fetch"
    )
    # The script of a hang is not run, as that cannot be told from a slow start. Nor is that of a kill, which may
    # exhaust memory again.
    runnable = incident.kind in ("crash", "exit", "exception")
    why, tried = _DIFFERENT, set()
    for form in script.FORMS if runnable else script.FORMS[1:]:
        made = runner.one(None, runner.trial([], call=functools.partial(script.compose, request, form)))
        if not made.answers:
            why = made.set_up_errors[0] if made.set_up_errors else made.failure.message if made.failure else why
            continue
        text, data = made.answers[0]
        if text in tried:
            continue
        tried.add(text)
        if (path := log.attach(incident, ".py", text)) is None:
            return None
        if data:
            log.attach(incident, script.DATA_SUFFIX, data)
        if not runnable:
            evidence.append("The script below has not been run.")
            return str(path)
        run = functools.partial(_run, str(path), form == "pickle" and incident.kind == "crash")
        ending, why = runner.one(None, runner.trial([], call=run, hang_seconds=None)).failure, _DIFFERENT
        if ending is not None and _is_same(context.failure, ending):
            runner.count(TrialCount("the script below, without rollcage", 1, 1))
            return str(path)
        path.unlink(missing_ok=True)
        path.with_suffix(script.DATA_SUFFIX).unlink(missing_ok=True)
    evidence.append(f"No script could be written to reproduce it: {why}.")
    return None


def _run(path: str, tersely: bool, _: WorkerConfig) -> NoReturn:
    """Replace this trial with the script, which with `tersely` prints no tracebacks.

    torch may chain a second error to the one that names its worker's signal, and only the last lines are kept.
    """
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.execve(sys.executable, [sys.executable, *["-c", _TERSELY] * tersely, path], new_interpreter.plain_environment())


def _is_same(failure: Failure, ending: Failure) -> bool:
    """Return whether the script ended in the way that the job failed."""
    if failure.kind == "exception":
        return f"{failure.exception}" in ending.message and ending.exit_code == 1
    if failure.kind == "exit":
        return ending.exit_code == failure.exit_code and "Traceback" not in ending.message
    in_torchs_worker = f"killed by signal: {signal.strsignal(signal.Signals[failure.signal or ''])}"
    return ending.signal == failure.signal or in_torchs_worker in ending.message
