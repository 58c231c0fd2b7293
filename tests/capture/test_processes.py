"""A crash of any process of a job is one incident with the whole picture, and ends it as it would have."""

import glob
import os
import platform
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy
import psutil
import pytest

import rollcage
from rollcage.capture import cores, snapshot
from rollcage.capture.packages import package_of
from tests.support import PROGRAMS, ROLLCAGE, can_mount, eventually, functions, run_job, run_program, stored

TRAP = "SIGILL" if platform.machine() == "x86_64" else "SIGTRAP"
DEATHS = [
    ("null_read", [], "SIGSEGV", "codec::read_header(int*)", "a null pointer", ""),
    ("null_read", ["thread"], "SIGSEGV", "codec::read_header(int*)", "a null pointer", ""),
    ("null_read", ["threads"], "SIGSEGV", "codec::read_header(int*)", "a null pointer", ""),
    ("null_read", ["faulthandler"], "SIGSEGV", "codec::read_header(int*)", "a null pointer", ""),
    ("null_read", ["no-descriptors"], "SIGSEGV", "codec::read_header(int*)", "a null pointer", ""),
    ("native_thread", [], "SIGSEGV", "codec::read_header(int*)", "a null pointer", ""),
    ("wild_call", [], "SIGSEGV", "wild_call", "a null pointer", ""),
    ("overflow", [], "SIGSEGV", "overflow", "a stack overflow", ""),
    ("overflow", ["thread"], "SIGSEGV", "overflow", "a stack overflow", ""),
    ("smashed_stack", [], "SIGSEGV", "smashed_stack", "", ""),
    ("illegal", [], TRAP, "illegal", "libcrashes.so at offset", ""),
    ("just_abort", [], "SIGABRT", "just_abort", "", ""),
    ("failed_assert", [], "SIGABRT", "failed_assert", "", "1 + 1 == 3"),
    ("double_free", [], "SIGABRT", "double_free", "", "double free"),
    ("uncaught", [], "SIGABRT", "uncaught", "", ""),
]


@pytest.mark.processes
@pytest.mark.parametrize(("function", "ways", "name", "culprit", "region", "message"), DEATHS, ids=str)
def test_any_crash_is_captured(function, ways, name, culprit, region, message, native, store):
    job = run_job("crashes.py", native, function, *ways)
    (incident,) = stored(store)
    assert job.returncode == -signal.Signals[name]
    assert (incident.kind, incident.signal, incident.stage, incident.action) == ("crash", name, "main", "died")
    assert (incident.library, incident.library_function) == (str(native / "libcrashes.so"), culprit)
    assert region in (incident.fault_region or "")
    assert message in incident.message
    assert incident.python_stack[-1].source == "getattr(library, function)()"
    assert incident.python_stack[-1].locals == {"path": f'"{PROGRAMS}/crashes.py"', "api_key": "(hidden)"}
    assert any("bystander" in functions(thread.stack) for thread in incident.threads)
    assert incident.resources["resident_bytes"] > 1 << 20
    assert f"crashed ({name})\n  in    libcrashes.so  {culprit.partition('(')[0]}\n  from  crashes.py:" in job.stderr
    assert ("Fatal Python error" in job.stderr) == ("faulthandler" in ways)


@pytest.mark.processes
def test_python_and_native_frames_are_merged_in_order(native, store):
    run_job("crashes.py", native, "null_read")
    (incident,) = stored(store)
    wanted = ["<module>", "through_native_code", "call_back", "<lambda>", "decode", "null_read"]
    assert [name for name in functions(incident.stack) if name in wanted] == wanted
    assert (Path(incident.stack[-1].file).name, incident.stack[-1].line) == ("crashes.cpp", 11)
    assert not any("PyEval" in name for name in functions(incident.stack))


@pytest.mark.processes
def test_a_handler_that_was_there_first_still_gets_its_turn(native, store):
    job = run_job("crashes.py", native, "null_read", env={**os.environ, "PYTHONFAULTHANDLER": "1"})
    assert (job.returncode, len(stored(store))) == (-signal.SIGSEGV, 1)
    assert "Fatal Python error: Segmentation fault" in job.stderr


@pytest.mark.processes
@pytest.mark.parametrize("ways", [[], ["undumpable"]], ids=["memory readable", "nothing readable"])
def test_with_ptrace_forbidden_the_stacks_and_the_library_remain(ways, native, store):
    job = run_job("crashes.py", native, "double_free", *ways, prefix=[native / "no_ptrace"])
    (incident,) = stored(store)
    assert job.returncode == -signal.SIGABRT
    assert "ptrace is not allowed" in incident.missing
    assert functions(incident.python_stack)[-1] == "decode"
    assert (incident.library_function, "double free" in incident.message) == ("double_free", True)
    assert incident.python_stack[-1].locals is None or not ways
    assert "Yama" not in job.stderr


@pytest.mark.processes
def test_a_launchers_sigterm_does_not_cut_the_capture_short(native, store):
    command = [*ROLLCAGE, "run", sys.executable, PROGRAMS / "crashes.py", native, "null_read"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True) as job:
        assert eventually(lambda: any(child.children() for child in psutil.Process(job.pid).children()))
        os.killpg(job.pid, signal.SIGTERM)
    assert (job.returncode, [incident.library_function for incident in stored(store)]) == (
        -signal.SIGSEGV,
        ["codec::read_header(int*)"],
    )


ARMED = "import ctypes, os, signal; from rollcage.capture.handler import arm; arm(); "


@pytest.mark.processes
@pytest.mark.skipif(not can_mount(), reason="needs user namespaces")
@pytest.mark.parametrize("code", ["os.abort()", "os.kill(1, signal.SIGABRT); signal.pause()"])
def test_a_containers_first_process_ends_after_its_crash_though_it_is_immune_to_the_signal(code, store):
    command = ["unshare", "-rpf", "--mount-proc", "--kill-child", sys.executable, "-c", ARMED + code]
    job = subprocess.run(command, capture_output=True, timeout=60)
    assert (job.returncode, [(one.pid, one.signal) for one in stored(store)]) == (-signal.SIGSEGV, [(1, "SIGABRT")])


@pytest.mark.processes
def test_a_timers_signal_is_not_put_down_to_another_process(native, store):
    subprocess.run([sys.executable, "-c", ARMED + f"ctypes.CDLL('{native}/libcrashes.so').watchdog()"])
    assert [(incident.signal, incident.sender) for incident in stored(store)] == [("SIGABRT", None)]


@pytest.mark.processes
def test_a_snapshot_that_never_ends_is_given_up():
    assert snapshot._in_child(signal.pause, 0.2) is None


@pytest.mark.processes
def test_a_crash_in_a_forked_child_is_its_own_incident(store):
    code = "import ctypes, os; os.wait() if os.fork() else ctypes.string_at(8)"
    job = run_job(sys.executable, "-c", code)
    assert (job.returncode, [incident.fault_address for incident in stored(store)]) == (0, ["0x8"])
    assert "the job went on after 1 other crash" in job.stderr


@pytest.mark.processes
def test_a_loader_without_workers_names_the_sample_with_no_launcher(store):
    code = "import rollcage, tests.datasets as d; list(rollcage.DataLoader(d.Augmented(24, [9]), 4))"
    job = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    (incident,) = stored(store)
    assert job.returncode == -signal.SIGSEGV
    assert (incident.stage, incident.samples, incident.batch, incident.epoch) == ("main", [9], 2, 0)
    assert "crashed (SIGSEGV) on sample 9" in job.stderr


@pytest.mark.processes
def test_a_crash_in_the_training_step_blames_no_sample(store):
    code = "import rollcage, tests.datasets as d\nfor _ in rollcage.DataLoader(d.Augmented(), 4): d.segfault()"
    subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert [(incident.samples, incident.loader) for incident in stored(store)] == [([], None)]


@pytest.mark.processes
def test_without_a_compiler_the_install_works_and_says_what_is_missing(tmp_path, store):
    root, source, target = Path(__file__).parents[2], tmp_path / "source", tmp_path / "target"
    shutil.copytree(root / "src", source / "src", ignore=shutil.ignore_patterns("*.so", "*.egg-info"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(root / name, source)
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", target, source]
    subprocess.run(install, env={**os.environ, "CC": "/bin/false"}, check=True, capture_output=True)
    assert (target / "rollcage.pth").exists()
    assert (target / "rollcage/cli/views/page.html").exists()
    job = run_program("two_bad_samples.py", env={**os.environ, "PYTHONPATH": f"{target}:{root}"})
    assert job.stdout == "14 samples\n"
    assert "in segfault   ctypes.string_at(8)\n  (rollcage was installed without a C compiler" in job.stderr


def test_a_library_is_traced_to_the_package_that_ships_it():
    assert package_of(numpy.random.mtrand.__file__) == f"numpy {numpy.__version__}"
    assert package_of(rollcage.__file__ + ".nowhere") is None


needs_gdb = pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
NO_KERNEL_CORES = ["sh", "-c", 'ulimit -c 0 && exec "$@"', "-"]


@pytest.mark.processes
@needs_gdb
@pytest.mark.parametrize("prefix", [[], NO_KERNEL_CORES], ids=["as the machine allows", "from the held process"])
def test_the_printed_gdb_command_opens_a_core_of_the_crash(prefix, native, store, tmp_path):
    job = run_job("crashes.py", native, "null_read", flags=["--core"], prefix=prefix, cwd=tmp_path)
    command = next(line for line in job.stderr.splitlines() if line.startswith("  core  gdb ")).removeprefix("  core  ")
    backtrace = subprocess.run(f"{command} -batch -ex bt", shell=True, capture_output=True, text=True).stdout
    assert job.returncode == -signal.SIGSEGV
    assert "codec::read_header" in backtrace
    assert not list(tmp_path.glob("core*"))


@pytest.mark.processes
@needs_gdb
def test_a_workers_core_is_kept_once_for_all_its_repeats(store):
    job = run_job("two_bad_samples.py", flags=["--core"])
    first, second = stored(store)
    assert (job.stdout, second.core) == ("14 samples\n", None)
    assert "string_at" in subprocess.getoutput(f"gdb {first.executable} {first.core} -batch -ex bt")


@pytest.mark.processes
@pytest.mark.skipif(
    cores.obstacle_here() is not None or "/" in Path("/proc/sys/kernel/core_pattern").read_text(),
    reason="cores do not go to the working directory here",
)
def test_with_ulimit_a_crash_leaves_one_core_and_its_repeats_trials_and_scans_leave_none(tmp_path):
    job = run_program("many_crashes.py", cwd=tmp_path)
    assert job.stdout.split() == ["1", "0"], job.stderr


@pytest.mark.processes
def test_where_no_core_can_be_had_that_is_said_at_the_start(native):
    job = run_job("sh", "-c", "echo started >&2", flags=["--core"], prefix=[native / "no_ptrace", *NO_KERNEL_CORES])
    assert job.stderr.startswith("rollcage: --core cannot work here: ")
    assert (job.returncode, job.stderr.splitlines()[1]) == (0, "started")


@pytest.mark.parametrize(
    ("pattern", "usable"),
    [
        *((pattern, True) for pattern in ("core", "core.%e.%p", "/tmp/core.%p")),
        *((pattern, False) for pattern in ("|/usr/bin/apport", "@/run/cores", "/no/such/%p", "cores/%p", "")),
        *((pattern, False) for pattern in ("/tmp/core", "/tmp/core.%e.%t", "/tmp/core.%%p")),
    ],
)
def test_which_core_patterns_the_kernel_route_can_use(pattern, usable):
    assert (cores.kernel_obstacle(pattern, resource.RLIM_INFINITY) is None) == usable


def test_core_uses_pid_adds_the_pid_as_the_kernel_does():
    names = {"core": "core.%p", "%p.core": "%p.core", "c%%p": "c%%p.%p", "c.%P": "c.%P.%p", "c%": "c.%p"}
    assert {pattern: cores.with_pid_suffix(pattern, True) for pattern in names} == names
    assert cores.with_pid_suffix("core", False) == "core"


CRASH = "import ctypes; ctypes.string_at(8)"


@pytest.mark.processes
@needs_gdb
def test_a_job_keeps_its_first_core_and_its_latest_and_evicts_nothing_else(store, monkeypatch):
    monkeypatch.setenv("ROLLCAGE_JOB", "week")
    earlier = [f"week-{10**8 - age}{'.core' if age % 2 else '/core'}" for age in range(cores.MOST_PER_JOB + 2)]
    others = ["other-1.core", "week-notes.txt", "week_2-1/core"]
    for moment, name in enumerate(others + earlier):
        (path := store / "cores" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.utime(store / "cores" / name.partition("/")[0], (moment, moment))
    run_job(sys.executable, "-c", CRASH, flags=["--core"])
    assert [name for name in others + earlier if not (store / "cores" / name).exists()] == earlier[1:4]
    assert len(os.listdir(store / "cores")) == len(others) + cores.MOST_PER_JOB


@pytest.mark.processes
@needs_gdb
def test_a_core_is_kept_in_the_store_though_the_folder_was_deleted_during_the_job(store, tmp_path):
    code = f"import os; os.rmdir('{store}/cores'); {CRASH}"
    run_job(sys.executable, "-c", code, flags=["--core"], cwd=tmp_path)
    assert glob.glob(stored(store)[0].core) and not list(tmp_path.glob("core*"))


@pytest.mark.processes
def test_no_core_is_promised_of_a_process_that_is_not_dumpable(native, store):
    run_job("crashes.py", native, "null_read", "undumpable", flags=["--core"])
    (incident,) = stored(store)
    assert incident.core is None or glob.glob(incident.core)


@pytest.mark.processes
def test_a_faulthandler_that_comes_and_goes_prints_once_and_does_not_stall(store):
    code = "import ctypes, faulthandler as f; from rollcage.capture.handler import arm; "
    job = run_job(sys.executable, "-c", code + "f.enable(); arm(); f.disable(); f.enable(); arm(); ctypes.string_at(8)")
    assert (job.returncode, job.stderr.count("Fatal Python error"), len(stored(store))) == (-signal.SIGSEGV, 1, 1)


@pytest.mark.processes
def test_a_crash_is_captured_after_the_limit_on_descriptors_has_been_lowered(store):
    run_job(sys.executable, "-c", "import ctypes, resource as r; r.setrlimit(7, (64, 64)); ctypes.string_at(8)")
    assert [functions(incident.python_stack) for incident in stored(store)] == [["<module>", "string_at"]]


@pytest.mark.processes
@pytest.mark.parametrize("case", ["after validation", "large batch", "nested", "tensor keys"])
def test_a_loader_without_workers_names_its_own_sample(case, store):
    run_program("no_workers.py", case)
    assert [(incident.samples, incident.loader[:5]) for incident in stored(store)] == [([5000], "Train")]
