"""Combines the crash handler's report and the inspector's snapshot into the evidence of an incident."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

import msgspec

from rollcage.capture import cores, handler, instructions, native, packages, resources, stacks
from rollcage.capture.report import Report
from rollcage.capture.snapshot import PythonFrame, SeenThread, Snapshot
from rollcage.records import messages
from rollcage.records.descriptions import Sender
from rollcage.records.incident import SELF, Evidence, Frame, Thread

SECRET = re.compile(r"secret|passw|token$|^token_(?!ids?)|api_?key|access_?key|credential|auth|cookie", re.IGNORECASE)
_RESOURCE_FIELDS = ("open_files", "dev_shm_size_bytes", "dev_shm_free_bytes")
_MOST_LOCALS = 16
_THREAD_FRAMES = 12
_NO_HANDLER = "rollcage was installed without a C compiler, so native frames and locals are missing"


def gather(report: Report, whole_stack: bool) -> Evidence:
    """Return the evidence in a report. With `whole_stack`, keep the Python frames outside a worker's loop too."""
    snapshot, numbers = Snapshot.of(report), report.numbers
    threads, at_fault = snapshot.threads, snapshot.thread(numbers.get("thread"))
    loading = numbers.get("loading_thread") or numbers.get("pid")
    python_thread = at_fault if at_fault and at_fault.python else snapshot.thread(loading)
    # There is no report if none was asked for, or if the process could not answer, as in uninterruptible sleep. Then
    # the first thread is used, because that one loads the samples.
    if not numbers and threads:
        at_fault = python_thread = min(threads, key=lambda thread: thread.id)

    lines = {frame.address: (frame.function, frame.file, frame.line) for frame in at_fault.native} if at_fault else {}
    native_stack, relayed = native.stack_of(report, lines)
    dumped, others = stacks.parse(report.python)
    groups = _python_groups(python_thread.python) if python_thread else []
    python_stack = stacks.trimmed([frame for group in groups for frame in group] or dumped, whole_stack)
    faulty_frame = native.frame_at_fault(native_stack)
    address = native.fault_address(report, relayed)
    region = None if address is None else report.region_at(address)
    instruction, cpu_lacks = instructions.explain(report.data("instruction")[:8])
    use = {name: numbers[name] for name in _RESOURCE_FIELDS if name in numbers}
    missing = snapshot.missing
    if not handler.is_built():
        missing = _NO_HANDLER
    elif "repeat" in report:
        missing = "this repeats another incident, which has the snapshot with the locals"
    return Evidence(
        python_stack=python_stack,
        native_stack=native_stack,
        stack=_merge(python_stack, groups if python_thread is at_fault else [], native_stack),
        library=faulty_frame.module if faulty_frame else None,
        library_function=faulty_frame.function if faulty_frame else None,
        package=packages.package_of(faulty_frame.module) if faulty_frame and faulty_frame.module else None,
        fault_address=None if address is None else f"{address:#x}",
        fault_region=None if address is None else native.describe_address(report, address).text(),
        fault_file=region.path if region and region.path.startswith("/") else None,
        instruction=None if instruction is None else instruction.text(),
        cpu_lacks=cpu_lacks,
        sender=_sender(report),
        threads=[_thread(thread) for thread in threads if thread is not at_fault]
        or [Thread(stack=stacks.trimmed(stack, True)[-_THREAD_FRAMES:]) for stack in others[:32]],
        cpu=numbers.get("cpu"),
        resources=resources.gather(report.text("status"), report.text("limits")) | use,
        environment=resources.environment(),
        core=snapshot.core or (cores.kernel_core(numbers.get("pid", 0)) if "core_wanted" in report else None),
        executable=os.path.realpath("/proc/self/exe"),
        missing=missing,
    )


def _sender(report: Report) -> str | None:
    """Describe the process that sent the signal, or return None if no process did."""
    numbers = report.numbers_in("sender")
    if (pid := numbers.get("sender")) is None:
        return None
    if pid == numbers.get("receiver"):
        return SELF
    name = report.text("sender_name").strip()[:64] or "a process that has since ended"
    return Sender(name, pid).text() if pid else "a process outside this container"


def _python_groups(frames: list[PythonFrame]) -> list[list[Frame]]:
    """Return the frames, outermost first, split into groups where native code entered the interpreter."""
    groups: list[list[Frame]] = []
    for raw in frames:
        if raw.entry or not groups:
            groups.append([])
        if not raw.shim:
            frame = stacks.frame(raw.file, raw.line, raw.function)
            shown = _informative(raw.variables) if messages.is_users(frame) else {}
            groups[-1].append(msgspec.structs.replace(frame, locals=shown or None))
    return groups


def _informative(variables: dict[str, str]) -> dict[str, str]:
    """Return the variables that may identify the input. pystack shows other objects only by type and address."""
    kept = [(name, value) for name, value in variables.items() if not value.startswith("<") and name[:2] != "__"]
    return {name: "(hidden)" if SECRET.search(name) else value[:200] for name, value in kept[:_MOST_LOCALS]}


def _merge(python: list[Frame], groups: Sequence[list[Frame]], native_stack: Sequence[Frame]) -> list[Frame]:
    """Return the Python and native frames as one stack, outermost first, without the interpreter's own frames.

    From the inside out, each native frame that runs Python takes the next of `groups`. Without groups,
    only the innermost native frames can be placed.
    """
    remaining, waiting = list(python), list(groups)
    merged: list[Frame] = []
    for frame in reversed(native_stack):
        if native.runs_python(frame):
            group = waiting.pop() if waiting else list(remaining)
            for member in reversed(group):
                if remaining and remaining[-1] == member:
                    merged.append(remaining.pop())
            if not remaining:
                break
        elif not native.is_interpreter(frame) or not merged:
            merged.append(frame)
    return remaining + merged[::-1]


def _thread(raw: SeenThread) -> Thread:
    groups = _python_groups(raw.python)
    python = [msgspec.structs.replace(frame, locals=None) for group in groups for frame in group]
    frames = [Frame(frame.function, module=frame.module) for frame in raw.native]
    handler_start = next((at for at, frame in enumerate(frames) if frame.function == "__restore_rt"), len(frames))
    stack = _merge(stacks.trimmed(python, True), [], frames[:handler_start])
    return Thread(id=raw.id, name=raw.name, holds_gil=raw.holds_gil, stack=stack[-_THREAD_FRAMES:])
