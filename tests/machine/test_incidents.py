import json
import resource
import sys

import pytest

from rollcage.records import profile as profiles
from rollcage.records.store import Store
from tests.machine.test_profiles import SAMPLE
from tests.machine.test_rules import crashes
from tests.support import run_job, run_program, run_rollcage, stored

pytestmark = pytest.mark.processes


def test_a_workers_incident_has_a_profile_that_verdicts_the_page_and_compare_use(store, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    job = run_program("leaks_descriptors.py", preexec_fn=limit)
    incident = stored(store)[0]
    assert profiles.stored(store, incident.profile).limits["open_files"] == 200
    assert incident.resources["allowed_cpus"] >= 1
    assert incident.verdict.cause == "file-descriptors", job.stderr
    assert any("only 200 open files" in sentence for sentence in incident.verdict.evidence)

    run_rollcage("show", "--html", tmp_path / "page.html")
    assert "only 200 open files" in (tmp_path / "page.html").read_text().partition('id="machines"')[2]
    found = json.loads(run_rollcage("compare", "--bad", incident.id, "--good", SAMPLE, "--json").stdout)
    assert "limit on open files" in [difference["what"] for difference in found["differences"]]


def test_a_main_processs_crash_has_a_profile_with_the_hash_of_its_library(store):
    run_job(
        sys.executable, "-c", "import ctypes, msgspec; msgspec.json.encode(id, enc_hook=lambda _: ctypes.string_at(8))"
    )
    (incident,) = stored(store)
    (library,) = profiles.stored(store, incident.profile).libraries.values()
    assert library.package == "msgspec"


def test_show_points_out_crashes_that_gather(store):
    for crash in crashes([5] * 8):
        Store(store).save(crash)
    assert "8 of 8 unexplained crashes on h were on CPU 5" in run_rollcage("show").stdout
