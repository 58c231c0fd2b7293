"""A torch that we do not recognise keeps its own iterator, and so does any on another system."""

import pytest

from rollcage import _torch
from tests.support import run_program


def test_this_torch_is_recognised():
    assert _torch.unrecognised() is None


@pytest.mark.parametrize(
    ("change", "named", "plain_loaders"),
    [
        ("name", "_disable_dynamo", "torch"),
        ("signature", "_generate_state", "torch"),
        ("option", "worker_method", "rollcage"),
    ],
)
def test_a_changed_torch_gets_its_own_iterator_and_one_warning(change, named, plain_loaders):
    result = run_program("other_torch.py", change)
    assert result.returncode == 0, result.stderr
    *loaders, plain, refusal = result.stdout.splitlines()
    assert loaders == ["torch.utils.data.dataloader [0, 1, 2]"] * 3
    assert plain.startswith(plain_loaders)
    (warning,) = [line for line in result.stderr.splitlines() if "rollcage does not" in line or "rollcage:" in line]
    assert all(named in text and "Upgrade rollcage" in text for text in (warning, refusal))


def test_elsewhere_than_linux_every_name_imports_and_says_what_it_cannot_do():
    result = run_program("elsewhere.py")
    assert result.returncode == 0, result.stderr
    batches, *refusals = result.stdout.splitlines()
    assert batches == "[0, 1, 2]"
    assert ["needs Linux" in refusal for refusal in refusals] == [True] * 3
