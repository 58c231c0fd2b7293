"""Says which CPU features an illegal instruction needs. It decodes only x86, and only as far as the prefix."""

from __future__ import annotations

import contextlib
import platform
import re
from pathlib import Path
from typing import NamedTuple

TRAP = "a deliberate trap"

_AVX512_PARTS = (
    *("avx512vl", "avx512bw", "avx512dq", "avx512vbmi", "avx512_vbmi2", "avx512_vnni", "avx512_bf16"),
    *("avx512_fp16", "avx512er", "avx512_4fmaps"),
)
_LEGACY_PREFIXES = bytes([0x66, 0x67, 0xF2, 0xF3, 0x26, 0x2E, 0x36, 0x3E, 0x64, 0x65, *range(0x40, 0x50)])


class Instruction(NamedTuple):
    """An instruction that the CPU refused. An incident stores its `text`, so that wording is part of the format."""

    code: str
    """The first bytes in hexadecimal, such as "0f 0b"."""
    family: str | None = None
    """The extension that the instruction belongs to, such as "AVX-512", or `TRAP`. It is None if that is unknown."""

    @property
    def is_trap(self) -> bool:
        return self.family == TRAP

    def text(self) -> str:
        return self.code if self.family is None else f"{self.code} ({self.family})"

    @classmethod
    def parse(cls, text: str) -> Instruction:
        found = re.fullmatch(r"(.*?) \((.*)\)", text)
        return cls(found[1], found[2]) if found else cls(text)


def _cpu_flags() -> set[str]:
    with contextlib.suppress(OSError):
        if found := re.search(r"^flags\s*:(.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return set(found[1].split())
    return set()


def _family(code: bytes) -> tuple[str, tuple[str, ...]] | None:
    """Return the instruction's family, and the flags in /proc/cpuinfo of which it needs at least one."""
    first, second, _, opcode = code.lstrip(_LEGACY_PREFIXES).ljust(4, b"\0")[:4]
    table = second & 0x1F
    if first == 0x0F and second in (0x0B, 0xB9, 0xFF):
        return TRAP, ()
    if first == 0x0F and second in (0x0E, 0x0F):
        return "3DNow!", ("3dnow",)
    if first == 0x0F and second in (0x78, 0x79, 0x2B) and code[0] in (0x66, 0xF2, 0xF3):
        return "SSE4a", ("sse4a",)
    if first == 0x8F and table >= 8:
        return "XOP or TBM", ("xop", "tbm")
    if first == 0x62:
        return "AVX-512", ("avx512f", *_AVX512_PARTS)
    if first == 0xC4 and table == 3 and (0x5C <= opcode <= 0x5F or 0x68 <= opcode <= 0x6F or 0x78 <= opcode <= 0x7F):
        return "FMA4", ("fma4",)
    if first == 0xC4 and table == 2 and opcode in (0x49, 0x4B, 0x5C, 0x5E):
        return "AMX", ("amx_tile",)
    if first in (0xC4, 0xC5):
        return "AVX", ("avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "avx_vnni")
    return None


def explain(code: bytes) -> tuple[Instruction | None, str | None]:
    """Return the instruction, and the flags that it may need and this CPU does not have."""
    if not code:
        return None, None
    if platform.machine() != "x86_64":
        return Instruction(code[:4].hex(" "), TRAP if code[2:4] == b"\0\0" else None), None
    if (family := _family(code)) is None:
        return Instruction(code.hex(" ")), None
    name, needed = family
    flags = _cpu_flags()
    absent = [flag for flag in needed if flags and flag not in flags]
    if needed[:1] == ("avx512f",) and "avx512f" in absent:
        absent = ["avx512f"]
    return Instruction(code.hex(" "), name), ", ".join(absent) or None
