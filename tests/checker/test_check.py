"""What `rollcage check` promises whatever it finds. tests/quality/test_findings.py has the kinds of finding."""

import ctypes
import dataclasses
import io
import json
import multiprocessing
import os
import random
import signal
import textwrap

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch.utils.data import DataLoader, DistributedSampler

import rollcage
from rollcage.cli import main
from tests.quality.silent_faults import (
    ByEpoch,
    Indexed,
    Stream,
    loader,
    noisy,
    rank_and_size,
    seek_and_read,
    share,
    share_of_rank,
    shuffled,
)
from tests.support import generator_states, run_rollcage

pytestmark = pytest.mark.processes


def kinds(result):
    return [finding.kind for finding in result.findings]


def command(source, folder, *flags):
    header = "import torch.distributed as dist\nfrom tests.quality.silent_faults import *\n"
    (folder / "job.py").write_text(header + textwrap.dedent(source))
    return CliRunner().invoke(main, ["check", f"{folder}/job.py:make", *flags])


def test_the_command_prints_the_findings_as_json_and_exits_with_1(tmp_path):
    done = command("def make(): return Stream(lambda self: range(100))", tmp_path, "--json")
    (finding,) = json.loads(done.stdout)["findings"]
    assert (done.exit_code, finding["kind"]) == (1, "duplicated-stream")
    assert "tried with 2 workers" in finding["evidence"][1]


def test_a_sound_pipeline_exits_with_0(tmp_path):
    done = command("make = loader(range(10**12), shuffle=True)", tmp_path)
    assert (done.exit_code, done.stdout) == (0, "range of 1,000,000,000,000 samples: no findings.\n")


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("other = 1", "has no 'make'"),
        ("make = []", "is empty"),
        ("def make(): raise OSError('no \\x1b[31mdisk')", "OSError: no \\x1b[31mdisk"),
        ("def make(): ctypes.string_at(0)", "crashed (SIGSEGV)"),
        ("make = Indexed(lambda self, index: 1 / 0)", "ZeroDivisionError: division by zero. `rollcage scan`"),
    ],
)
def test_a_check_that_cannot_be_done_says_why_and_exits_with_2(source, said, tmp_path):
    done = command(source, tmp_path)
    assert (done.exit_code, done.stdout) == (2, "")
    assert said in done.stderr


def test_the_callers_objects_are_left_as_they_were(tmp_path):
    def load(self, index):
        with self.loads.get_lock():
            self.loads.value += 1
        return seek_and_read(self, index), self.rng.random(), self.by_epoch[index]

    (tmp_path / "rows").write_bytes(random.randbytes(64 * 4096))
    by_epoch, loads = ByEpoch(torch.tensor(7).share_memory_()), multiprocessing.Value("i")
    with io.FileIO(tmp_path / "rows") as file:
        dataset = Indexed(load, 64, file=file, rng=random.Random(3), by_epoch=by_epoch, loads=loads)
        before = generator_states(), dataset.rng.getstate()
        result = rollcage.check(loader(dataset, shuffle=True))
        assert (generator_states(), dataset.rng.getstate()) == before
        assert (file.tell(), int(by_epoch.epoch), loads.value) == (0, 7, 0)
    assert "shared-file-offset" in kinds(result)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.findings[0].kind = "other"


def test_samples_that_crash_hang_or_raise_do_not_hide_a_finding(store):
    def load(self, index):
        {5: lambda: ctypes.string_at(0), 18: signal.pause, 31: lambda: 1 / 0}.get(index, int)()
        return self.rng.normal()

    result = rollcage.check(loader(Indexed(load, rng=np.random.default_rng()), persistent_workers=True))
    assert kinds(result) == ["cloned-generator"]
    assert "only the few samples that are known to load" in result.untested[0]
    assert not store.exists()


def test_what_there_was_no_time_for_is_not_called_sound(monkeypatch):
    monkeypatch.setattr("rollcage.checker.check._SECONDS", 0)
    monkeypatch.setattr("rollcage.checker.check._LEAST_SECONDS", 1)
    result = rollcage.check(noisy)
    assert [sentence.partition(":")[0] for sentence in result.untested] == [
        "cloned-generator",
        "repeated-epoch",
        "growing-memory",
    ]
    assert str(result).endswith("no findings in what could be tested.")


def test_a_loader_that_is_built_for_one_rank_is_not_copied_to_the_others():
    dataset = Indexed(lambda self, index: torch.rand(1))
    result = rollcage.check(DataLoader(dataset, sampler=DistributedSampler(dataset, 2, 0, shuffle=False)))
    assert result.findings == []
    assert "give a function that builds it" in result.untested[0]


def test_world_size_sets_the_number_of_ranks(monkeypatch):
    def make():
        rank, size = rank_and_size()
        return DataLoader(range(64), sampler=range(rank, 64, size))

    monkeypatch.setenv("WORLD_SIZE", "3")
    assert "rank 0 got 22, rank 1 got 21, rank 2 got 21" in rollcage.check(make).findings[0].evidence[0]
    monkeypatch.setenv("WORLD_SIZE", "many")
    with pytest.raises(ValueError, match="Unset it, or give a number"):
        rollcage.check(make)


@pytest.mark.thorough
def test_a_script_that_starts_its_own_group_and_never_sets_the_epoch_is_found_out(tmp_path):
    # The command has its own interpreter, as any loaded module of the user's that names set_epoch is an excuse.
    (tmp_path / "job.py").write_text(
        textwrap.dedent("""
        import torch.distributed as dist
        from torch.utils.data import DataLoader, DistributedSampler

        dist.init_process_group("nccl")
        loader = DataLoader(range(64), sampler=DistributedSampler(range(64)))
        for loss in loader:
            loss.backward()
        """)
    )
    done = run_rollcage("check", "job.py:loader", cwd=tmp_path, env={**os.environ, "PYTHONPATH": ""})
    assert done.returncode == 1, done.stderr
    assert "Call `loader.sampler.set_epoch(epoch)`" in done.stdout


@pytest.mark.parametrize(
    ("parameters", "status", "said"),
    [("", 1, "Every rank"), ("part=0", 0, "never asks for its rank"), ("rank=0", 0, "as an argument")],
)
def test_a_distributed_script_is_accused_only_if_it_cannot_divide_the_stream(parameters, status, said, tmp_path):
    source = f"""
        def make({parameters}):
            return loader(Stream(lambda self: share(range(100))))

        if __name__ == "__main__":
            dist.init_process_group("gloo")
    """
    done = command(source, tmp_path)
    assert done.exit_code == status
    assert said in " ".join(done.stdout.split())


def test_workers_that_the_module_has_spawned_share_no_position(tmp_path):
    (tmp_path / "rows").write_bytes(random.randbytes(64 * 4096))
    source = """
        multiprocessing.set_start_method("spawn", force=True)
        make = loader(Indexed(seek_and_read, 64, file=io.FileIO(Path(__file__).with_name("rows"))))
    """
    assert command(source, tmp_path).exit_code == 0


@pytest.mark.thorough
def test_ranks_that_shuffle_with_their_own_seeds_and_then_divide_are_not_passed_in_silence():
    def make():
        order = shuffled(range(800), random.Random(rank_and_size()[0]))
        return loader(Stream(lambda self: share(share_of_rank(order))))

    assert any("records in common" in sentence for sentence in rollcage.check(make).untested)


@pytest.mark.thorough
def test_long_files_that_are_shuffled_and_then_divided_are_not_passed_in_silence():
    def read(self):
        return ((file * 10**7 + line) for file in share(shuffled(range(100_000))) for line in range(10**7))

    assert any("shares overlap" in sentence for sentence in rollcage.check(loader(Stream(read))).untested)
