"""A torch that we do not recognise keeps its own iterator, and so does any on another system."""

import multiprocessing
import os
import warnings
from multiprocessing.context import ForkContext, ForkProcess

import pytest

import rollcage
from rollcage import _torch
from rollcage.loader import fallback
from tests.support import run_program


def test_this_torch_is_recognised():
    assert _torch.unrecognised() is None


@pytest.mark.processes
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


@pytest.mark.processes
def test_elsewhere_than_linux_every_name_imports_and_says_what_it_cannot_do():
    result = run_program("non_linux.py")
    assert result.returncode == 0, result.stderr
    batches, *refusals = result.stdout.splitlines()
    assert batches == "[0, 1, 2]"
    assert ["needs Linux" in refusal for refusal in refusals] == [True] * 7


@pytest.mark.processes
def test_a_free_threaded_python_gets_torchs_iterator_and_one_warning():
    result = run_program("free_threaded.py")
    assert result.stdout.splitlines() == [*["torch.utils.data.dataloader"] * 2, "False", "[0, 1, 2]"], result.stderr
    assert result.stderr.count("does not support a free-threaded") == 1


class PreparedProcess(ForkProcess):
    def run(self):
        os.environ["PREPARED"] = "yes"
        super().run()


class PreparedContext(ForkContext):
    Process = PreparedProcess


class OwnQueues(ForkContext):
    def Queue(self):
        return super().Queue(100)


@pytest.mark.processes
def test_a_custom_multiprocessing_context_gets_torchs_iterator_and_one_warning(monkeypatch):
    def first_batch(kind, context, **options):
        read = lambda _: os.environ.get("PREPARED")  # noqa: E731
        return next(iter(kind([0], num_workers=1, collate_fn=read, multiprocessing_context=context, **options)))

    monkeypatch.setenv("ROLLCAGE_WARNED", "")
    patched = ForkContext()
    patched.Process = PreparedProcess
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert first_batch(rollcage.DataLoader, PreparedContext()) == "yes"
        assert first_batch(rollcage.DataLoader, OwnQueues()) is None
        assert first_batch(rollcage.StatefulDataLoader, patched) == "yes"
        assert first_batch(rollcage.DataLoader, patched, policy=rollcage.Policy(start_method="fork")) == "yes"
    ours = [str(warning.message) for warning in caught if "rollcage" in str(warning.message)]
    assert [("own Process" in text, "own Queue" in text) for text in ours] == [(True, False), (False, True)]


@pytest.mark.parametrize("context", [None, "fork", "spawn", "forkserver", multiprocessing.get_context(), ForkContext()])
def test_the_standard_contexts_keep_our_iterator(context):
    assert fallback.reason(rollcage.DataLoader([0], num_workers=1, multiprocessing_context=context)) is None
