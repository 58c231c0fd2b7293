import json

from rollcage.records.store import Store
from tests.records.test_store import incident
from tests.support import run_program, run_rollcage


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


def test_no_incidents_is_not_an_error(store):
    assert run_rollcage("show", "--json").stdout == "[]\n"
    assert f"No incidents in {store}" in run_rollcage("show").stdout
    assert not store.exists()


def test_an_unknown_or_ambiguous_id_is_explained(store):
    for number in range(2):
        Store(store).save(incident(number))
    unknown, ambiguous = run_rollcage("show", "ff"), run_rollcage("show", "00")
    assert (unknown.returncode, ambiguous.returncode) == (1, 1)
    assert "no incident 'ff'" in unknown.stderr
    assert "give more of the id" in ambiguous.stderr


def test_a_store_that_is_a_file_is_explained(store):
    store.touch()
    assert "Set ROLLCAGE_DIR" in run_rollcage("show").stderr


def test_a_users_text_cannot_drive_the_terminal(store):
    Store(store).save(incident(samples=[1], sample_name="a\x1b[2J\udce9", message="b\x1b]0;title\x07"))
    for output in (run_rollcage("show").stdout, run_rollcage("show", "0").stdout):
        assert r"a\x1b[2J\udce9" in output
        assert not {"\x1b", "\x07"} & set(output)


def test_a_damaged_row_does_not_keep_the_others_out_of_the_quarantine(store, tmp_path):
    Store(store).save(incident(quarantine=[["Rows"], ["Rows", "7"]]))
    assert "Wrote 1 entry" in run_rollcage("show", "--quarantine", tmp_path / "bad.csv").stdout
