"""An incident stores an illegal instruction as text, from which a verdict gets the same value back."""

import pytest

from rollcage.capture import instructions
from rollcage.capture.instructions import Instruction


@pytest.mark.parametrize(
    ("machine", "code", "text", "is_trap"),
    [
        ("x86_64", "0f 0b 90 90", "0f 0b 90 90 (a deliberate trap)", True),
        ("x86_64", "62 f1 7c 48", "62 f1 7c 48 (AVX-512)", False),
        ("x86_64", "0f 0e", "0f 0e (3DNow!)", False),
        ("x86_64", "06 90", "06 90", False),
        ("aarch64", "01 00 00 00 ff", "01 00 00 00 (a deliberate trap)", True),
        ("aarch64", "20 00 a0 04 ff", "20 00 a0 04", False),
    ],
)
def test_an_instruction_is_parsed_back_from_its_stored_text(machine, code, text, is_trap, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: machine)
    instruction, _ = instructions.explain(bytes.fromhex(code))
    assert (instruction.text(), instruction.is_trap) == (text, is_trap)
    assert Instruction.parse(text) == instruction
