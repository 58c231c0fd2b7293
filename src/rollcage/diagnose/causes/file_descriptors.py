"""Tests whether the process had reached its limit on open files."""

from __future__ import annotations

import math
import re

from rollcage.diagnose import experiments
from rollcage.diagnose.context import FailureContext
from rollcage.diagnose.runner import TrialRunner
from rollcage.records.verdict import Verdict

NAME, RANK = "file-descriptors", 20

_REFUSED = re.compile(r"Too many open files|received 0 items of ancdata")
_SLACK = 4
"""A count this close to the limit has reached it, as the crash handler frees some descriptors for its report."""


def _is_at_limit(context: FailureContext) -> bool:
    held = context.incident.resources
    return held.get("open_files", 0) >= held.get("open_files_limit", math.inf) - _SLACK


def suggests(context: FailureContext) -> bool:
    return _is_at_limit(context) or _REFUSED.search(context.last_error) is not None


def examine(runner: TrialRunner) -> Verdict | str:
    context, held = runner.context, runner.context.incident.resources
    limit, leak = held.get("open_files_limit", 1024), 0.0
    evidence = [f"It had {held['open_files']:,} open."] if _is_at_limit(context) else []
    if refusal := _REFUSED.search(context.last_error):
        evidence.append(f"Its last error says {refusal[0]!r}.")
    # Only the count at a crash can be trusted, because an exception closes files as it propagates.
    count = held.get("open_files") if context.incident.kind == "crash" else None
    with runner.if_possible():
        counts = [use.open_files for use in experiments.measure_growth(runner).resource_use]
        if len(counts) > 2:  # The first batch is left out, as it may open files that are meant to stay open.
            leak = (counts[-1] - counts[1]) / ((len(counts) - 2) * context.batch_size)
            count = count or (None if leak > 0 else counts[-1])
    if count and count < limit // 2 and not _is_at_limit(context):
        return f"it had only {count:,} of {limit:,} open."
    more = f"raise the limit before the command with `ulimit -n {max(65536, 4 * limit)}`"
    if leak > 0:
        evidence.append(f"In a trial it kept {leak:.2g} more open for each sample.")
        fix = f"Close what {context.line} opens, as with a `with` block, or keep fewer handles; to gain time, {more}."
    elif not context.workers and not context.task_runs:
        fix = f"Each batch that the loop keeps from torch's own loader holds one: use rollcage's loader, or {more}."
    else:
        fix = f"Keep fewer files open, or {more}."
    return Verdict(
        cause=NAME,
        culprits=[],
        confidence="proven" if _is_at_limit(context) or leak > 0 else "likely",
        summary=f"The process ran out of file descriptors, of which it may have {limit:,}.",
        evidence=evidence,
        fix=fix,
    )
