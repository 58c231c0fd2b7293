"""Runs a scan on a Ray cluster. Each Ray task scans a range of positions, as a LocalScan with one worker.

Ray schedules the tasks, and runs those of a lost node again. A crash never reaches Ray, as the samples are loaded
in forks of its workers. The dataset goes to the nodes as a pickle, so that all have the same samples in the same order.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import logging
import os
import pickle
import secrets
import socket
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from rollcage.capture import resources
from rollcage.dataset import pickling
from rollcage.dataset.target import resolve
from rollcage.records import log
from rollcage.records.scan import FailedSample
from rollcage.scanner.failures import CannotScan, ScanUpdate
from rollcage.scanner.local import LocalScan
from rollcage.scanner.plan import Plan, plan_for

_TASK_SECONDS = 3.0
_FIRST_BATCHES = 8
_MOST_RETRIES = 10
_OOM_RETRIES = "RAY_task_oom_retries"


@dataclass(frozen=True)
class _ScanSpec:
    """Holds all that a node needs to take part in one scan."""

    token: str
    path: list[str]
    folder: str
    home: str | None
    """This is our HOME, if the nodes have been started with another."""
    identity: str
    plan: bytes | None
    target: str | None
    """If the dataset does not pickle, each node builds its own from this name and the `options`."""
    options: tuple[Any, ...]


@dataclass
class _NodeResult:
    """Holds what one Ray task found, and on which node."""

    node: str
    name: str
    update: ScanUpdate = field(default_factory=ScanUpdate)
    seconds: float = 0.0
    refusal: str | None = None
    """If this node can scan nothing, this says why."""


_known: dict[str, tuple[Plan, list[Any], list[int]]] = {}
"""In a Ray worker, this keeps each scan's plan, its controls, and the signatures of crashes that have a snapshot."""


def _unpack(spec: _ScanSpec) -> Plan:
    """Give this Ray worker the driver's paths, and return the plan."""
    sys.path += [entry for entry in spec.path if entry not in sys.path]
    with contextlib.suppress(OSError):
        os.chdir(spec.folder)
    if spec.home is not None:
        os.environ["HOME"] = spec.home
    if spec.plan is not None:
        plan: Plan = pickle.loads(spec.plan)["plan"]
        return plan
    plan = plan_for(resolve(spec.target), *spec.options)
    if plan.identity() != spec.identity:
        raise CannotScan("the target gives another dataset there. List its files in a fixed order.")
    return plan


def _scan(spec: _ScanSpec, spans: list[range]) -> _NodeResult:
    """Scan these positions. This is the function that Ray runs on the nodes."""
    import ray

    node = ray.get_runtime_context().get_node_id()
    result = _NodeResult(node, f"{socket.gethostname()} ({node[:8]})")
    try:
        if spec.token not in _known:
            _known[spec.token] = _unpack(spec), [], []
        plan, controls, snapshotted = _known[spec.token]
        with contextlib.closing(LocalScan(plan, 1, snapshotted)) as local_scan:
            local_scan.classifier.controls, began = controls, time.monotonic()
            for update in local_scan.run(spans):
                result.update.add(update)
            result.seconds = time.monotonic() - began
    except Exception as error:
        result.refusal = str(error) if isinstance(error, CannotScan) else f"{type(error).__name__}: {error}"
    return result


@contextlib.contextmanager
def _on_loopback() -> Iterator[dict[str, Any]]:
    """Set the environment for a private Ray instance that uses only loopback, and yield its options for `ray.init`."""
    from ray._private import ray_constants

    with contextlib.ExitStack() as stack:
        # Socket paths must be short. Without a cluster file in HOME, Ray asks cloud metadata services where it is.
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True))
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        private = {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        # Ray's memory monitor would kill the whole task. The kernel kills only the fork that has the sample.
        stack.enter_context(_variables(private | {"RAY_memory_monitor_refresh_ms": "0"}))
        # Otherwise Ray exchanges 127.0.0.1 for the machine's address. It reads the variable only as it is imported.
        stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", getattr(ray_constants, "ENABLE_RAY_CLUSTER", True))
        ray_constants.ENABLE_RAY_CLUSTER = False
        yield {"include_dashboard": False, "_temp_dir": home, "_node_ip_address": "127.0.0.1"}


@contextlib.contextmanager
def _connected(address: str, workers: int | None) -> Iterator[Any]:
    try:
        import ray
    except ImportError:
        raise CannotScan("--ray needs Ray: pip install 'rollcage[ray]'") from None
    with contextlib.ExitStack() as stack:
        options = {"num_cpus": workers, **stack.enter_context(_on_loopback())} if address == "local" else {}
        if not ray.is_initialized():
            stack.enter_context(_bounded_retries())
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise CannotScan(
                    f"no Ray cluster answers at {address!r} ({error}). Give its address, `auto` or `local`."
                ) from None
            stack.callback(ray.shutdown)
        yield ray


def _bounded_retries() -> contextlib.AbstractContextManager[None]:
    """Limit the retries after kills by Ray's memory monitor, which `max_retries` does not count.

    The driver reads this limit as it connects.
    """
    return _variables({_OOM_RETRIES: os.environ.get(_OOM_RETRIES, str(_MOST_RETRIES))})


@contextlib.contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        _restore(before)


def _restore(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def run(
    plan: Plan, spans: Iterable[range], address: str, workers: int | None, target: Any, options: tuple[Any, ...]
) -> Iterator[ScanUpdate]:
    """Yield updates as `LocalScan.run` does. `workers` limits how many tasks run at once."""
    if plan.keys is None:
        raise CannotScan("an iterable dataset is read by one worker, so a cluster is of no use. Leave out --ray.")
    try:
        pickling.dump({"plan": plan}, data := io.BytesIO(), resources.available_bytes() // 4, may_import=False)
        pickled: bytes | None = data.getvalue()
    except pickling.NotPortable as why:
        if not isinstance(target, str):
            raise CannotScan(f"{why}. Give the target as 'FILE.py:NAME', so that each node can build it.") from None
        pickled = None
    name = target if isinstance(target, str) else None
    path = [os.path.abspath(entry) for entry in sys.path]
    home = os.environ.get("HOME") if address == "local" else None
    spec = _ScanSpec(secrets.token_hex(8), path, os.getcwd(), home, plan.identity(), pickled, name, options)
    with _connected(address, workers) as ray:
        yield from _Driver(ray, spec, deque(spans), _FIRST_BATCHES * plan.batch_size, workers).run()


@dataclass
class _Driver:
    """Hands ranges of positions to Ray tasks, and has a second node check each sample that fails."""

    ray: Any
    spec: _ScanSpec
    todo: deque[range]
    size: int
    most_running: int | None

    def __post_init__(self) -> None:
        self._least = self.size
        self._reference = self.ray.put(self.spec)
        self._remote = self.ray.remote(num_cpus=1, max_retries=_MOST_RETRIES)(_scan)
        self._running: dict[Any, tuple[list[range], _NodeResult | None]] = {}
        """This has each task's ranges and, if it checks another node's bad samples, that node's result."""
        self._refusals: dict[str, _NodeResult] = {}

    def _nodes(self) -> dict[str, int]:
        """Return the number of cores of each node that can scan."""
        cores = {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in self.ray.nodes() if node["Alive"]}
        return {node: count for node, count in cores.items() if count and node not in self._refusals}

    def _submit(self, spans: list[range], node: str | None, first: _NodeResult | None = None) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        strategy = "SPREAD" if node is None else NodeAffinitySchedulingStrategy(node, soft=True)
        self._running[self._remote.options(scheduling_strategy=strategy).remote(self._reference, spans)] = spans, first

    def run(self) -> Iterator[ScanUpdate]:
        turn = 0
        while self.todo or self._running:
            if not (nodes := self._nodes()) and self._refusals:
                raise CannotScan(next(iter(self._refusals.values())).refusal)
            cores = [node for node, count in nodes.items() for _ in range(count)]
            while self.todo and len(self._running) < (self.most_running or len(cores) + 1):
                whole, turn = self.todo.popleft(), turn + 1
                # Tasks get smaller towards the end, so that all finish together.
                size = max(
                    self._least, min(self.size, (len(whole) + sum(map(len, self.todo))) // (2 * len(cores) or 1))
                )
                self.todo.extendleft(filter(None, [whole[size:]]))
                self._submit([whole[:size]], cores[turn % len(cores)] if self._refusals else None)
            for task in self.ray.wait(list(self._running), timeout=0.5)[0]:
                try:
                    result = self.ray.get(task)
                except self.ray.exceptions.OutOfMemoryError:
                    span = self._running[task][0][0]
                    raise CannotScan(
                        f"Ray kept killing the task for positions {span.start:,} to {span.stop - 1:,}, as its node ran "
                        "out of memory. Go on with fewer --workers, or without --ray to find a sample that takes it."
                    ) from None
                except self.ray.exceptions.RayError as error:
                    raise CannotScan(
                        f"Ray could not run the scan; is rollcage installed on every node? {error}"
                    ) from None
                yield self._accept(result, *self._running.pop(task))
            yield ScanUpdate()

    def _accept(self, result: _NodeResult, spans: list[range], first: _NodeResult | None) -> ScanUpdate:
        """Return the update for a finished task. It is empty if the work goes to another node first."""
        update = ScanUpdate()
        if result.refusal is not None:
            if self._refusals.setdefault(result.node, result) is result and self._nodes():
                log.say(f"node {result.name} is left out: {result.refusal}")
                cause = "nothing could be scanned"
                fault = FailedSample(
                    key=None, position=-1, kind="set-up", cause=cause, message=result.refusal, node=result.name
                )
                update.part.node_faults.append(fault)
            if first is None:
                self.todo.extendleft(spans)
                return update
            result, first = first, None
        elif first is None:
            self.size = max(
                self._least, min(8 * self.size, int(len(spans[0]) * _TASK_SECONDS / max(result.seconds, 1e-3)))
            )
        if first is not None:
            return first.update if result.node == first.node else _compared(first, result)
        suspects = [range(one.position, one.position + 1) for one in result.update.part.findings if one.alone]
        if suspects and (others := [node for node in self._nodes() if node != result.node]):
            self._submit(suspects, others[suspects[0].start % len(others)], result)
        else:
            update.add(result.update)
        return update


def _compared(first: _NodeResult, second: _NodeResult) -> ScanUpdate:
    """Return the first node's update, in which a sample that loads on the second node counts as the first's fault."""
    confirmed = {sample.position for sample in second.update.part.findings}
    part = first.update.part
    cleared = [sample for sample in part.findings if sample.alone and sample.position not in confirmed]
    part.findings = [sample for sample in part.findings if not sample.alone or sample.position in confirmed]
    part.node_faults += [msgspec.structs.replace(sample, node=first.name, entry=None) for sample in cleared]
    second.update.part.findings = []
    part.add(second.update.part)
    changes = {
        "bad_samples": [],
        "quarantine": [],
        "action": "retried",
        "explanation": [f"It loads on node {second.name}."],
    }
    incidents = {sample.incident for sample in cleared}
    return dataclasses.replace(
        first.update,
        incidents=[
            msgspec.structs.replace(one, **changes) if one.id in incidents else one for one in first.update.incidents
        ],
    )
