import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rollcage.machine import libraries
from rollcage.machine.installed import NativeFile
from rollcage.machine.probe import Probe
from tests.machine.environments import Environment, after, concerns
from tests.machine.test_profiles import sample
from tests.support import can_mount, run_rollcage


@pytest.fixture(scope="module")
def healthy(tmp_path_factory, native):
    folder = tmp_path_factory.mktemp("healthy")
    environment = Environment(folder / "env")
    environment.install("codec", "1.0", native / "libcrashes.so")
    environment.install("plain", "1.0")
    return environment, folder / "good.json", environment.profile(folder / "good.json")


def differences(bad, good):
    return json.loads(run_rollcage("compare", "--bad", bad, "--good", good, "--json").stdout)["differences"]


@pytest.mark.processes
def test_a_low_descriptor_limit_is_found_and_ranked_first(healthy, tmp_path):
    environment, good, before = healthy
    profile = environment.profile(tmp_path / "bad.json", after("ulimit -Sn 256 && export OMP_NUM_THREADS=3"))
    assert concerns(profile).keys() - concerns(before).keys() == {"file-descriptors"}
    assert "ulimit -n " in concerns(profile)["file-descriptors"]["fix"]
    first, second = differences(tmp_path / "bad.json", good)
    assert (first["what"], [*first["bad"].values()]) == ("limit on open files", ["256"])
    assert second["what"] == "variable OMP_NUM_THREADS"


@pytest.mark.processes
@pytest.mark.skipif(not can_mount(), reason="needs user namespaces")
def test_a_small_dev_shm_is_found_and_ranked_first(healthy, tmp_path):
    environment, good, _ = healthy
    prefix = ["unshare", "-rm", *after("mount -t tmpfs -o size=16m tmpfs /dev/shm")]
    assert "only 16 MiB" in concerns(environment.profile(tmp_path / "bad.json", prefix))["shared-memory"]["seen"]
    text = run_rollcage("compare", "--bad", "bad.json", "--good", good, cwd=tmp_path).stdout
    assert " 1. size of /dev/shm\n    bad   16 MiB  (bad.json)\n" in text
    assert "--shm-size" in text


@pytest.mark.processes
def test_an_altered_library_is_a_damaged_install_and_ranked_first(healthy, native, tmp_path):
    environment = Environment(tmp_path / "env")
    with open(environment.install("codec", "1.0", native / "libcrashes.so") / "libcrashes.so", "r+b") as library:
        library.seek(4000)
        library.write(b"bitrot")
    environment.install("plain", "2.0")
    assert "codec/libcrashes.so" in concerns(environment.profile(tmp_path / "bad.json"))["damaged-install"]["seen"]
    first, second = differences(tmp_path / "bad.json", healthy[1])
    assert (first["what"], second["what"]) == ("library codec/libcrashes.so", "package plain")
    assert first["note"].startswith("A damaged install")
    assert first["fix"].endswith(" codec==1.0")


@pytest.mark.processes
def test_a_sound_environment_has_no_warning_and_its_profile_no_secret(healthy, tmp_path):
    environment, good, _ = healthy
    profile = environment.profile(tmp_path / "again.json", env=os.environ | {"HF_TOKEN": "hf_secret"})
    assert "hf_secret" not in json.dumps(profile)
    assert not concerns(profile).keys() & {"damaged-install", "mismatched-build", "several-copies", "known-library"}
    assert profile["libraries"]["codec/libcrashes.so"]["intact"] is True
    assert differences(tmp_path / "again.json", good) == []


@pytest.mark.processes
def test_builds_for_another_numpy_and_second_copies_are_found(native, tmp_path):
    environment = Environment(tmp_path / "env")
    (environment.site / "numpy-2.1.0.dist-info").mkdir()
    environment.install("old", "1.0", native / "libcrashes.so", requires=["numpy<2", "torch==1; extra == 'x'"])
    environment.install("pure", "1.0", requires=["numpy<2"])
    for name in ("one", "two"):
        environment.install(
            name, "1.0", Path(shutil.copy(native / "libcrashes.so", tmp_path / f"libavcodec-{name}.so"))
        )
    patched = environment.install("patched", "1.0", native / "libcrashes.so", installer="conda")
    (patched / "libcrashes.so").write_bytes(b"")
    profile = environment.profile(tmp_path / "profile.json")
    seen = [(finding["severity"], finding["seen"]) for finding in profile["findings"]]
    assert [(severity, text[:4]) for severity, text in seen if "asks for" in text] == [("warning", "old ")]
    assert [severity for severity, text in seen if "2 copies of FFmpeg" in text] == ["note"]
    assert "damaged-install" not in concerns(profile)
    assert "The libraries of 1 package with no list of files: numpy." in profile["not_checked"]


@pytest.mark.processes
def test_it_works_where_an_import_crashes_and_ptrace_is_forbidden(native, tmp_path):
    environment = Environment(tmp_path / "env")
    (environment.site / "torch").symlink_to(Path(torch.__file__).parent)
    (environment.site / "typing_extensions.py").write_text(
        "import ctypes, sys\nif 'torch' not in sys.modules:\n    raise ImportError\nctypes.string_at(8)"
    )
    done = subprocess.run([native / "no_ptrace", *environment.command("doctor")], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split("\n\n")[1].startswith("error    Importing torch ends with SIGSEGV")
    assert "ptrace is forbidden" in done.stdout


@pytest.mark.processes
def test_an_extension_that_needs_what_this_torch_lacks_is_named(tmp_path):
    files = []
    for name, symbol in (("stale", "_ZN3c107removedEv"), ("other", "in_its_own_package"), ("sound", "getpid")):
        source = f"int {symbol}(void); int run(void) {{ return {symbol}(); }}"
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / f"{name}.so"]
        subprocess.run(command, input=source, text=True, check=True)
        files.append(NativeFile(f"{name}.so", tmp_path / f"{name}.so", name))
    profile = sample().with_results((probe := Probe(files)).finish())
    (found,) = profile.concerns
    assert found.seen.startswith("stale.so of stale was built against another torch")
    assert profile.not_checked[-1].startswith("Whether other.so fits this torch")
    assert any("libtorch_cpu" in path for path in probe.loaded)


def test_what_there_is_no_time_to_hash_is_listed():
    profile = libraries.hashed(sample(), [NativeFile("python", Path(sys.executable))], seconds=0)
    assert "python" not in profile.libraries
    assert profile.not_checked[-1] == "The hash of python: hashing stops after 0 s."


@pytest.mark.processes
@pytest.mark.parametrize("seconds", ["0", "nan", "inf"])
def test_a_senseless_time_is_refused(seconds):
    done = run_rollcage("doctor", "--stress", seconds)
    assert (done.returncode, "such as 600" in done.stderr) == (2, True)
