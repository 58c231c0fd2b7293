"""Puts a report and a snapshot together into the evidence of an incident."""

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
_USE = ("open_files", "dev_shm_size_bytes", "dev_shm_free_bytes")
_MOST_LOCALS = 16
_THREAD_FRAMES = 12
_NO_HANDLER = "rollcage was installed without a C compiler, so native frames and locals are missing"


def gather(report: Report, whole_stack: bool) -> Evidence:
    """`whole_stack` keeps the Python frames that lie outside a worker's loop."""
    snapshot, numbers = Snapshot.of(report), report.numbers
    threads, at_fault = snapshot.threads, snapshot.thread(numbers.get("thread"))
    loading = numbers.get("loading_thread") or numbers.get("pid")
    speaker = at_fault if at_fault and at_fault.python else snapshot.thread(loading)
    if not numbers and threads:  # Not asked, or silent, as in uninterruptible sleep. Its first thread loads.
        at_fault = speaker = min(threads, key=lambda thread: thread.id)

    lines = {frame.address: (frame.function, frame.file, frame.line) for frame in at_fault.native} if at_fault else {}
    native_stack, relayed = native.stack_of(report, lines)
    dumped, others = stacks.parse(report.python)
    groups = _python_groups(speaker.python) if speaker else []
    python_stack = stacks.trimmed([frame for group in groups for frame in group] or dumped, whole_stack)
    culprit = native.frame_at_fault(native_stack)
    address = native.fault_address(report, relayed)
    region = None if address is None else report.region_at(address)
    instruction, cpu_lacks = instructions.explain(report.data("instruction")[:8])
    use = {name: numbers[name] for name in _USE if name in numbers}
    missing = snapshot.missing
    if not handler.is_built():
        missing = _NO_HANDLER
    elif "repeat" in report:
        missing = "this repeats another incident, which has the snapshot with the locals"
    return Evidence(
        python_stack=python_stack,
        native_stack=native_stack,
        stack=_merge(python_stack, groups if speaker is at_fault else [], native_stack),
        library=culprit.module if culprit else None,
        library_function=culprit.function if culprit else None,
        package=packages.package_of(culprit.module) if culprit and culprit.module else None,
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
    numbers = report.numbers_in("sender")
    if (pid := numbers.get("sender")) is None:
        return None
    if pid == numbers.get("receiver"):
        return SELF
    name = report.text("sender_name").strip()[:64] or "a process that has since ended"
    return Sender(name, pid).text() if pid else "a process outside this container"


def _python_groups(frames: list[PythonFrame]) -> list[list[Frame]]:
    """Outermost first, split where the interpreter was entered from native code."""
    groups: list[list[Frame]] = []
    for raw in frames:
        if raw.entry or not groups:
            groups.append([])
        if not raw.shim:
            frame = stacks.frame(raw.file, raw.line, raw.function)
            shown = _telling(raw.variables) if messages.is_users(frame) else {}
            groups[-1].append(msgspec.structs.replace(frame, locals=shown or None))
    return groups


def _telling(variables: dict[str, str]) -> dict[str, str]:
    """Those that may identify the input. pystack shows any other object as only its type and address."""
    kept = [(name, value) for name, value in variables.items() if not value.startswith("<") and name[:2] != "__"]
    return {name: "(hidden)" if SECRET.search(name) else value[:200] for name, value in kept[:_MOST_LOCALS]}


def _merge(python: list[Frame], groups: Sequence[list[Frame]], native_stack: Sequence[Frame]) -> list[Frame]:
    """One stack, outermost first, without the interpreter's own frames.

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
    ours = next((at for at, frame in enumerate(frames) if frame.function == "__restore_rt"), len(frames))
    stack = _merge(stacks.trimmed(python, True), [], frames[:ours])
    return Thread(id=raw.id, name=raw.name, holds_gil=raw.holds_gil, stack=stack[-_THREAD_FRAMES:])
