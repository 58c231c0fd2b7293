import os
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from rollcage.cli.views import charts
from rollcage.records.incident import Frame, Thread
from rollcage.records.store import Store
from tests.records.test_store import incident
from tests.support import run_job, run_rollcage

HOSTILE = "<img src=x onerror=alert(1)><script>document.title='run'</script>\"'{{ 7*7 }}\x1b[2J\udce9"
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


def hostile(number, **fields):
    frame = Frame(HOSTILE, HOSTILE, 1, source=HOSTILE, locals={"password_hint": "only" + "-in-locals"})
    texts = ("host", "loader", "message", "sample_name", "library", "package", "missing", "core", "fault_address")
    return incident(
        number,
        **dict.fromkeys(texts, HOSTILE),
        samples=[HOSTILE],
        explanation=[HOSTILE],
        python_stack=[frame],
        threads=[Thread(name=HOSTILE, stack=[frame])],
        environment={HOSTILE: HOSTILE},
        resources={HOSTILE: 1},
        memory_history=[(0.0, 1 << 20), (9.0, 1 << 30)],
        **fields,
    )


@pytest.mark.processes
def test_both_terminal_views_of_a_real_crash_fit_80_columns(native, store):
    run_job("crashes.py", native, "null_read")
    (crash,), _ = Store(store).load()
    assert run_rollcage("show", env={**os.environ, "COLUMNS": "1"}).stderr == ""
    details = run_rollcage("show", crash.id, env={**os.environ, "COLUMNS": "80"}).stdout
    lines = details.splitlines() + run_rollcage("show", env={**os.environ, "COLUMNS": "80"}).stdout.splitlines()
    assert [line for line in lines if len(line) > 80 and "/" not in line] == []
    for expected in (
        "  C  libcrashes.so  codec::read_header (crashes.cpp:11)",
        "| path = ",
        "Other threads",
        "resident",
    ):
        assert expected in details


@pytest.mark.processes
def test_hostile_text_stays_text_on_the_terminal(store):
    Store(store).save(hostile(0))
    assert "\x1b" not in run_rollcage("show", "0").stdout + run_rollcage("show").stdout


@pytest.mark.processes
def test_the_page_leaves_locals_out_unless_asked(store, tmp_path):
    Store(store).save(hostile(0))
    for flags, expected in ([], False), (["--locals"], True):
        assert run_rollcage("show", "--html", tmp_path / "page.html", *flags).returncode == 0
        assert ("only" + "-in-locals" in (tmp_path / "page.html").read_text()) == expected


@pytest.mark.processes
def test_an_empty_store_gives_a_page_and_a_bad_path_gives_a_message(tmp_path):
    assert run_rollcage("show", "--html", tmp_path / "page.html").stdout.startswith("Wrote 0 incidents")
    assert "Give --html another file" in run_rollcage("show", "--html", tmp_path / "no" / "page.html").stderr


@pytest.mark.processes
def test_a_damaged_or_newer_record_gets_a_message_and_the_others_still_show(store):
    Store(store).save(incident(1))
    Store(store).save(incident(2, version=2))
    (store / "incidents" / "cut.json").write_text('{"id": "')
    shown = run_rollcage("show")
    assert (shown.returncode, "00000001" in shown.stdout, "00000002" in shown.stdout) == (0, True, False)
    assert "upgrade rollcage" in shown.stderr
    assert "cut.json is damaged" in shown.stderr


@pytest.mark.processes
@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_in_a_browser_the_page_has_its_charts_and_runs_nothing(store, tmp_path):
    for number in range(4):
        Store(store).save(hostile(number, rank=number % 2, signal=["SIGSEGV", "SIGBUS"][number // 2]))
    run_rollcage("show", "--html", tmp_path / "page.html", "--locals")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path}/profile"]
    flags += [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--window-size=1000,1400",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    command = [BROWSER, *flags, "--dump-dom", f"--screenshot={tmp_path}/page.png", (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=100).stdout

    assert "<title>rollcage: 4 incidents</title>" in dom
    assert "&lt;script&gt;document.title" in dom
    assert not any(part in dom for part in ("<script", "><img", "49\\x1b", "http://", "https://"))
    assert (dom.count("<section"), dom.count("<polyline"), dom.count("rank 1, worker 0")) == (2, 4, 1)
    pixels = np.asarray(Image.open(tmp_path / "page.png").convert("RGB")).reshape(-1, 3)
    for colour in (0xD1, 0x49, 0x5B), (0x28, 0x78, 0xB5):
        assert (pixels == colour).all(axis=1).sum() > 100


def test_the_timelines_labels_stand_where_their_times_are():
    ends = [incident(time=f"2026-01-01T00:00:{second}+00:00") for second in ("39.500000", "42.500000")]
    ticks = charts.timeline([ends]).ticks
    assert [(tick.text[-2:], round(6 * (tick.x - charts.LEFT) / (charts.RIGHT - charts.LEFT))) for tick in ticks] == [
        ("40", 1),
        ("41", 3),
        ("42", 5),
    ]
