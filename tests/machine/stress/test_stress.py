import contextlib
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from rollcage.machine.stress.process import CRASHED, PASSED, Outcome
from rollcage.machine.stress.run import findings_from
from tests.machine.environments import Environment, concerns
from tests.support import eventually, is_gone

CPU = max(os.sched_getaffinity(0))


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("stress"))


@contextlib.contextmanager
def stressing(environment):
    """A long test of one CPU, and its first stress process, once that has its memory."""
    command = ["taskset", "-c", str(CPU), *environment.command("doctor", "--stress", 16, "--json")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as doctor:

        def found():
            for child in psutil.Process(doctor.pid).children():
                with contextlib.suppress(OSError):
                    maps = Path(f"/proc/{child.pid}/maps").read_text()
                    for start, end in re.findall(r"^(\w+)-(\w+) rw-s .* /dev/zero", maps, re.M):
                        if int(end, 16) - int(start, 16) >= 1 << 20:
                            return child.pid, int(start, 16)

        try:
            yield doctor, *eventually(found, 100)
        finally:
            doctor.kill()


def results(doctor, pid):
    """Once that process has an outcome."""
    assert eventually(lambda: not psutil.pid_exists(pid), 150)
    assert eventually(lambda: psutil.Process(doctor.pid).children())
    doctor.send_signal(signal.SIGINT)
    return json.loads(doctor.communicate()[0])


@pytest.mark.processes
def test_sound_hardware_passes_and_is_told_how_little_that_proves(environment):
    done = subprocess.run(environment.command("doctor", "--stress", 0.5, "--json"), capture_output=True, check=True)
    profile = json.loads(done.stdout)
    assert re.match(r"(\d+) of \1 runs passed.*A pass proves little", profile["stress"])
    assert not [sentence for sentence in profile["not_checked"] if "stress" in sentence]


@pytest.mark.processes
def test_a_flipped_bit_is_caught_and_its_cpu_named(environment):
    with stressing(environment) as (doctor, pid, address):
        assert os.sched_getaffinity(pid) == {CPU}

        def flip():  # Until it is noticed: one that comes just before the next pattern is written over.
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
                byte = os.pread(memory.fileno(), 1, next(places))[0]
                os.pwrite(memory.fileno(), bytes([byte ^ 1]), next(places))
            return is_gone(pid)

        places = (address + number // 2 for number in range(1 << 20))
        assert eventually(flip, 150)
        seen = concerns(results(doctor, pid))["stress"]["seen"]
    assert seen.startswith(f"CPU {CPU} failed 1 of 1 stress run: memory did not hold")
    assert doctor.returncode == 1


@pytest.mark.processes
@pytest.mark.parametrize(("name", "check", "status"), [("SIGSEGV", "stress", 1), ("SIGKILL", "stress-killed", 0)])
def test_a_death_names_its_cpu_and_only_a_crash_is_a_fault(environment, name, check, status):
    with stressing(environment) as (doctor, pid, _):
        os.kill(pid, getattr(signal, name))
        profile = results(doctor, pid)
    assert re.search(f"CPU {CPU} .*{name}", concerns(profile)[check]["seen"])
    assert doctor.returncode == status
    assert "The rest of the stress test: it was interrupted." in profile["not_checked"]


@pytest.mark.processes
def test_no_stress_process_outlives_the_command(environment):
    with stressing(environment) as (doctor, pid, _):
        doctor.kill()
        assert eventually(lambda: is_gone(pid))


def test_a_cpu_is_singled_out_only_if_another_passes():
    crash = Outcome(3, CRASHED, "SIGSEGV during hashing")
    (alone,) = findings_from([crash, Outcome(2, PASSED)])
    assert "stays with CPU 3" in alone.fix
    both = list(findings_from([crash, Outcome(2, CRASHED, "SIGILL during matrix products")]))
    assert ["does not single it out" in finding.seen for finding in both] == [True, True]
