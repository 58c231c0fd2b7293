"""A PyTorch DataLoader that survives worker crashes and says why they happened.

The names in `__all__` are the public interface; every submodule is private. They are imported on
first use, so that the command line and the start of a job's processes do not have to load torch.
"""

TYPE_CHECKING = False  # Without importing `typing`, which every process of a job would pay for.
if TYPE_CHECKING:
    from rollcage.checker.check import check
    from rollcage.inject.install import install
    from rollcage.loader.dataloader import DataLoader
    from rollcage.loader.record import statistics
    from rollcage.loader.stateful import StatefulDataLoader
    from rollcage.loader.why import why
    from rollcage.records.incident import Incident, WorkerError
    from rollcage.records.log import incidents
    from rollcage.records.policy import Policy
    from rollcage.records.verdict import Verdict
    from rollcage.scanner.scan import scan
    from rollcage.worker.samples import samples
del TYPE_CHECKING

__all__ = [
    "DataLoader",
    "Incident",
    "Policy",
    "StatefulDataLoader",
    "Verdict",
    "WorkerError",
    "check",
    "incidents",
    "install",
    "samples",
    "scan",
    "statistics",
    "why",
]

_HOMES = {
    "DataLoader": "loader.dataloader",
    "Incident": "records.incident",
    "Policy": "records.policy",
    "StatefulDataLoader": "loader.stateful",
    "Verdict": "records.verdict",
    "WorkerError": "records.incident",
    "check": "checker.check",
    "incidents": "records.log",
    "install": "inject.install",
    "samples": "worker.samples",
    "scan": "scanner.scan",
    "statistics": "loader.record",
    "why": "loader.why",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'rollcage' has no attribute {name!r}")
    import sys

    needs_stand_in = sys.platform != "linux" and name in ("StatefulDataLoader", "check", "why")
    home = "loader.non_linux" if needs_stand_in else _HOMES[name]
    value = globals()[name] = getattr(__import__(f"rollcage.{home}", fromlist=[name]), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
