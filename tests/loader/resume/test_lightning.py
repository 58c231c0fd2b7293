"""With the real Lightning. A run is `case:checkpoint`, and a checkpoint's name has the steps before it."""

import json
import os
import re

import pytest

from tests.support import ISOLATED, can_mount, run_program

pytestmark = [pytest.mark.processes, pytest.mark.skipif(not can_mount(), reason="needs user namespaces")]
EXACT = [
    *("map:step6", "map:end4", "map:failed5"),
    "stream:step3",
    *("validated-stream:step6", "validated-stream:validated4"),
    "limited:end4",
    "ranks:step6gathered",
]
UNDISTURBED = [f"{case}:whole" for case in ("map", "stream", "validated-stream", "limited", "ranks", "stream-by-epoch")]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    names = [
        *UNDISTURBED,
        "map:failing",
        "map-by-steps:whole",
        "map-by-steps:end4",
        *EXACT,
        "ranks:step6",
        "stream-by-epoch:end4",
    ]
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "ROLLCAGE_DIR": str(folder / "store")}
    job = run_program("lightning_resume.py", folder, *names, prefix=ISOLATED, env=variables, cwd=folder)
    assert job.returncode == 0, job.stderr
    return job


@pytest.fixture
def runs(job):
    return json.loads(job.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", EXACT)
def test_a_resumed_trainer_takes_the_steps_that_would_have_come(runs, name):
    whole, done = runs[f"{name.partition(':')[0]}:whole"]["steps"], int(re.search(r"\d+", name)[0])
    assert [len(steps) for steps in whole.values()] == [12] * (2 if name.startswith("ranks") else 1)
    assert runs[name] == {"steps": {rank: steps[done:] for rank, steps in whole.items()}, "error": None}


def test_under_max_steps_a_restart_between_epochs_cuts_no_epoch_short(runs):
    whole, resumed = ([step[1:] for step in runs[f"map-by-steps:{run}"]["steps"]["0"]] for run in ("whole", "end4"))
    assert (len(whole), resumed) == (12, whole[4:])


def test_rank_1_refuses_rank_0s_state_before_any_step(runs):
    assert "it was taken on rank 0 and this is rank 1" in runs["ranks:step6"]["error"]
    assert "1" not in runs["ranks:step6"]["steps"]


def test_a_batch_fetched_before_the_datasets_epoch_was_set_is_not_trained_on(job, runs):
    assert runs["stream-by-epoch:end4"]["steps"] == {}
    assert "before the dataset's epoch was set" in runs["stream-by-epoch:end4"]["error"]
    assert "set_epoch has not been called since the checkpoint" in job.stderr
