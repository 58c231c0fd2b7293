import json
import random
import shutil
from pathlib import Path

import pytest

import rollcage
from rollcage import DataLoader, Policy
from rollcage.records import log
from tests.datasets import Augmented, FailsToCollate, Passing, segfault
from tests.diagnose.test_investigating import Spooled
from tests.quality.cases import Calls, Native
from tests.quality.suite import build_faults
from tests.support import PROGRAMS, generator_states, run_program, run_rollcage, seed_everything, stored

pytestmark = pytest.mark.usefixtures("no_snapshots")
ROWS = PROGRAMS / "rows.py"
QUIETLY = Policy(investigate="never", on_bad_sample="skip", max_retries=0)


def dies(loader):
    with pytest.raises(rollcage.WorkerError):
        list(loader)
    log.forget()  # Only the store is left, as in a later process.


@pytest.mark.processes
def test_a_crash_of_the_main_process_is_explained_later_and_shown(store, tmp_path):
    assert run_program("rows.py").returncode == -11
    verdict = json.loads(run_rollcage("why", f"{ROWS}:dataset", "--json").stdout)
    assert (verdict["cause"], verdict["culprits"], verdict["confidence"]) == ("bad-sample", [45], "proven")
    script = Path(verdict["script"]).read_text()
    assert (
        "class Rows(Dataset)" in script
        and "addresses={45: 8}" in script
        and "not-for" not in script.split("dataset =")[1]
    )
    (incident,) = stored(store)
    run_rollcage("show", "--html", tmp_path / "page.html")
    for view in (run_rollcage("show", incident.id).stdout, (tmp_path / "page.html").read_text()):
        assert all(text in view for text in ("bad-sample (proven)", "3 of 3", "A trial confirmed", verdict["script"]))


@pytest.mark.processes
def test_delayed_corruption_is_found_from_the_stored_history(tmp_path):
    build_faults(tmp_path)
    dataset = Native(tmp_path, "free_early", [21], size=64)
    dies(DataLoader(dataset, 4, num_workers=2, policy=QUIETLY))
    verdict = rollcage.why(lambda: dataset)
    assert (verdict.cause, verdict.culprits) == ("delayed-corruption", [21])


@pytest.mark.processes
def test_the_stored_random_state_brings_a_rare_crash_back():
    dataset = Calls(lambda index: random.random() < 0.01 and segfault(), size=4000)
    seed_everything(0)
    dies(DataLoader(dataset, 4, num_workers=1, policy=QUIETLY))
    dataset.guard = (lambda: (yield))()  # It does not pickle, which spares this test a clean interpreter.
    verdict = rollcage.why(dataset)
    assert (verdict.cause, verdict.confidence, verdict.culprits) == ("flaky", "likely", [])
    assert [(row.failures, row.runs) for row in verdict.trials if "same batches and random" in row.changed] == [(3, 3)]


@pytest.mark.processes
@pytest.mark.thorough
def test_a_fork_hazard_is_found_though_this_process_never_used_the_dataset(tmp_path):
    build_faults(tmp_path)
    assert "WorkerError" in run_program("previewed.py", tmp_path).stderr
    verdict = rollcage.why(Native(tmp_path, "device_buffer"))
    assert (verdict.cause, verdict.confidence, verdict.fix_confirmed) == ("fork-hazard", "proven", True)


@pytest.mark.processes
def test_without_an_incident_the_target_is_loaded_until_it_fails(monkeypatch):
    monkeypatch.setattr("rollcage.diagnose.script.FORMS", ())
    loader = DataLoader(Augmented(), 6, collate_fn=FailsToCollate([7, 10]))
    states = generator_states()
    verdict = rollcage.why(loader)
    assert generator_states() == states
    assert (verdict.cause, verdict.culprits, loader.num_workers) == ("bad-combination", [7, 10], 0)
    assert rollcage.why(Augmented(8), budget=2).summary == "The failure did not come."


@pytest.mark.processes
def test_a_saved_replay_of_each_version_is_still_used(store, monkeypatch):
    monkeypatch.setattr("rollcage.diagnose.script.FORMS", ())
    shutil.copytree(Path(__file__).parents[1] / "samples" / "replay-v1", store)
    assert stored(store)[0].verdict.trials[0].runs > 0
    verdict = rollcage.why(Augmented(24, bad=[9]))
    assert (verdict.cause, verdict.culprits, len(stored(store))) == ("bad-sample", [9], 1)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("rows.py", {}, "must be FILE.py:NAME"),
        ("absent.py:dataset", {}, "there is no file absent.py"),
        ("absent.module:dataset", {}, "there is no module 'absent.module'"),
        ("tests.datasets:nothing", {}, "has no 'nothing' once it is imported"),
        ("tests.datasets:Images", {}, "needs arguments"),
        (lambda: 3, {}, "gives an object of type int"),
        (Augmented(), {"budget": 0}, "above 0"),
        (Augmented(), {"incident": "zz"}, "no incident 'zz'"),
    ],
)
def test_bad_input_is_refused_with_the_remedy(target, options, message):
    with pytest.raises((ValueError, LookupError), match=message):
        rollcage.why(target, **options)


@pytest.mark.processes
def test_a_target_that_is_not_the_jobs_is_refused(store):
    dies(DataLoader(Augmented(), 4, num_workers=1, collate_fn=FailsToCollate([5]), policy=Policy(investigate="never")))
    (incident,) = stored(store)
    with pytest.raises(ValueError, match="but the target is Augmented of 20 samples"):
        rollcage.why(Augmented(20), incident.id[:4])
    with pytest.raises(ValueError, match="Name the loader instead"):
        rollcage.why(Augmented(), incident)
    (store / "attachments" / f"{incident.id}.json").write_text('{"version": 2}')
    refused = run_rollcage("why", "tests.datasets:Augmented")
    assert (refused.returncode, "upgrade rollcage" in refused.stderr, "Traceback" in refused.stderr) == (1, True, False)


@pytest.mark.processes
def test_a_dataset_that_needs_its_loader_says_so(tmp_path):
    dataset = Spooled(tmp_path, bad=[5], fault=Passing(segfault, tmp_path))
    dies(DataLoader(dataset, 4, num_workers=1, worker_init_fn=dataset.init, policy=QUIETLY))
    verdict = rollcage.why(dataset)
    assert verdict.cause == "unknown" and "AttributeError" in str(verdict) and "name the loader" in str(verdict)
