import importlib.util
import json
import subprocess
import sys

import pytest

import rollcage
from tests.scanner import targets
from tests.support import ROLLCAGE, can_mount, run_program

pytestmark = [
    pytest.mark.processes,
    pytest.mark.skipif(not can_mount(), reason="needs user namespaces"),
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray"),
]


def test_two_nodes_find_what_one_machine_does_though_one_is_killed_and_a_sick_one_is_named(
    isolated, tmp_path, monkeypatch
):
    monkeypatch.setenv("SCAN_FOLDER", str(tmp_path))
    isolated["env"]["SCAN_FOLDER"] = str(tmp_path)
    run = run_program("two_nodes.py", **isolated)
    assert run.returncode == 0, run.stderr
    killed, sick = (json.loads(line) for line in run.stdout.splitlines() if line.startswith("{"))
    local = rollcage.scan(targets.on_two_nodes())
    assert (tmp_path / "waiting").exists() and (killed["scanned"], killed["node_faults"]) == (400, [])
    found = [[(one["key"], one["cause"]) for one in findings] for findings in (killed["findings"], local.findings)]
    assert found[0] == found[1] and len(found[0]) == 4
    loaded_there = set(map(int, (tmp_path / "loaded-sick").read_text().split()))
    faults = {fault["key"] for fault in sick["node_faults"]}
    assert (sick["bad_samples"], len({fault["node"] for fault in sick["node_faults"]})) == ([21], 1)
    assert faults <= {key for key in loaded_there if key % 10 == 5}


@pytest.mark.thorough
def test_a_private_instance_gives_the_same_findings(isolated):
    (isolated["cwd"] / "ray_bootstrap_config.yaml").unlink()
    source = (
        "import ctypes\nfrom tests.quality.cases import Calls\ndata = Calls(lambda n: n == 9 and ctypes.string_at(8))\n"
    )
    (isolated["cwd"] / "data.py").write_text(source)
    command = [*isolated.pop("prefix"), *ROLLCAGE, "scan", "data.py:data", "--ray", "local", "--workers", "1", "--json"]
    run = subprocess.run(command, capture_output=True, text=True, **isolated)
    assert (run.returncode, json.loads(run.stdout)["bad_samples"]) == (1, [9]), run.stderr


@pytest.mark.thorough
def test_a_private_instance_keeps_to_loopback_though_the_target_has_imported_ray(isolated):
    del isolated["env"]["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
    code = """from ray._private import ray_constants, services
from rollcage.scanner import cluster
with cluster._on_loopback() as options:
    assert not ray_constants.ENABLE_RAY_CLUSTER  # With it, the next line would look for a route out.
    print(services.resolve_ip_for_localhost(options["_node_ip_address"]))
print(ray_constants.ENABLE_RAY_CLUSTER)"""
    output = subprocess.check_output([*isolated.pop("prefix"), sys.executable, "-c", code], text=True, **isolated)
    assert output.split() == ["127.0.0.1", "True"]


def test_a_task_that_exhausts_memory_is_not_retried_for_ever(isolated):
    code = """import os, ray
from rollcage.scanner import cluster
assert cluster._OOM_RETRIES.encode() in open(ray._raylet.__file__, "rb").read()
with cluster._on_loopback(), cluster._bounded_retries():
    print(os.environ[cluster._OOM_RETRIES], os.environ["RAY_memory_monitor_refresh_ms"])
print(os.environ.get(cluster._OOM_RETRIES))"""
    output = subprocess.check_output([*isolated.pop("prefix"), sys.executable, "-c", code], text=True, **isolated)
    assert output.split() == ["10", "0", "None"]
