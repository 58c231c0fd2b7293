"""A command behaves under `rollcage run` as it does without."""

import os
import pty
import signal
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest

import rollcage
from tests.support import PROGRAMS, ROLLCAGE, can_mount, eventually, is_gone, run_job

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("ordinary_interpreters")]

SIGNALS = [*ROLLCAGE, "run", sys.executable, PROGRAMS / "signals.py"]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}


@pytest.mark.parametrize(
    ("script", "status"),
    [("exit 0", 0), ("exit 7", 7), ("kill -TERM $$", -15), ("kill -KILL $$", -9), ("kill -INT $$", -2)],
)
def test_the_exit_status_or_signal_is_the_commands(script, status):
    assert run_job("sh", "-c", script).returncode == status


def test_input_output_arguments_and_descriptors_pass_through(tmp_path):
    with open(tmp_path / "extra", "w") as extra:
        script = f'cat; printf "[%s]" "$@"; echo more > /proc/self/fd/{extra.fileno()}'
        job = run_job("sh", "-c", script, "-", "--core", "a b", "", input="in\n", pass_fds=[extra.fileno()])
    assert (job.stdout, (tmp_path / "extra").read_text()) == ("in\n[--core][a b][]", "more\n")


def test_signal_dispositions_and_the_environment_are_as_without():
    show = ["sh", "-c", "grep -E 'Sig(Ign|Blk)' /proc/self/status; env | grep -v ^ROLLCAGE | sort"]
    options = {"env": {"PATH": os.environ["PATH"]}}
    without = subprocess.run(["nohup", *show], capture_output=True, text=True, **options).stdout
    assert run_job(*show, prefix=["nohup"], **options).stdout == without


@pytest.mark.parametrize("whom", ["the launcher", "the group", "every process"])
def test_a_schedulers_signal_arrives_exactly_once(whom):
    with subprocess.Popen(SIGNALS, start_new_session=True, **PIPES) as job:
        assert job.stdout.readline() == "ready False\n"
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGUSR1):
            family = psutil.Process(job.pid).children()
            (os.killpg if whom == "the group" else os.kill)(job.pid, number)
            for process in family if whom == "every process" else []:
                process.send_signal(number)
            assert job.stdout.readline() == f"{number.name}\n"
            job.send_signal(signal.SIGHUP)  # Handled after any second delivery would have been.
            assert job.stdout.readline() == "SIGHUP\n"
            assert eventually(lambda f=family: whom == "the launcher" or any(is_gone(p.pid) for p in f))
        assert job.communicate("bye\n")[0] == "read bye\n"
    assert job.returncode == 0


def test_the_command_has_the_terminal_and_gets_ctrl_c_once():
    pid, terminal = pty.fork()
    if not pid:
        os.execv(SIGNALS[0], list(map(str, SIGNALS)))
    with open(terminal, "r+b", buffering=0) as screen:
        assert screen.readline() == b"ready True\r\n"
        family = psutil.Process(pid).children()
        screen.write(b"\x03")
        assert screen.readline().endswith(b"SIGINT\r\n")
        assert eventually(lambda: any(is_gone(process.pid) for process in family))
        screen.write(b"bye\n")
        assert [screen.readline(), screen.readline()] == [b"bye\r\n", b"read bye\r\n"]
        assert os.waitpid(pid, 0)[1] == 0


def test_killing_the_launcher_kills_the_command_and_leaves_nothing(tmp_path):
    with subprocess.Popen(SIGNALS, env={**os.environ, "TMPDIR": str(tmp_path)}, **PIPES) as job:
        job.stdout.readline()
        family = psutil.Process(job.pid).children(recursive=True)
        job.kill()
        assert eventually(lambda: all(is_gone(process.pid) for process in family))


@pytest.mark.skipif(not can_mount(), reason="needs user namespaces")
def test_as_a_containers_first_process_it_reaps_orphans_and_reports_a_signal_by_status():
    script = "pid=$(sh -c 'true & echo $!'); while [ -e /proc/$pid ]; do :; done; kill -TERM $$"
    assert run_job("sh", "-c", script, prefix=["unshare", "-rpf", "--mount-proc"]).returncode == 143


@pytest.mark.parametrize(("name", "status"), [("no-such-command", 127), (PROGRAMS / "signals.py", 126)])
def test_a_command_that_cannot_run_is_explained(name, status):
    job = subprocess.run([*ROLLCAGE, "run", name], capture_output=True, text=True)
    assert (job.returncode, job.stderr.startswith("rollcage: cannot run ")) == (status, True)


def test_a_process_that_never_imports_torch_imports_next_to_nothing():
    # What ctypes imports, and what it needs to lay out a structure, differs between versions of Python.
    needed = "import __future__, ctypes, faulthandler; type('_', (ctypes.Structure,), {'_fields_': []}); "
    show = "import sys; print(*sys.modules)"
    without = subprocess.check_output([sys.executable, "-c", needed + show], text=True)
    added = set(run_job(sys.executable, "-c", show).stdout.split()) - set(without.split())
    assert "rollcage.capture.handler" in added
    assert {name.partition(".")[0] for name in added} == {"rollcage"}


@pytest.mark.parametrize("hooked", [True, False], ids=["rollcage.pth", "PYTHONPATH"])
def test_an_existing_sitecustomize_still_runs(hooked, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.greeting = 'hello'")
    code = (
        "import sys, sitecustomize; print(greeting, sitecustomize.__file__, 'rollcage.capture.handler' in sys.modules)"
    )
    python, path = sys.executable, [tmp_path]
    if not hooked:  # A Python that sees rollcage and its dependencies only through PYTHONPATH.
        venv.create(tmp_path / "bare", symlinks=True)
        python = tmp_path / "bare/bin/python"
        path += [Path(rollcage.__file__).parents[1], Path(psutil.__file__).parents[1]]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path))}
    output = subprocess.check_output([python, "-m", "rollcage", "run", python, "-c", code], env=environment, text=True)
    assert output == f"hello {tmp_path}/sitecustomize.py True\n"


def test_a_python_without_rollcage_runs_as_before(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    fallback = Path(rollcage.__file__).parent / "inject/site"
    for path in ("", fallback):
        job = run_job("env", f"PYTHONPATH={path}", tmp_path / "bare/bin/python", "-c", "print('fine')")
        assert (job.returncode, job.stdout) == (0, "fine\n")
        assert job.stderr.startswith("rollcage: no DataLoader was seen in this job")


def test_a_command_that_makes_its_own_group_still_gets_the_groups_signals():
    command = [*ROLLCAGE, "run", "timeout", "100", "sh", "-c", "echo ready; exec sleep 100"]
    with subprocess.Popen(command, start_new_session=True, **PIPES) as job:
        job.stdout.readline()
        os.killpg(job.pid, signal.SIGTERM)
        assert job.wait(20) in (-signal.SIGTERM, 128 + signal.SIGTERM)


def test_a_script_without_a_first_line_runs_as_it_does_from_a_shell(tmp_path):
    (tmp_path / "job").write_text('echo "$1"')
    (tmp_path / "job").chmod(0o755)
    assert run_job(tmp_path / "job", "ran").stdout == "ran\n"


def test_a_signal_that_the_job_handles_itself_is_no_crash(store):
    code = "import rollcage, signal; signal.signal(6, lambda *_: print('handled')); list(rollcage.DataLoader([1]))"
    assert run_job(sys.executable, "-c", code + "; signal.raise_signal(6)").stdout == "handled\n"
    assert not store.exists()
