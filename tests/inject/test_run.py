"""What `rollcage run` and `install()` do to a job that knows nothing of them."""

import dataclasses
import os
import signal
import subprocess
import sys
from decimal import Decimal

import pytest

import rollcage
from rollcage import Policy
from rollcage.cli.run import run
from rollcage.loader.drill import difference
from rollcage.records import settings
from tests.marks import thorough
from tests.support import PROGRAMS, functions, run_job, run_program, run_rollcage, stored


@pytest.mark.processes
def test_a_plain_script_is_protected_told_what_to_expect_and_summed_up(store):
    job = run_job("stock_job.py")
    lines = job.stderr.splitlines()
    assert (job.returncode, job.stdout) == (0, "24 samples\n")
    assert lines[0].startswith("rollcage: protecting Augmented of 24 samples, built at stock_job.py:")
    assert lines[0].endswith("A bad sample is replaced by another.")
    assert [line.startswith("rollcage: 1 worker death, ") for line in lines].count(True) == 1
    assert lines[-1].endswith("1 sample left out.  Details: rollcage show")
    assert [incident.bad_samples for incident in stored(store)] == [[9]]


@pytest.mark.processes
def test_a_shell_script_that_sets_its_own_pythonpath_is_reached(tmp_path, monkeypatch):
    monkeypatch.delenv("ROLLCAGE_DIR")
    script = f"cd /; PYTHONPATH={PROGRAMS.parents[1]} {sys.executable} {PROGRAMS}/stock_job.py"
    assert run_job("sh", "-c", script, flags=["--on-bad-sample", "skip"], cwd=tmp_path).stdout == "23 samples\n"
    assert len(stored(tmp_path / ".rollcage")) == 1


@pytest.mark.processes
@pytest.mark.parametrize(("workers", "method"), [(2, "fork"), thorough(1, "spawn"), (0, None)])
def test_watch_only_changes_no_loader_and_still_captures(workers, method, store):
    job = run_job("stock_job.py", workers, *filter(None, [method]), flags=["--watch-only"])
    crash = stored(store)[0]
    assert job.returncode == (1 if workers else -signal.SIGSEGV)
    assert (crash.signal, crash.samples, crash.action) == ("SIGSEGV", [9], "died")
    assert (crash.stage, crash.worker is None) == (("fetch", False) if workers else ("main", True))
    assert "segfault" in functions(crash.python_stack)
    assert f"The first failure: {'worker' if workers else 'process'} " in job.stderr
    assert "no DataLoader was seen" not in job.stderr


@pytest.mark.processes
def test_where_no_loader_can_be_protected_the_summary_says_why():
    job = run_job(sys.executable, "-c", "import sys; sys.abiflags += 't'; import torch")
    assert job.stderr.splitlines()[-1].startswith("rollcage: no DataLoader was protected: rollcage does not support")


@pytest.mark.processes
def test_a_loader_with_its_own_iterator_is_left_alone_with_one_notice_and_watched(store):
    job = run_job("own_iterators.py")
    assert job.stdout == "Subclass MultiprocessIterator\nOwnIterator Theirs\nOwnLoop generator\n"
    for name in ("OwnIterator", "OwnLoop"):
        assert job.stderr.count(f"rollcage: {name} has an iterator of its own") == 1
    assert "Subclass has" not in job.stderr
    assert stored(store)[0].samples == [9]


@pytest.mark.processes
def test_install_reaches_existing_loaders_and_child_processes_and_layers_its_policy():
    job = run_job("installs.py", flags=["--max-retries", "1", "--hang-timeout", "50", "--on-bad-sample", "raise"])
    assert job.stdout.splitlines() == ["earlier: 23", "own policy: replace 2 50", "23 samples"], job.stderr
    assert run_program("installs.py").stdout.splitlines() == ["earlier: 23", "own policy: replace 2 auto", "23 samples"]


def test_a_field_set_to_its_default_still_wins_over_a_flag(monkeypatch):
    flags = {"on_bad_sample": "skip", "skip_exceptions": ["OSError", "json.JSONDecodeError"], "from_the_future": 1}
    monkeypatch.setenv(settings.VARIABLE, settings.JobSettings(flags=flags).encode())
    policy = settings.effective_policy(Policy(on_bad_sample="auto"))
    assert (policy.on_bad_sample, [kind.__name__ for kind in policy.skip_exceptions]) == (
        "auto",
        ["OSError", "JSONDecodeError"],
    )
    with pytest.raises(TypeError, match=r"must be a rollcage\.Policy"):
        rollcage.install("skip")


def test_every_field_but_the_callback_has_a_flag():
    assert {field.name for field in dataclasses.fields(Policy)} - {option.name for option in run.params} == {
        "on_incident"
    }


@pytest.mark.processes
def test_flags_become_the_policy():
    flags = ["--hang-timeout", "none", "--max-bad-samples=7", "--skip-exceptions", "OSError, ValueError"]
    flags += ["--start-method", "spawn", "--on-broken-stream", "restart", "--investigate", "never"]
    code = "from rollcage.records.settings import effective_policy; print(effective_policy(None))"
    expected = Policy(
        hang_timeout=None,
        max_bad_samples=7,
        skip_exceptions=(OSError, ValueError),
        start_method="spawn",
        on_broken_stream="restart",
        investigate="never",
    )
    assert run_job(sys.executable, "-c", code, flags=flags).stdout == f"{expected}\n"


@pytest.mark.processes
@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--hang-timeout", "soon"], "a number of seconds above 0"),
        (["--on-bad-sample", "drop"], "'replace', 'skip'"),
        (["--max-retries", "-1"], "0 or more"),
        (["--skip-exceptions", "OsError"], "not an exception class"),
        (["--watch-only", "--drill"], "Give one of them"),
    ],
)
def test_a_wrong_flag_is_refused_before_the_job_starts(flags, says):
    job = run_rollcage("run", *flags, "echo", "started")
    assert (job.returncode, job.stdout) == (2, "")
    assert says in " ".join(job.stderr.split())


@pytest.mark.processes
def test_the_drill_says_for_each_loader_whether_the_redone_batches_are_the_same():
    job = run_job("drilled.py", flags=["--drill"])
    results = dict(line.split(", built at drilled.py:") for line in job.stderr.splitlines() if "drill on" in line)
    results = {name.split()[3]: text for name, text in results.items()}
    assert job.stdout == "same as undisturbed: True True\n", job.stderr
    assert "passed: a worker was killed" in results["Augmented"]
    assert "passed: a worker was killed" in results["Stream"]
    assert "passed: a worker was killed" in results["OwnGenerator"]
    assert "differs from the first, at batch['calls']" in results["Counter"]
    assert "this may come from a counter" in results["Counter"]
    assert "FAILED: the killed worker could not be replaced" in results["Noise"]
    assert "no worker to kill" in results["range"]


def torchrun(*arguments, **options):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    return run_job(sys.executable, *launcher, PROGRAMS / "ranks.py", *arguments, env=environment, **options)


@pytest.mark.processes
def test_every_rank_under_torchrun_is_protected(store):
    job = torchrun("worker")
    assert (job.returncode, job.stdout.count("done")) == (0, 2), job.stderr
    assert [incident.bad_samples for incident in stored(store)] == [[9]]
    assert job.stderr.count("rollcage: protecting") == job.stderr.count("1 worker death") == 1


@pytest.mark.processes
@pytest.mark.parametrize(
    ("how", "first"),
    [
        ("crash", "rank 1 crashed (SIGSEGV)"),
        ("raise", "rank 1 raised OSError"),
        ("sigkill after a bad sample", "rank 1 (pid "),
        thorough("exit", "rank 1 (pid "),
        thorough("reset", "rank 1 raised ConnectionResetError"),
    ],
)
def test_the_summary_puts_the_first_failure_before_those_that_followed(how, first):
    job = torchrun(how)
    summary = job.stderr[job.stderr.index("rollcage: the job failed with status 1.") :]
    assert summary.partition("The first failure: ")[2].startswith(first), job.stderr
    assert "\n  then  rank 0 " in summary


@pytest.mark.processes
def test_the_first_failure_under_mp_spawn_is_the_ranks_own_exception(tmp_path):
    job = run_job("ranks.py", "raise", tmp_path, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})
    assert "The first failure: rank 1 raised OSError" in job.stderr, job.stderr


@pytest.mark.processes
def test_a_failure_that_the_job_tolerated_is_not_its_first():
    probe = [sys.executable, "-c", "import os; os.abort()"]
    job = run_job(sys.executable, "-c", f"import subprocess, torch; subprocess.run({probe}); int('x')")
    assert "raised ValueError" in job.stderr.partition("The first failure: ")[2].splitlines()[0]


@pytest.mark.processes
def test_a_logging_configuration_does_not_silence_a_replaced_sample():
    code = "import logging.config, runpy, torch; logging.config.dictConfig({'version': 1}); "
    job = run_job(sys.executable, "-c", code + "runpy.run_module('tests.programs.stock_job', run_name='__main__')")
    assert "crashed (SIGSEGV) on sample 9" in job.stderr


@pytest.mark.processes
def test_an_exception_class_that_a_child_program_lacks_is_passed_over():
    code = "import rollcage, subprocess, sys\nclass Own(Exception): pass\n"
    code += "rollcage.install(rollcage.Policy(skip_exceptions=Own)); subprocess.run([sys.executable, sys.argv[1]])"
    assert subprocess.check_output([sys.executable, "-c", code, PROGRAMS / "stock_job.py"]) == b"24 samples\n"


@pytest.mark.processes
def test_a_loader_iterated_inside_a_compiled_function_works():
    job = run_job("compiled.py")
    assert (job.returncode, job.stdout) == (0, "28.0 28.0\n"), job.stderr
    assert "Dynamo" not in job.stderr


def test_the_drill_does_not_take_equal_reprs_for_equal_values():
    assert difference([Decimal("1.0")], [Decimal("1.0")], "batch") is None
    assert difference([Terse(1)], [Terse(2)], "batch") == "batch[0]"


class Terse:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return "Terse"


@pytest.mark.processes
def test_the_summary_needs_no_store(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ROLLCAGE_DIR", str(tmp_path / "file" / "store"))
    job = run_job(sys.executable, "-c", "import ctypes; ctypes.string_at(8)")
    assert "The first failure: process " in job.stderr
    assert "rollcage show" not in job.stderr


@pytest.mark.processes
def test_a_stock_loader_pickled_under_run_refers_to_nothing_of_ours():
    code = "import pickle, torch; loader = torch.utils.data.DataLoader([1]); list(loader); print(pickle.dumps(loader))"
    output = run_job(sys.executable, "-c", code).stdout
    assert "DataLoader" in output
    assert "rollcage" not in output


@pytest.mark.processes
def test_importing_rollcage_first_under_run_is_no_different():
    code = "from rollcage import DataLoader; import torch; print(type(iter(torch.utils.data.DataLoader([1]))).__name__)"
    job = run_job(sys.executable, "-c", code)
    assert job.stdout == "InProcessIterator\n", job.stderr


@pytest.mark.processes
def test_a_users_own_stock_loader_stays_torchs_beside_one_of_ours():
    code = (
        "import rollcage, torch; data = [1]; ours = rollcage.DataLoader(data); "
        "print(type(iter(torch.utils.data.DataLoader(data))).__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "_SingleProcessDataLoaderIter\n"


@pytest.mark.processes
def test_a_process_of_the_job_can_still_be_pickled():
    result = run_job("pickled_process.py")
    assert result.stdout == "pickled True\n", result.stderr
