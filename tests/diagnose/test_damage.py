"""What `why` makes of guard pages. tests/scanner/test_guard.py tests the allocator itself."""

import subprocess

import pytest

import rollcage
from rollcage import DataLoader, Policy
from rollcage.capture import guard_pages
from rollcage.records import damage
from rollcage.records.damage import Damage
from rollcage.records.incident import Evidence
from tests.quality.cases import Native, used
from tests.quality.suite import build_faults

pytestmark = pytest.mark.usefixtures("no_snapshots")


@pytest.mark.parametrize(
    "found",
    [
        Damage(damage.OVERRUN, 65536, 65540, by="expand() in libmasks.so"),
        Damage(damage.OVERRUN, 21, 21, is_noticed_later=True, may_be_earlier=True, is_in_padding=True),
        Damage(damage.UNDERRUN, 0, -1, is_noticed_later=True),
        Damage(damage.USE_AFTER_FREE, 8, 0, may_be_earlier=True, by="libodd; name.so"),
        Damage(damage.DOUBLE_FREE, 8, 0),
    ],
)
def test_damage_is_read_back_from_an_incident_as_it_was_written(found):
    assert Damage.of(Evidence(fault_region=found.text())) == found
    assert Damage.of(Evidence(fault_region="not mapped")) is None


def verdict_on(dataset):
    with pytest.raises(rollcage.WorkerError):
        list(DataLoader(dataset, 8, num_workers=1, policy=Policy(investigate="never", max_retries=0)))
    return rollcage.why(dataset)


@pytest.mark.processes
def test_each_sample_that_overruns_is_named_with_the_stack_of_the_write(tmp_path):
    build_faults(tmp_path)
    verdict = verdict_on(Native(tmp_path, "overrun_then_abort_once", [11, 30]))
    assert (verdict.cause, verdict.culprits, verdict.confidence) == ("delayed-corruption", [11, 30], "proven")
    assert verdict.library == str(tmp_path / "libfaults.so")
    assert verdict.stack[0] == "libfaults.so  overrun_of_spare_block" and "cases.py" in verdict.stack[-1]


@pytest.mark.processes
def test_a_sample_that_crashes_alone_gets_the_stack_of_its_overrun_and_not_of_the_crash(tmp_path):
    build_faults(tmp_path)
    verdict = verdict_on(Native(tmp_path, "overrun_then_abort", [11]))
    assert (verdict.cause, verdict.culprits) == ("bad-sample", [11])
    assert verdict.stack[0] == "libfaults.so  overrun_of_spare_block"


@pytest.mark.processes
def test_without_the_allocator_the_verdict_says_what_is_missing(tmp_path, monkeypatch):
    build_faults(tmp_path)
    monkeypatch.setattr(guard_pages, "_PATH", str(tmp_path / "never-built.so"))
    verdict = verdict_on(Native(tmp_path, "read_after_free", [41]))
    assert (verdict.cause, verdict.culprits, verdict.stack) == ("delayed-corruption", [41], [])
    assert "installed without a C compiler" in str(verdict)


@pytest.mark.processes
@pytest.mark.thorough
def test_a_block_from_before_the_fork_is_guarded_in_a_clean_interpreter(tmp_path):
    build_faults(tmp_path)
    verdict = verdict_on(used(Native(tmp_path, "overrun_then_abort_once", [11])))
    assert (verdict.cause, verdict.culprits) == ("delayed-corruption", [11])
    assert any("clean interpreter" in row.changed and row.failures for row in verdict.trials)


@pytest.mark.processes
@pytest.mark.thorough
def test_another_allocator_is_left_out_of_the_trials(tmp_path, monkeypatch):
    build_faults(tmp_path)
    subprocess.run(["gcc", "-shared", "-o", tmp_path / "libjemalloc.so.2", "-xc", "/dev/null"], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(tmp_path / "libjemalloc.so.2"))
    verdict = verdict_on(Native(tmp_path, "read_after_free", [41]))
    assert (verdict.culprits, verdict.stack[0]) == ([41], "libfaults.so  read_after_free")
