"""`rollcage top` on real jobs."""

import contextlib
import json
import os
import pty
import select
import signal
import subprocess
import sys

import psutil
import pytest
from click.testing import CliRunner

import rollcage
from rollcage.cli import main, running_jobs
from rollcage.cli.views import activity, layout
from rollcage.records.activity import Activity, LoaderActivity, WorkerActivity
from tests.manual.pages import text_of
from tests.support import PROGRAMS, ROLLCAGE, eventually

JOB = [sys.executable, PROGRAMS / "waiting.py"]


def top(*flags):
    return CliRunner().invoke(main, ["top", *flags], catch_exceptions=False).output


def loaders():
    return json.loads(top("--json"))["loaders"]


def once_stuck(count=1, states=("waiting", "computing")):
    """Return the loaders once each has waited for a second, with its workers in these states."""

    def found():
        now = loaders()
        stuck = [
            one
            for one in now
            if one["seconds_waiting"] >= 1
            and tuple(worker["state"] for worker in one["workers"] if worker["seconds"] >= 1) == states
        ]
        return now if len(stuck) == count else None

    now = eventually(found, 120)
    assert now, loaders()
    return now


@contextlib.contextmanager
def running(folder, *command):
    with subprocess.Popen(list(map(str, command)), cwd=folder) as job:
        try:
            yield job
        finally:
            (folder / "go on").touch()
            (folder / "end").touch()


@pytest.mark.processes
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.thorough)])
def test_a_job_is_shown_while_it_is_stuck_and_between_epochs_but_not_once_it_is_killed(method, store, tmp_path):
    with running(tmp_path, *JOB, "stuck", 2, method) as job:
        (loader,) = once_stuck()
        assert (loader["pid"], loader["rank"], loader["epoch"], loader["in_epoch"]) == (job.pid, None, 0, True)
        assert [worker["sample"] for worker in loader["workers"]] == [
            f"sample {index}, path='photos/000{index}\\x1b[2J.jpg'" for index in (5, 6)
        ]
        assert all(worker["memory_bytes"] > 0 for worker in loader["workers"])
        numbers = loader["statistics"]
        assert [numbers[name] for name in ("batches", "workers", "workers_computing", "workers_waiting")] == [
            2,
            2,
            1,
            1,
        ]
        assert numbers["waiting_share"] > 0 and numbers["longest_sample_seconds"] >= 1
        documented = text_of("docs/waiting.md")
        assert [name for name in [*loader, *loader["workers"][0]] if f"`{name}`" not in documented] == []

        (tmp_path / "go on").touch()
        assert eventually((tmp_path / "done").exists)
        (loader,) = loaders()
        assert (loader["in_epoch"], loader["workers"], loader["statistics"]["batches"]) == (False, [], 8)
        assert "epoch 0 is over" in top()
        job.kill()
        job.wait()
        assert json.loads(top("--json")) == {"version": 1, "loaders": [], "unanswered": []}
    assert "No running job" in top() and not store.exists()


@pytest.mark.processes
def test_a_loader_without_workers_is_shown_and_a_stopped_job_is_said_not_to_answer(tmp_path, monkeypatch):
    with running(tmp_path, *JOB, "stuck", 0) as job:
        (loader,) = once_stuck(states=("waiting",))
        (worker,) = loader["workers"]
        assert (worker["worker"], worker["pid"], loader["statistics"]["workers"]) == (None, job.pid, 0)
        assert worker["sample"].startswith("sample 5, path='photos/0005")
        with monkeypatch.context() as patch:
            patch.setenv("ROLLCAGE_DIR", str(tmp_path / "other"))
            assert loaders() == [] and "Other stores are in use" in " ".join(top().split())
        monkeypatch.setattr(running_jobs, "_ANSWER_SECONDS", 0.2)
        job.send_signal(signal.SIGSTOP)
        try:
            assert eventually(lambda: psutil.Process(job.pid).status() == psutil.STATUS_STOPPED)
            assert f"pid {job.pid} does not answer" in top()
        finally:
            job.send_signal(signal.SIGCONT)
    assert job.returncode == 0


@pytest.mark.processes
def test_a_streams_record_is_named_and_a_terminal_gets_a_live_view_until_ctrl_c(tmp_path):
    with running(tmp_path, *JOB, "stream", 1):
        (loader,) = once_stuck(states=("waiting",))
        assert "shard/5.jpg" in loader["workers"][0]["sample"]
        ours, theirs = pty.openpty()
        variables = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "LINES": "24"}
        with open(ours, "rb", 0) as screen, subprocess.Popen([*ROLLCAGE, "top"], stdout=theirs, env=variables) as view:
            os.close(theirs)
            shown = b""
            while shown.count(b"shard/5.jpg") < 2 and select.select([screen], [], [], 60)[0]:
                shown += screen.read(1 << 16)
            view.send_signal(signal.SIGINT)
            with contextlib.suppress(OSError):  # That is how the end of a terminal shows.
                while more := screen.read(1 << 16):
                    shown += more
    assert (view.returncode, shown.count(b"shard/5.jpg") >= 2, shown.count(b"\x1b[?1049l")) == (0, True, 1)


@pytest.mark.processes
@pytest.mark.thorough
def test_every_rank_is_shown_under_run(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--rdzv-backend", "c10d"]
    launcher += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    with running(tmp_path, *ROLLCAGE, "run", "--", *launcher, JOB[1], "stuck", 2):
        first, second = once_stuck(count=2)
        assert (first["rank"], second["rank"], first["job"]) == (0, 1, second["job"])


def activity_with(workers, **fields):
    rows = [
        WorkerActivity(worker=number, pid=7, state="waiting", sample=sample, seconds=number, memory_bytes=1 << 20)
        for number, sample in enumerate(workers)
    ]
    fields = {"job": "a", "loader": "Clips", "statistics": rollcage.DataLoader([]).statistics(), **fields}
    times = {"seconds_waiting": 0, "seconds_unused": 0}
    return Activity(loaders=[LoaderActivity(pid=1, rank=None, epoch=0, in_epoch=True, workers=rows, **times, **fields)])


def test_a_users_text_cannot_reach_the_terminal_as_an_escape_sequence():
    text = layout.render(activity.rows(activity_with(["a\x1b[2Jb"], loader="Clips\x1b]0;title\x07")))
    assert "\x1b" not in text and "a\\x1b[2Jb" in text


def test_a_screen_that_is_too_small_gets_the_workers_that_have_been_at_it_longest():
    rows = list(activity.rows(activity_with([f"sample {number}" for number in range(256)]), (80, 10)))
    assert len(rows) <= 10
    assert [row.text for row in rows[-2:]] == ["sample 255", "and 251 more workers, which `rollcage top | less` lists"]


def test_a_name_that_is_too_long_for_the_screen_keeps_its_key_and_its_file():
    *_, row = activity.rows(activity_with([f"sample 7, path='{'folder/' * 20}0007.jpg'"]), (80, 24))
    assert (len(row.label + row.text), row.text[:9], row.text[-9:]) == (80, "sample 7,", "0007.jpg'")
