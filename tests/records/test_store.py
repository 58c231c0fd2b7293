import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import asdict

from rollcage.records import profile as profiles
from rollcage.records.incident import Frame, Incident, Thread, to_plain
from rollcage.records.store import Store
from tests.support import can_mount, run_program

SAMPLES = Path(__file__).parents[1] / "samples"


def incident(number=0, **fields):
    time = f"2026-01-01T00:00:00.{number:06}+00:00"
    basics = {"id": f"{number:08x}", "time": time, "job": "a", "host": "h", "pid": 1, "worker": 0}
    return Incident(**{**basics, "kind": "crash", "signal": "SIGSEGV", "stage": "fetch", "action": "retried", **fields})


def test_a_saved_incident_comes_back_whole_and_private(store):
    saved = incident(samples=[3, "caf\udce9.jpg"], python_stack=[Frame("f", "é.py", 2, source="x")], message="\0")
    Store(store).save(saved)
    assert Store(store).load() == ([saved], [])
    assert [path.stat().st_mode & 0o077 for path in (store, *store.glob("incidents/*"))] == [0, 0]


def test_keys_other_than_integers_and_strings_are_stored_as_their_repr():
    keys = [np.int64(3), np.str_("a"), 2**80, True, ("a", 1), 1.5]
    assert to_plain(incident(samples=keys))["samples"] == [3, "a", 2**80, "True", "('a', 1)", "1.5"]


def holds(loaded, saved):
    """Whether nothing is lost or changed. A later release may add fields at any level."""
    if isinstance(saved, dict):
        return all(name in loaded and holds(loaded[name], value) for name, value in saved.items())
    if isinstance(saved, list):
        return len(loaded) == len(saved) and all(map(holds, loaded, saved))
    return loaded == saved


def test_the_saved_sample_of_version_1_opens_whole(store):
    shutil.copytree(SAMPLES / "incidents-v1", store / "incidents")
    (loaded,), problems = Store(store).load()
    assert problems == []
    assert holds(to_plain(loaded), json.loads(next((SAMPLES / "incidents-v1").iterdir()).read_text()))


def test_looking_whether_the_store_is_full_takes_no_memory_for_each_file(store):
    (roomy := Store(store)).create()
    for number in range(2000):
        roomy.attachment(f"{number:08x}", ".json").touch()

    def peak():
        tracemalloc.start()
        try:
            roomy.trim()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert min(peak(), peak()) < 20_000  # One reading may include a new table of Python's interned strings.


def test_the_store_is_capped_and_spares_each_jobs_first_incident(store):
    size = len(json.dumps(to_plain(incident())))
    capped = Store(store, capacity=5 * size)
    for number in range(20):
        capped.save(incident(number, job="ab"[number // 10]))
    capped.trim()
    assert [int(kept.id, 16) for kept in capped.load()[0]] == [0, 10, 17, 18, 19]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "damaged"),
        ("[]", "damaged"),
        ('{"id": 3}', "damaged"),
        ("\udcff", "damaged"),
        ('{"version": 99}', "upgrade"),
    ],
)
def test_an_unreadable_record_is_named_and_the_others_still_load(text, problem, store):
    Store(store).save(incident())
    (store / "incidents" / "other.json").write_text(text, errors="surrogateescape")
    loaded, (said,) = Store(store).load()
    assert loaded == [incident()]
    assert "other.json" in said
    assert problem in said


@pytest.mark.processes
@pytest.mark.skipif(not can_mount(), reason="needs user and mount namespaces")
@pytest.mark.parametrize(("options", "why"), [("ro", "Read-only file system"), ("size=4k", "No space left on device")])
def test_a_full_or_read_only_disk_costs_the_record_and_not_the_job(options, why, store):
    store.mkdir()
    script = f'mount -t tmpfs -o {options} tmpfs "$0"; (head -c 4096 /dev/zero > "$0/filler") 2>/dev/null; exec "$@"'
    result = run_program("two_bad_samples.py", prefix=["unshare", "-rm", "sh", "-c", script, str(store)])
    assert (result.returncode, result.stdout) == (0, "14 samples\n")
    assert result.stderr.count(why) == 1
    assert "crashed (SIGSEGV) on sample 9" in result.stderr
    assert "rollcage show" not in result.stderr


def test_a_full_store_loses_the_files_that_no_incident_needs_and_no_others(store):
    profile, capped = profiles.read(SAMPLES / "profile-v1.json"), Store(store, capacity=0)
    for number, name in enumerate("aab"):
        Store(store).save_profile(name * 12, profile)
        Store(store).save(incident(number, profile=name * 12))
    strays = ["profiles/cccccccccccc.json", "attachments/0000000f.py", "incidents/1-a-0000000f.json.0000000f.tmp"]
    for name in [*strays, "profiles/the-users-own.json"]:
        (store / name).write_text("{}")
    for path in store.glob("*/*"):
        os.utime(path, (0, 0))
    Store(store).save_profile("d" * 12, profile)  # Its incident is yet to be written.
    capped.trim()
    assert sorted(path.stem for path in store.glob("profiles/*")) == ["a" * 12, "d" * 12, "the-users-own"]
    assert [len(os.listdir(store / folder)) for folder in ("incidents", "attachments")] == [1, 0]


def test_a_pipe_among_the_records_is_named_and_not_waited_for(store):
    Store(store).create()
    os.mkfifo(store / "incidents" / "1-b-0000000a.json")
    Store(store, capacity=0).save(incident())
    loaded, (said,) = Store(store).load()
    assert (loaded, "0000000a.json cannot be read: it is not a regular file" in said) == ([incident()], True)


@pytest.mark.processes
@pytest.mark.skipif(not can_mount(), reason="needs user namespaces")
def test_a_job_without_a_home_a_user_name_or_a_working_directory_survives_and_is_told_of_its_crashes(tmp_path):
    (tmp_path / "gone").mkdir()
    code = """import os, rollcage, tests.datasets
os.rmdir(os.getcwd())
loader = rollcage.DataLoader(tests.datasets.Augmented(16, [9]), 4, shuffle=True, num_workers=1)
print(len(list(loader)), "batches")"""
    stranger = ["unshare", "--map-user=54321", "env", "-u", "HOME", "ROLLCAGE_DIR=~/store"]
    command = [*stranger, sys.executable, "-c", code]
    job = subprocess.run(command, cwd=tmp_path / "gone", capture_output=True, text=True)
    assert (job.returncode, job.stdout) == (0, "4 batches\n"), job.stderr
    assert "could not store incidents" in job.stderr
    assert "crashed (SIGSEGV) on sample 9" in job.stderr


def test_a_brief_load_lacks_only_the_long_stacks(store):
    frames = [Frame("decode", "data.py", 3)]
    whole = incident(python_stack=frames, native_stack=frames, stack=frames, threads=[Thread(stack=frames)])
    Store(store).save(whole)
    (brief,), problems = Store(store).load(brief=True)
    assert (asdict(brief), problems) == (asdict(whole) | {"native_stack": [], "stack": [], "threads": []}, [])


@pytest.mark.parametrize("filler", ['"]"', '"}{"', r'"\"]"', r'"\\"', r'"\\\"}"', '""', "{}", '"é]"'])
@pytest.mark.parametrize("levels", [99, 100])
def test_no_text_hides_how_deeply_an_incident_is_nested(levels, filler, store):
    Store(store).save(incident())
    (path,) = (store / "incidents").iterdir()
    nested = f"[{filler}, " * (levels - 1) + "[]" + "]" * (levels - 1)
    path.write_text(path.read_text()[:-1] + f', "more": {nested}}}')
    assert ["nested more than 100" in problem for problem in Store(store).load()[1]] == [True] * (levels == 100)
