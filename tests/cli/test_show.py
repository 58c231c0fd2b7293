import json
import math

import pytest
from click.testing import CliRunner

from rollcage.cli.show import show
from rollcage.records.incident import to_plain
from rollcage.records.store import Store
from tests.records.test_store import SAMPLES, incident
from tests.support import run_program, run_rollcage


@pytest.mark.processes
def test_a_jobs_incidents_can_be_listed_and_read_where_it_started(tmp_path, monkeypatch):
    monkeypatch.delenv("ROLLCAGE_DIR")
    job = run_program("two_bad_samples.py", cwd=tmp_path)
    assert job.stderr.splitlines()[-1].startswith("rollcage: 2 worker deaths, ")
    assert job.stderr.endswith(" s lost, 2 samples left out.  Details: rollcage show\n")

    first, second = json.loads(run_rollcage("show", "--json", cwd=tmp_path).stdout)
    assert (first["bad_samples"], second["bad_samples"]) == ([2], [9])

    listing = run_rollcage("show", cwd=tmp_path).stdout
    assert listing.startswith(f"2 incidents in job {first['job']}: crashed (SIGSEGV) at fetch, skipped\n")
    assert second["id"] in listing

    details = run_rollcage("show", second["id"][:6], cwd=tmp_path).stdout
    assert details.startswith("worker 0 crashed (SIGSEGV) on sample 9\n")
    assert "ctypes.string_at(8)" in details
    assert json.loads(run_rollcage("show", second["id"], "--json", cwd=tmp_path).stdout) == [second]


@pytest.mark.processes
def test_no_incidents_is_not_an_error(store):
    assert run_rollcage("show", "--json").stdout == "[]\n"
    assert f"No incidents in {store}" in run_rollcage("show").stdout
    assert not store.exists()


@pytest.mark.processes
def test_an_unknown_or_ambiguous_id_is_explained(store):
    for number in range(2):
        Store(store).save(incident(number))
    unknown, ambiguous = run_rollcage("show", "ff"), run_rollcage("show", "00")
    assert (unknown.returncode, ambiguous.returncode) == (1, 1)
    assert "no incident 'ff'" in unknown.stderr
    assert "give more of the id" in ambiguous.stderr


@pytest.mark.processes
def test_a_store_that_is_a_file_is_explained(store):
    store.touch()
    assert "Set ROLLCAGE_DIR" in run_rollcage("show").stderr


@pytest.mark.processes
def test_a_users_text_cannot_drive_the_terminal(store):
    Store(store).save(incident(samples=[1], sample_name="a\x1b[2J\udce9", message="b\x1b]0;title\x07"))
    for output in (run_rollcage("show").stdout, run_rollcage("show", "0").stdout):
        assert r"a\x1b[2J\udce9" in output
        assert not {"\x1b", "\x07"} & set(output)


@pytest.mark.processes
def test_a_damaged_row_does_not_keep_the_others_out_of_the_quarantine(store, tmp_path):
    Store(store).save(incident(quarantine=[["Rows"], ["Rows", "7"]]))
    assert "Wrote 1 entry" in run_rollcage("show", "--quarantine", tmp_path / "bad.csv").stdout


ODD_NUMBERS = [10**400, -(10**400), -1e308, math.inf, math.nan, 0]
ODD_TEXTS = ["\ud800", "9" * 5000, "", "0001-01-02T00:00:00+00:00"]
VIEWS = [[], ["0"], ["--json"], ["--html", "page.html", "--locals", "--quarantine", "bad.csv"]]


def edited(value, odd):
    """With `odd` for every value of its type, but those that say what the record is."""
    if isinstance(value, dict):
        kept = ("id", "version", "format", "profile", "kind")
        return {name: part if name in kept else edited(part, odd) for name, part in value.items()}
    if isinstance(value, list):
        return [edited(part, odd) for part in value]
    return odd if type(value) is type(odd) else value


@pytest.mark.parametrize("odd", ODD_NUMBERS + ODD_TEXTS, ids=lambda odd: ascii(odd)[:12])
def test_no_value_in_an_edited_record_gives_a_traceback_or_hides_an_incident(odd, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fields = {"cpu": 1, "memory_history": [(1.0, 5), (2.0, 9)], "resources": {"allowed_cpus": 8, "peak_bytes": 9}}
    fields |= {"environment": {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "1"}, "quarantine": [["Rows", "7"]]}
    records = {
        f"incidents/{number}.json": to_plain(incident(number << 28, profile="p", time="2026-01-01", **fields))
        for number in range(6)
    }
    for name, sample in (("scans/s.json", "scan-v1.json"), ("profiles/p.json", "profile-v1.json")):
        records[name] = json.loads((SAMPLES / sample).read_text())
    records["scans/other.json"] = records["scans/s.json"] | {"done": []}
    for number, (name, record) in enumerate(records.items()):
        (store / name).parent.mkdir(parents=True, exist_ok=True)
        (store / name).write_text(json.dumps((edited(record, odd) if number != 1 else record) | {"batch": number}))
    for view in VIEWS:
        result = CliRunner().invoke(show, view, catch_exceptions=False)
        assert result.exit_code == 0
    assert "Wrote 6 incidents" in result.output
