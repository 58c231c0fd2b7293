import json
import re

import msgspec
import pytest

from rollcage.records import profile as profiles
from rollcage.records.store import Store
from tests.records.test_store import SAMPLES, holds, incident
from tests.support import run_rollcage

SAMPLE = SAMPLES / "profile-v1.json"


def sample(**changes):
    """A change to a table is merged into it."""
    profile = profiles.read(SAMPLE)
    merged = {name: getattr(profile, name) | new if isinstance(new, dict) else new for name, new in changes.items()}
    return msgspec.structs.replace(profile, **merged)


def test_the_saved_sample_of_version_1_opens_whole():
    assert holds(json.loads(sample().encode()), json.loads(SAMPLE.read_text()))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_profile_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "saved").write_text(SAMPLE.read_text(), encoding=encoding, newline="\r\n")
    assert profiles.read(tmp_path / "saved") == sample()


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "it is empty"),
        (b"\x89PNG\r\n\x1a\n", "not text"),
        (SAMPLE.read_bytes()[:300], "cut short"),
        (b"[" * 100_000, "not a profile"),
        (b'{"version": 1}', "not a machine's profile"),
        (b'{"format": "rollcage-profile", "version": 1}', "damaged"),
        (b'{"format": "rollcage-profile", "version": 2}', "Upgrade"),
    ],
    ids=range(7),
)
def test_any_other_file_is_refused_with_a_remedy(tmp_path, data, reason):
    (tmp_path / "other").write_bytes(data)
    with pytest.raises(profiles.NotAProfile, match=reason) as refusal:
        profiles.read(tmp_path / "other")
    assert re.search("doctor --json|Upgrade", str(refusal.value))


@pytest.mark.processes
def test_the_command_explains_what_it_cannot_compare(store):
    Store(store).save(incident(7))
    for name, reason in (("gone.json", "cannot read"), (SAMPLE, "both bad and good"), ("00000007", "has no profile")):
        done = run_rollcage("compare", "--bad", name, "--good", SAMPLE)
        assert (done.returncode > 0, reason in done.stderr) == (True, True), done.stderr
