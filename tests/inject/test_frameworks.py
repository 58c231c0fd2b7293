"""With the real packages. Each job runs in namespaces of its own: only loopback, and no process survives it."""

import re
import subprocess
import sys

import pytest

from tests.marks import thorough
from tests.support import can_mount, run_job, run_program, stored

pytestmark = [pytest.mark.processes, pytest.mark.skipif(not can_mount(), reason="needs user namespaces")]
RANKS = {"lightning": 2, "ray_train": 2, "ray_cluster": 2}
MODULES = {"trainer": "transformers", "pyg": "torch_geometric", "pyg_nodes": "torch_geometric"}
MODULES |= {"ray_train": "ray.train", "ray_cluster": "ray.train"}


def imports(module):
    """Without rollcage. It takes seconds, so it is asked only after a failure."""
    return subprocess.run([sys.executable, "-c", f"import {module}"], capture_output=True).returncode == 0


def assert_survived(job, framework, store):
    if job.returncode and not imports(module := MODULES.get(framework, framework)):
        pytest.skip(f"{module} does not import with this Python and torch")
    ranks = RANKS.get(framework, 1)
    assert (job.returncode, re.findall(r"DONE (\d+)", job.stdout)) == (0, [str(32 // ranks)] * ranks), job.stderr
    (incident,) = stored(store)
    assert (incident.bad_samples, incident.action, incident.rank is not None) == ([9], "replaced", ranks > 1)
    return incident


@pytest.mark.parametrize(
    "framework",
    ["lightning", *map(thorough, ["accelerate", "trainer", "pyg", "pyg_nodes", "ray_train"])],
)
def test_an_unmodified_job_survives_under_run(framework, isolated, store):
    job = run_job("frameworks.py", framework, **isolated)
    assert_survived(job, framework, store)
    assert job.stderr.splitlines()[-1].startswith("rollcage: 1 worker death")
    assert "iterator of its own" not in job.stderr


@pytest.mark.thorough
def test_a_runtime_environment_protects_a_job_on_a_ray_cluster(isolated, store):
    assert_survived(run_program("frameworks.py", "ray_cluster", **isolated), "ray_cluster", store)


@pytest.mark.parametrize("framework", [thorough("lightning"), "accelerate", thorough("trainer"), thorough("ray_train")])
def test_our_loader_keeps_its_protection_and_policy_when_it_is_rebuilt(framework, isolated, store):
    incident = assert_survived(run_program("frameworks.py", framework, "ours", **isolated), framework, store)
    assert "(1 of 3 allowed)" in incident.explanation[-1]
