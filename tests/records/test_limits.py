"""A wrong file is refused in a sentence, whatever its size or its kind."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import rollcage
from rollcage.records import nesting, profile, quarantine, reading, replay, scan
from rollcage.records.store import Store
from tests.records.test_store import SAMPLES, incident


def read_incidents(path):
    raise ValueError(*Store(path.parents[1]).load()[1])


READERS = {
    "bad.csv": lambda path: quarantine.read(str(path)),
    "profile.json": profile.read,
    "incidents/1-job-0123abcd.json": read_incidents,
    "attachments/0123abcd.json": lambda path: replay.load(Store(path.parents[1]), path.stem),
    "scans/0123abcd.json": scan.load,
}


def refusal(name, store, make):
    (path := store / name).parent.mkdir(parents=True)
    make(path)
    with pytest.raises(ValueError, match=r"rollcage scan --out|doctor --json|move it out") as raised:
        READERS[name](path)
    assert str(path) in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("name", READERS)
def test_a_huge_file_is_refused(name, store):
    assert "MiB, the limit for" in refusal(name, store, lambda path: path.touch() or os.truncate(path, 8 << 30))


@pytest.mark.parametrize("name", READERS)
def test_a_device_that_never_ends_is_refused(name, store):
    said = refusal(name, store, lambda path: path.symlink_to("/dev/zero"))
    assert ("not a regular file" if "/" in name else "the limit for") in said


@pytest.mark.parametrize("name", READERS)
def test_a_pipe_without_a_writer_is_refused(name, store, monkeypatch):
    monkeypatch.setattr(reading, "_WRITER_SECONDS", 0.01)
    assert ("not a regular file" if "/" in name else "nothing writes to") in refusal(name, store, os.mkfifo)


@pytest.mark.parametrize("name", [name for name in READERS if name.endswith(".json")])
def test_deep_nesting_is_refused(name, store):
    text = '{"version": 1, "a": ' + "[" * 200_000 + "]" * 200_000 + "}"
    assert "nested more than 100 levels" in refusal(name, store, lambda path: path.write_text(text))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("\n" * 2_000_001, "more than 2,000,000 lines"),
        ("x" * 100_001, "longer than 100,000 characters"),
        (f"Clips,key {'-' * 20_000}1", "key is longer than 20,000 characters"),
    ],
    ids=["lines", "line", "key"],
)
def test_a_quarantine_has_limits_of_its_own(text, reason, tmp_path):
    (path := tmp_path / "bad.csv").write_text(text)
    with pytest.raises(ValueError, match=reason):
        quarantine.read(str(path))


@pytest.mark.processes
def test_a_pipe_is_read_to_its_end_unless_its_writer_stalls():
    with subprocess.Popen(["cat", SAMPLES / "profile-v1.json"], stdout=subprocess.PIPE) as writer:
        assert profile.read(Path(f"/dev/fd/{writer.stdout.fileno()}")) == profile.read(SAMPLES / "profile-v1.json")
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer,
        pytest.raises(reading.Refused, match="did not end within"),
    ):
        reading.read_text(f"/dev/fd/{writer.stdout.fileno()}", reading.PROFILE._replace(pipe_seconds=0.01))


def test_brackets_in_text_are_no_nesting(store):
    Store(store).save(saved := incident(message='\\"[{\\' * 500))
    assert Store(store).load() == ([saved], [])
    nesting.check_json(json.dumps([[[]]] * 500))
    nesting.check_json("[" * 100 + "]" * 99 + ",[]]")


def test_a_loader_state_that_is_nested_too_deeply_or_holds_itself_is_refused():
    loader, deep, circle = rollcage.StatefulDataLoader(range(4)), [], []
    circle.append(circle)
    for _ in range(2000):
        deep = [deep]
    for part in (deep, circle):
        with pytest.raises(ValueError, match=r"nested more than 250 levels.*Use an earlier checkpoint"):
            loader.load_state_dict(loader.state_dict() | {"sampler": part})
