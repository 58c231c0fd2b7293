"""Reads the native side of a crash report: its frames, the library at fault, and the memory that was touched."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import signal
from collections.abc import Sequence

from rollcage.capture import symbols
from rollcage.capture.report import Report
from rollcage.records import damage, messages
from rollcage.records.descriptions import NOT_MAPPED, NULL_POINTER, STACK_OVERFLOW, FaultRegion
from rollcage.records.incident import Frame

_RUNTIME = re.compile(
    r"(libc|libm|libdl|librt|libpthread|libstdc\+\+|libc\+\+(abi)?|libgcc_s|ld|_handler|_guard_pages)[.-]|\[vdso"
)
_INTERPRETER = re.compile(r"(lib)?python(\d|$)")
_MOST_FRAMES = 96
_LONGEST_CYCLE = 16
_DAMAGE_KINDS = dict(enumerate((damage.OVERRUN, damage.UNDERRUN, damage.USE_AFTER_FREE, damage.DOUBLE_FREE), 1))
"""guard_pages.c has the same numbers."""


def is_interpreter(frame: Frame) -> bool:
    return _INTERPRETER.match(os.path.basename(frame.module or "")) is not None


def runs_python(frame: Frame) -> bool:
    """Return whether this native frame is the interpreter running Python frames."""
    return frame.function.startswith("_PyEval_EvalFrameDefault")


def is_runtime(frame: Frame) -> bool:
    """Return whether the frame belongs to the interpreter, the C or C++ runtime, or our own handler."""
    return is_interpreter(frame) or _RUNTIME.match(os.path.basename(frame.module or "")) is not None


def stack_of(report: Report, lines: dict[int, tuple[str, str, int]]) -> tuple[list[Frame], bool]:
    """Return the frames of the thread at fault, outermost first, and whether another handler relayed the signal.

    `lines` has the function, file and line that a debugger finds at some of the addresses.
    """
    raw = report.frames
    interrupted = [number for number, (by_signal, _) in enumerate(raw) if by_signal]
    only_pc = [(True, report.numbers["pc"])] if "pc" in report.numbers else []
    # If no frame was interrupted, the unwinder never left our handler.
    raw = raw[interrupted[0] :] if interrupted else only_pc
    frames = _named(report, raw, lines)
    # A faulthandler that was enabled after us gets the signal first, and raises it again from its handler.
    inner = next((number for number, (by_signal, _) in enumerate(raw) if by_signal and number), 0)
    relayed = 0 < inner <= 6 and all(map(is_runtime, frames[:inner])) and "sender" in report.numbers
    return _folded(frames[inner:] if relayed else frames)[:_MOST_FRAMES][::-1], relayed


def callers(report: Report, addresses: Sequence[int]) -> list[Frame]:
    """Return a Frame for each return address, by the report's memory map."""
    return _named(report, [(False, address) for address in addresses], {})


def _named(report: Report, raw: Sequence[tuple[bool, int]], lines: dict[int, tuple[str, str, int]]) -> list[Frame]:
    """Return a Frame for each address, with the name of its function and its library."""
    places = []
    for by_signal, address in raw:
        # A return address may lie in the next function, when the call was the last instruction.
        region = report.region_at(code := address - (not by_signal))
        if region is None or "x" not in region.permissions:
            break  # The stack has been overwritten, so the remaining addresses are not frames.
        places.append((region.path, code - region.start + region.offset, address))
    names = {
        path: symbols.functions_at(path, [offset for other, offset, _ in places if other == path])
        for path in {path for path, _, _ in places}
    }
    frames = []
    for path, offset, address in places:
        function = names[path][offset] or f"+{offset:#x}"
        their_function, file, line = lines.get(address, ("", "", 0))
        agrees = bool(line) and their_function.partition("(")[0] == function.partition("(")[0]
        frames.append(Frame(function, file if agrees else None, line if agrees else None, module=path or None))
    return frames


def _folded(frames: list[Frame]) -> list[Frame]:
    """Return the frames with each recursion shortened to one cycle and a count."""
    folded, at = [], 0
    while at < len(frames):
        for period in range(1, _LONGEST_CYCLE + 1):
            turn, turns = frames[at : at + period], 1
            while frames[at + turns * period : at + (turns + 1) * period] == turn:
                turns += 1
            if turns > 3 and not any(map(runs_python, turn)):
                folded += [*turn, Frame(f"[{turns - 1} or more further turns of this recursion]")]
                at += turns * period
                break
        else:
            folded.append(frames[at])
            at += 1
    return folded


def frame_at_fault(stack: Sequence[Frame]) -> Frame | None:
    """Return the innermost frame outside the runtime and the interpreter. The search stops at Python code."""
    own = itertools.takewhile(lambda frame: not runs_python(frame), reversed(stack))
    return next((frame for frame in own if frame.module and not is_runtime(frame)), None)


def function_and_library(frame: Frame) -> str:
    """Return words such as "expand() in libmasks.so", or only the library if the function has no known name."""
    library = os.path.basename(frame.module or "")
    return library if frame.function.startswith("+") else f"{messages.short_function(frame.function)}() in {library}"


def fault_address(report: Report, relayed: bool) -> int | None:
    """Return the address whose use caused the crash, if it is known."""
    numbers = report.numbers
    if (damaged := report.numbers_in("damage").get("address")) is not None:
        return damaged
    if relayed and numbers.get("signal") in (signal.SIGSEGV, signal.SIGBUS):
        return numbers.get("last_fault")
    # With SI_KERNEL the CPU gave no address, as for a pointer that is not canonical, and the field is 0.
    return numbers.get("address") if numbers.get("code") != 0x80 else None


def _damage_in(report: Report) -> damage.Damage | None:
    """Return the damage for which guard pages have stopped the process, if they have."""
    numbers = report.numbers_in("damage")
    if "caller" not in numbers or (kind := _DAMAGE_KINDS.get(numbers.get("kind", 0))) is None:
        return None
    start, size, reach = numbers.get("start", 0), numbers.get("size", 0), numbers.get("reach")
    # Python rounds a small block up to a multiple of 16 bytes, and glibc to 8 bytes more than such a multiple.
    usable = (size + 15) // 16 * 16 if numbers.get("of_python") else max(24, (size + 7) // 16 * 16 + 8)
    by = frame_at_fault(callers(report, [numbers["caller"]]))
    return damage.Damage(
        kind,
        size,
        numbers.get("address", 0) - start,
        is_noticed_later=reach is not None,
        may_be_earlier=not numbers.get("in_this_step") and (reach is not None or kind != damage.OVERRUN),
        is_in_padding=kind == damage.OVERRUN and reach is not None and reach - start <= usable and reach % 16 != 0,
        by=function_and_library(by) if by else None,
    )


def describe_address(report: Report, address: int) -> FaultRegion:
    if (found := _damage_in(report)) is not None:
        return FaultRegion(found.text())
    region = report.region_at(address)
    forbidden = region is None or region.permissions.startswith("---")
    if address < 1 << 16:
        return NULL_POINTER
    if forbidden and abs(address - report.numbers.get("sp", 0)) < 1 << 16:
        return STACK_OVERFLOW
    if region is None:
        return NOT_MAPPED
    if not region.path.startswith("/"):
        return FaultRegion(region.path.strip("[]") or "anonymous memory", region.permissions)
    offset = address - region.start + region.offset
    with contextlib.suppress(OSError):
        if (size := os.stat(region.path).st_size) <= offset:
            return FaultRegion(region.path, region.permissions, offset, size)
    return FaultRegion(region.path, region.permissions, offset)
