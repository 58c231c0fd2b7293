import os
import subprocess
import sys

import pytest

from tests.support import PROGRAMS

pytestmark = pytest.mark.processes


@pytest.mark.parametrize("end", ["exit", "sigkill"])
def test_a_command_that_a_dataset_started_still_has_standard_error_after_the_job(end, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    command = [sys.executable, PROGRAMS / "background_child.py", gate, end]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        job.wait()
        gate.write_text("go\n")
        output, errors = job.communicate()  # It returns only once every process of ours has let go of these pipes.
    assert (output, errors.count("\0"), errors.endswith("uploaded\n")) == ("finished\n", 300_000, True)
