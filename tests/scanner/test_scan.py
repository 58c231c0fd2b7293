import collections
import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

import rollcage
import rollcage.scanner.local
from rollcage.records import scan as records
from rollcage.records import scan_messages
from rollcage.scanner.plan import plan_for
from tests.datasets import Augmented, FailsToCollate, InBulk, Passing, Stream, segfault, unreadable
from tests.marks import thorough
from tests.quality.cases import Calls
from tests.scanner.targets import make_files
from tests.support import ROLLCAGE, eventually, generator_states, run_rollcage, stored


@pytest.fixture(autouse=True)
def no_snapshots_or_pauses(monkeypatch, tmp_path):
    monkeypatch.setenv("SCAN_FOLDER", str(tmp_path))
    monkeypatch.setattr("rollcage.scanner.local._PAUSES", (0, 0))
    make_scan = rollcage.scanner.local.LocalScan
    monkeypatch.setattr(
        "rollcage.scanner.local.LocalScan", lambda plan, workers: make_scan(plan, workers, list(range(1, 65)))
    )


def test_the_start_method_auto_is_a_scans_default():
    assert plan_for(range(4), None, "auto", "auto").start_method == "fork"


def warned(result, kind):
    return [warning["key"] for warning in result.warnings if warning["kind"] == kind]


@pytest.mark.processes
def test_each_kind_of_bad_sample_is_found_grouped_and_named(tmp_path, store):
    contents = {
        "crash": [0, 17, 18],
        "abort": [59],
        "hang": [33],
        "raise": [5, 40],
        "nan": [7],
        "double": [50],
        "slow": [44],
    }
    dataset, states = make_files(tmp_path / "data", 60, **contents), generator_states()
    result = rollcage.scan(dataset, workers=2, hang_timeout=1.5)
    assert (result.bad_samples, result.scanned, result.complete) == ([0, 5, 17, 18, 33, 40, 59], 60, True)
    assert all(finding["name"] == f"path={dataset.paths[finding['key']]!r}" for finding in result.findings)
    assert (warned(result, "not-finite"), warned(result, "structure"), warned(result, "slow")[0]) == ([7], [50], 44)
    for group in ("3 samples crashed (SIGSEGV)", "2 samples raised OSError, from targets.py", "1 sample hung"):
        assert group in str(result)
    assert "1 sample with (torch.float64[1-d], int), where most have (torch.float32[1-d], int)" in str(result)
    assert (len(stored(store)), generator_states()) == (7, states)


@pytest.mark.processes
def test_a_loaders_collate_fn_is_run_and_the_sample_that_fits_no_batch_is_the_one_named(tmp_path):
    dataset = make_files(tmp_path / "data", 40, long=[8, 21], **{"raise": [23]})
    assert rollcage.scan(dataset, workers=1).bad_samples == [23]
    assert rollcage.scan(DataLoader(dataset, 8, shuffle=True), workers=2).bad_samples == [8, 21, 23]


@pytest.mark.processes
@pytest.mark.parametrize(
    ("loader", "bad", "together"),
    [
        (DataLoader(Augmented(50), 8, collate_fn=FailsToCollate([43])), [43], []),
        (DataLoader(Augmented(50), 8, collate_fn=FailsToCollate([10, 13])), [], [(13, [10])]),
        (DataLoader(InBulk(50, [29]), 8), [29], []),
        (DataLoader(InBulk(50, [29], unreadable), 8), [29], []),
        (DataLoader(Augmented(50, [29]), None), [29], []),
        (DataLoader(Augmented(50, [29, 31]), 2, sampler=[40, 31, 2, 9]), [31], []),
        (
            DataLoader(Calls(lambda key: key == ("b", 2) and segfault()), 2, sampler=[("a", 1), ("b", 2), ("c", 3)]),
            [("b", 2)],
            [],
        ),
    ],
    ids=["collate", "combination", "in bulk", "in bulk, raising", "unbatched", "some keys", "tuple keys"],
)
def test_any_shape_of_loader(loader, bad, together):
    result = rollcage.scan(loader, workers=2)
    assert (result.bad_samples, result.scanned) == (bad, len(loader.sampler))
    assert [(finding["key"], finding["companions"]) for finding in result.findings if not finding["alone"]] == together


@pytest.mark.processes
@pytest.mark.parametrize("fault", [segfault, unreadable])
def test_a_failure_that_does_not_come_again_is_only_a_warning(fault, tmp_path):
    result = rollcage.scan(Augmented(50, [20], Passing(fault, tmp_path)))
    assert (result.findings, warned(result, "unsteady"), result.scanned) == ([], [20], 50)


@pytest.mark.processes
def test_random_crashes_blame_no_sample():
    result = rollcage.scan(Calls(lambda index: random.SystemRandom().random() < 0.01 and segfault(), size=600))
    assert (result.findings, result.scanned) == ([], 600)


@pytest.mark.processes
def test_errors_that_come_by_chance_blame_no_sample():
    loads = collections.Counter()

    def read(index):
        loads[index] += 1
        if index == 150 or loads[index] <= {20: 3, 100: 5}.get(index, 30 < index < 90 and index % 2):
            unreadable()

    assert rollcage.scan(Calls(read, size=200), workers=1).bad_samples == [150]


@pytest.mark.processes
@pytest.mark.parametrize("odd", [[0, 8], [12]], ids=["both controls", "alone in the last batch"])
def test_the_samples_of_the_rarer_shape_are_the_bad_ones(odd):
    dataset = [torch.zeros(2 + (index in odd)) for index in range(13)]
    assert rollcage.scan(DataLoader(dataset, 4, shuffle=True), workers=1).bad_samples == odd


@pytest.mark.processes
def test_samples_that_a_batch_sampler_keeps_apart_are_good():
    shapes = {1: 3, 6: 3}
    dataset = [None if index == 4 else torch.zeros(shapes.get(index, 2)) for index in range(8)]
    result = rollcage.scan(DataLoader(dataset, batch_sampler=[[0, 2, 3], [4, 5, 7], [1, 6]]), workers=1)
    assert ([finding["key"] for finding in result.findings], result.scanned) == ([4], 8)


@pytest.mark.processes
def test_a_sample_that_crashes_collation_only_in_company_has_its_companions_named():
    def collate(samples):
        return torch.stack(samples) if len({sample.shape for sample in samples}) == 1 else os.abort()

    dataset, batches = [torch.zeros(2 + (index == 11)) for index in range(16)], [[*range(8)], [11], [8, 9, 10, 12]]
    (finding,) = rollcage.scan(DataLoader(dataset, batch_sampler=batches, collate_fn=collate), workers=1).findings
    assert (finding["key"], finding["alone"]) == (11, False)
    assert finding["companions"] and 11 not in finding["companions"]


@pytest.mark.processes
def test_an_error_that_breaks_the_worker_blames_only_its_own_sample():
    def decode(index, broken):
        if index == 20:
            broken.append(True)
        if broken:
            raise OSError("the decoder is closed")

    assert rollcage.scan(Calls(decode, [], size=50), workers=1).bad_samples == [20]


@pytest.mark.processes
@pytest.mark.parametrize("fault", [segfault, unreadable])
def test_when_every_sample_fails_it_stops_early_and_blames_the_set_up(fault, store):
    with pytest.raises(RuntimeError, match="the set-up is at fault, not the data: all 16 samples tried"):
        rollcage.scan(Augmented(10**6, range(10**6), fault))
    assert stored(store) == []


@pytest.mark.processes
def test_an_outage_stops_the_scan_and_blames_no_sample(tmp_path):
    def read(index):
        if index == 100 and not (tmp_path / "repaired").exists():
            (tmp_path / "down").touch()
        if (tmp_path / "down").exists():
            unreadable()

    with pytest.raises(RuntimeError, match="had loaded before"):
        rollcage.scan(Calls(read, size=200), workers=1)
    (tmp_path / "down").rename(tmp_path / "repaired")
    result = rollcage.scan(Calls(read, size=200), workers=1)
    assert (result.findings, result.scanned) == ([], 200)


class Endless(IterableDataset):
    def __iter__(self):
        return (torch.tensor(float("inf") if position == 70 else 0.0) for position in range(10**12))


@pytest.mark.processes
def test_a_stream_may_end_with_a_second_answer_waiting(monkeypatch):
    local_scan = rollcage.scanner.local.LocalScan(plan_for(Stream(0), None, "auto", None), 1)
    supply = local_scan._supply
    monkeypatch.setattr(local_scan, "_supply", lambda worker: (supply(worker), time.sleep(0.3)))
    with contextlib.closing(local_scan):
        assert [update.part.end for update in local_scan.run([range(100)]) if update.part.end is not None] == [0]


@pytest.mark.processes
def test_a_stream_is_scanned_by_position():
    endless = rollcage.scan(Endless(), limit=100)
    assert (endless.scanned, endless.complete, warned(endless, "not-finite")) == (100, True, [70])
    assert rollcage.scan(Stream(30)).scanned == 30
    for fault in (segfault, unreadable):
        broken = rollcage.scan(Stream(300, [211], fault))
        assert (broken.bad_samples, broken.scanned, broken.complete) == ([211], 212, False)
    collated = rollcage.scan(DataLoader(Stream(300), 4, collate_fn=FailsToCollate([101])))
    assert ([(one["key"], one["companions"]) for one in collated.findings], collated.scanned) == (
        [(100, [101, 102, 103])],
        300,
    )


@pytest.mark.processes
@pytest.mark.parametrize("number", [thorough(signal.SIGINT), signal.SIGKILL], ids=["Ctrl-C", "SIGKILL"])
def test_the_same_command_continues_with_nothing_lost_or_doubled(number, tmp_path, store):
    command = [
        "scan",
        "tests.scanner.targets:interrupted",
        "--workers",
        "1",
        "--json",
        "--out",
        str(tmp_path / "bad.csv"),
    ]
    with subprocess.Popen([*ROLLCAGE, *command], start_new_session=True, stderr=subprocess.PIPE, text=True) as first:
        assert eventually((tmp_path / "waiting").exists, 120)
        if number == signal.SIGINT:
            assert "being scanned already" in run_rollcage(*command).stderr
        os.killpg(first.pid, number)
        assert first.wait() == (130 if number == signal.SIGINT else -9)
    before = set((tmp_path / "loaded-here").read_text().split())
    (tmp_path / "loaded-here").rename(tmp_path / "open")
    second = run_rollcage(*command)
    result, after = json.loads(second.stdout), set((tmp_path / "loaded-here").read_text().split())
    assert (second.returncode, [one["key"] for one in result["findings"]], result["scanned"]) == (
        1,
        [20, 140, 250],
        300,
    )
    assert before | after == set(map(str, range(300))) and not after & {"20", "140"}
    assert [incident.bad_samples for incident in stored(store)] == [[20], [140], [250]]
    run_rollcage("show", "--html", tmp_path / "page.html", "--quarantine", tmp_path / "again.csv")
    assert "3 samples crashed (SIGSEGV)" in (tmp_path / "page.html").read_text()
    assert (tmp_path / "again.csv").read_text() == (tmp_path / "bad.csv").read_text()


@pytest.mark.processes
def test_the_status_tells_clean_from_could_not_run():
    clean, absent = (run_rollcage("scan", f"tests.datasets:{name}") for name in ("Augmented", "Absent"))
    assert (clean.returncode, absent.returncode) == (0, 2)
    assert "Augmented of 24 samples: scanned 24" in clean.stdout and "has no 'Absent'" in absent.stderr


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (Augmented(), {"workers": 0}, "workers must be a whole number"),
        (Augmented(), {"out": "/no/such/folder/bad.csv"}, "cannot write"),
        (Augmented(), {"out": __file__}, "is no quarantine file"),
        (Subset(Augmented(), []), {}, "is empty"),
        (Stream(), {"ray": "local"}, "Leave out --ray"),
    ],
)
def test_bad_input_is_refused_before_any_work(target, options, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        rollcage.scan(target, **options)


def test_the_saved_progress_of_version_1_opens_whole(store):
    sample = Path(__file__).parents[1] / "samples" / "scan-v1.json"
    (store / "scans").mkdir(parents=True)
    shutil.copy(sample, store / "scans")
    (loaded,), problems = records.load_all(store)
    assert (problems, scan_messages.result(loaded).bad_samples) == ([], [3, 5])
    assert json.loads(sample.read_text()).items() <= json.loads(records.encode(loaded)).items()


class Named:
    def __init__(self):
        self.paths = [f"clips/{index}.mp4" for index in range(40)]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return index


@pytest.mark.processes
def test_the_progress_file_keeps_the_name_that_the_first_release_gave_it(store):
    """With another name, a scan that was interrupted before an upgrade would begin anew."""
    rollcage.scan(DataLoader(Subset(Named(), range(1, 40, 2)), batch_size=4), workers=1)
    assert [path.name for path in (store / "scans").glob("*.json")] == ["Subset-b6436097.json"]


def test_a_list_of_indices_is_not_overwritten(tmp_path):
    (tmp_path / "split.txt").write_text("3\n5\n")
    with pytest.raises(ValueError, match="is no quarantine file"):
        rollcage.scan(Augmented(), out=tmp_path / "split.txt")
