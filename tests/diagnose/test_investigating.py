"""Policy.investigate, and what a verdict does to the job."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils.data import IterableDataset

import rollcage
from rollcage import DataLoader, Policy, WorkerError
from tests.datasets import Augmented, FailsToCollate, Passing, Stream, segfault
from tests.quality.cases import Calls, Native, signalled_once, through_scratch
from tests.quality.suite import build_faults
from tests.support import PROGRAMS, epochs, eventually, generator_states, keys_in, run_program, stored

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("no_snapshots", "no_pauses")]


def causes():
    return [incident.verdict and incident.verdict.cause for incident in rollcage.incidents()]


def signalled(index, folder):
    if index % 50 == 0:
        signalled_once(50, int(signal.SIGTERM), folder / str(index))


@pytest.mark.parametrize(
    ("investigate", "expected"),
    [
        ("never", [None] * 4),
        ("auto", [None, None, "external-kill", "external-kill"]),
        ("always", ["external-kill"] * 4),
    ],
)
def test_the_policy_says_when_to_look(investigate, expected, tmp_path):
    dataset = Calls(signalled, tmp_path, size=200)
    assert len(list(DataLoader(dataset, 10, num_workers=1, policy=Policy(investigate=investigate)))) == 20
    assert causes() == expected


def test_the_error_has_the_verdict_and_a_script_that_crashes_without_rollcage(tmp_path, store):
    build_faults(tmp_path)
    with pytest.raises(WorkerError, match=r"cause bad-sample \(proven\)(?s:.*)3 of 3 failed: sample 5 alone") as caught:
        list(DataLoader(Native(tmp_path, "null_read", [5]), 4, num_workers=1))
    verdict = caught.value.incident.verdict
    assert (verdict.culprits, verdict.fix_confirmed, stored(store)[0].verdict) == ([5], True, verdict)
    assert "rollcage" not in Path(verdict.script).read_text().partition("import")[2].replace(
        str(PROGRAMS.parents[1]), ""
    )
    assert subprocess.run([sys.executable, verdict.script], capture_output=True).returncode == -signal.SIGSEGV


def test_one_search_covers_a_stack_and_each_incident_has_its_own_culprit(monkeypatch):
    monkeypatch.setattr("rollcage.diagnose.script.FORMS", ())

    def collate(samples):
        for key in (3, 14):
            FailsToCollate([key])(samples)
        return samples

    policy = Policy(investigate="always", on_bad_sample="skip")
    list(DataLoader(Augmented(), 4, num_workers=1, collate_fn=collate, policy=policy))
    first, second = rollcage.incidents()
    assert (first.verdict.culprits, second.verdict.culprits, second.verdict.same_as) == ([3], [14], first.id)
    assert second.verdict.summary.startswith("The damage is probably in data that collate_fn holds")


def test_a_search_changes_no_batch_and_no_generator(tmp_path):
    expected, states = epochs(DataLoader(Augmented(), 4, shuffle=True, num_workers=2), 2), generator_states()
    dataset = Augmented(bad=[9], fault=Passing(segfault, tmp_path))
    loader = DataLoader(dataset, 4, shuffle=True, num_workers=2, policy=Policy(investigate="always"))
    assert (epochs(loader, 2), generator_states()) == (expected, states)
    (verdict,) = (incident.verdict for incident in rollcage.incidents())
    assert (verdict.cause, verdict.culprits, verdict.confidence) == ("unknown", [], None)
    assert {"Not bad-sample", "Not fork-hazard", "Not flaky"} <= {line.partition(":")[0] for line in verdict.evidence}


def test_the_sample_that_did_the_damage_stays_out(tmp_path):
    build_faults(tmp_path)
    policy = Policy(investigate="always", on_bad_sample="skip")
    loader = DataLoader(Native(tmp_path, "free_early", [21], size=48), 8, num_workers=1, policy=policy)
    first, second, third = ([key for batch in loader for key in batch.tolist()] for _ in range(3))
    assert first == list(range(48))
    assert second == third == [key for key in range(48) if key != 21]
    (incident,) = rollcage.incidents()
    assert (incident.samples, incident.bad_samples, loader.bad_samples) == ([33], [21], [21])
    assert "The last 2 batches that worker 0 delivered before batch 4" in incident.verdict.warning


@pytest.mark.thorough
def test_workers_that_trample_each_other_stop_the_job(tmp_path):
    dataset = Calls(through_scratch, tmp_path / "scratch", size=100_000)
    with pytest.raises(WorkerError, match=r"concurrency \(proven\): The workers all write .*/scratch"):
        list(DataLoader(dataset, 8, num_workers=2, policy=Policy(investigate="always", max_retries=1000)))


class Tickets(IterableDataset):
    """Each item can be had once, as from a queue."""

    def __init__(self, folder):
        self.folder, self.fault = folder, Passing(segfault, folder.parent)

    def __iter__(self):
        while True:
            (self.folder / str(number := len(os.listdir(self.folder)))).touch()
            if number == 5:
                self.fault()
            yield number


def test_no_trial_consumes_a_stream_that_cannot_be_replayed(tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(WorkerError, match="cannot be resumed") as caught:
        list(DataLoader(Tickets(tmp_path / "taken"), None, num_workers=1, policy=Policy(investigate="always")))
    assert len(os.listdir(tmp_path / "taken")) == 7  # Six by the worker, and one by the replay that differed.
    assert caught.value.incident.verdict is None


def test_a_budget_that_runs_out_gives_what_is_known(monkeypatch):
    monkeypatch.setattr("rollcage.loader.auto_diagnosis.BUDGET", 0.5)
    with pytest.raises(WorkerError, match=r"Not tested: .*the budget ran out(?s:.*)rollcage why .* --budget"):
        keys_in(DataLoader(Stream(bad=[6]), 2, num_workers=1))


def test_an_unguarded_script_is_never_run_again(tmp_path):
    build_faults(tmp_path)
    result = run_program("unguarded_fork_hazard.py", tmp_path)
    assert (tmp_path / "runs").read_text() == "ran\n"
    assert "cause fork-hazard (proven)" in result.stderr
    assert "put the script's work under `if __name__ == '__main__':`; then" in result.stderr


def test_ctrl_c_lets_the_trial_finish_its_sample_and_keeps_what_is_known(tmp_path, store):
    command = [sys.executable, PROGRAMS / "interrupted_search.py", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as job:
        assert eventually((tmp_path / "begun").exists, 60)
        os.killpg(job.pid, signal.SIGINT)
        (tmp_path / "go on").touch()
        log = job.communicate(timeout=60)[1]
    assert (tmp_path / "finished").exists()
    assert "The search was interrupted" in log and "\nKeyboardInterrupt\n" in log
    assert "Not bad-sample: It loads in a fresh worker, so it was not blamed." in stored(store)[0].verdict.evidence


class Spooled(Augmented):
    """Each worker keeps a file under its id, and counts its samples there."""

    def __init__(self, folder, **options):
        super().__init__(**options)
        self.folder = folder

    def init(self, worker):
        self.path, self.count = self.folder / f"spool-{worker}", 0
        self.path.write_text("0")

    def __getitem__(self, index):
        intact = self.path.read_text() == str(self.count)
        super().__getitem__(index)
        self.count += 1
        self.path.write_text(str(self.count))
        return index, intact


@pytest.mark.parametrize("lasting", [False, True], ids=["search", "recheck of a blamed sample"])
def test_no_trial_overwrites_what_a_running_worker_keeps_under_its_id(lasting, tmp_path):
    dataset = Spooled(tmp_path, size=64, bad=[41], fault=segfault if lasting else Passing(segfault, tmp_path))
    policy = Policy(investigate="never" if lasting else "always", on_bad_sample="skip")
    loader = DataLoader(dataset, 4, num_workers=2, worker_init_fn=dataset.init, persistent_workers=True, policy=policy)
    assert all(intact.all() for _ in range(2) for _, intact in loader)
    assert len(rollcage.incidents()) == 1
