"""Formats the results as Markdown."""

import statistics
from collections.abc import Sequence

from figures import Results, Round, number, ratios, spread, table, values
from setups import BASELINE, LIMIT, OURS
from workloads import WORKLOADS

_MEASURES = (
    ("rate", "Batches per second", 1),
    ("cpu", "Main-process CPU per batch, microseconds", 1e6),
    ("first", "Time to the first batch, milliseconds", 1e3),
    ("memory", "Peak memory (PSS), MiB", 2**-20),
    ("recovery", "Longest wait for a batch after a worker is killed, milliseconds", 1e3),
)


def _cell(rounds: Sequence[Round], field: str, scale: float) -> str:
    """A failure in any round is shown, also beside the figures of the others."""
    parts = [spread(figures, scale)] if (figures := values(rounds, field)) else []
    parts += [one.no_recovery for one in rounds if one.no_recovery and field == "recovery"]
    parts += [one.problem.partition(":")[0] for one in rounds if one.problem]
    return "; ".join(dict.fromkeys(parts)) or "not measured"


def _lead(name: str, by_loader: dict[str, list[Round]]) -> str:
    peers = {
        loader: ratios(by_loader[OURS], rounds) for loader, rounds in by_loader.items() if loader not in (OURS, LIMIT)
    }
    leads = {loader: statistics.median(found) for loader, found in peers.items() if found}
    best = min(leads, key=leads.get)
    verdict = "yes" if leads[best] > 1 else "no, MISSED" if WORKLOADS[name].must_lead else "no"
    absent = f"; no figure for {', '.join(sorted(peers.keys() - leads))}" if len(leads) < len(peers) else ""
    return f"{verdict}: {number(leads[best])} of {best}{absent}"


def _verdicts(name: str, by_loader: dict[str, list[Round]]) -> list[str]:
    ours, theirs, target = by_loader[OURS], by_loader[BASELINE], WORKLOADS[name].target
    if not (gains := ratios(ours, theirs)):
        return [name, "not measured", f"{target:g}, MISSED", *["not measured"] * 3]
    shares = ratios(ours, by_loader.get(LIMIT, []))
    memory = "not measured"
    if (our_peaks := values(ours, "memory")) and (their_peaks := values(theirs, "memory")):
        share = statistics.median(our_peaks) / statistics.median(their_peaks)
        memory = f"{share:.2f}, {'met' if share <= 1 else 'MISSED'}"
    return [
        name,
        spread(gains),
        f"{target:g}, {'met' if statistics.median(gains) >= target else 'MISSED'}",
        _lead(name, by_loader),
        f"{statistics.median(shares):.1%}" if shares else "not measured",
        memory,
    ]


def markdown(results: Results) -> str:
    loaders = list(next(iter(results.values())))
    sections = []
    if OURS in loaders and BASELINE in loaders:
        header = ["Workload", "Multiple of torch's rate", "Target", "Ahead of every peer"]
        header += ["Share of the limit", "Memory over torch's"]
        sections += ["### Targets", table(header, [_verdicts(*pair) for pair in results.items()])]
    for field, title, scale in _MEASURES:
        shown = [loader for loader in loaders if field == "rate" or loader != LIMIT]
        rows = [[name, *(_cell(results[name][loader], field, scale) for loader in shown)] for name in results]
        sections += [f"### {title}", table(["Workload", *shown], rows)]
    layouts = [[name, f"`{WORKLOADS[name].layout}`"] for name in results]
    sections += ["### Workloads", table(["Workload", "One batch"], layouts)]
    problems = [
        f"- {loader} on {name}: {problem}"
        for name, by_loader in results.items()
        for loader, rounds in by_loader.items()
        for problem in dict.fromkeys(one.problem for one in rounds if one.problem)
    ]
    if problems:
        sections += ["### Missing figures", "\n".join(problems)]
    return "\n\n".join(sections)
