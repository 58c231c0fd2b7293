import datetime
import json
import os
import subprocess
import sys

import pytest
import torch.distributed as dist

import rollcage
from tests.datasets import Augmented, hang
from tests.support import PROGRAMS

pytestmark = pytest.mark.processes


def run_ranks(case, folder):
    command = [sys.executable, PROGRAMS / "two_ranks.py", case, folder / "rendezvous"]
    ranks = [
        subprocess.Popen(
            [*command, str(rank)], stdout=subprocess.PIPE, text=True, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        )
        for rank in range(2)
    ]
    try:
        return [json.loads(rank.communicate(timeout=120)[0]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


def test_both_ranks_finish_when_only_one_meets_bad_samples(tmp_path):
    first, second = run_ranks("replace", tmp_path)
    assert first == {"gathered": 64, "bad": [], "ranks": [], "weight": second["weight"]}
    assert (second["gathered"], len(second["bad"]), second["ranks"]) == (64, 3, [1, 1, 1])


def test_skip_never_changes_the_number_of_batches(tmp_path):
    assert "a rank with fewer batches would hang the others" in run_ranks("emptied", tmp_path)[1]["error"]


def test_recovery_gives_up_before_the_other_rank_times_out(tmp_path):
    first, second = run_ranks("hopeless", tmp_path)
    assert "80% of the process group's timeout" in second["error"]
    assert "timed out" not in first["error"].lower()


def test_a_group_made_in_the_middle_of_an_epoch_sets_the_deadline(tmp_path, monkeypatch, no_snapshots):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    policy = rollcage.Policy(investigate="never", on_bad_sample="raise")
    batches = iter(rollcage.DataLoader(Augmented(8, range(1, 8), hang), num_workers=1, timeout=60, policy=policy))
    next(batches)
    dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        dist.new_group(timeout=datetime.timedelta(seconds=2))
        with pytest.raises(rollcage.WorkerError, match="80% of the process group's timeout"):
            next(batches)
    finally:
        dist.destroy_process_group()
