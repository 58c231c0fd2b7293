"""What users install: the wheel, built from the source distribution, in an environment away from the checkout."""

import email
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
import torch

from tests.manual.pages import ROOT, blocks
from tests.support import stored

pytestmark = pytest.mark.processes

CRASHES = "import ctypes; ctypes.string_at(8)"


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def checkout(folder):
    """A copy, as a build writes beside its sources."""
    return shutil.copytree(
        ROOT, folder, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    )


class Environment:
    """A new one, which sees torch, pip and the other packages of this one, but none of its start-up hooks."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, (self.packages,) = folder, folder.glob("lib/python*/site-packages")
        (self.packages / "others.pth").write_text(str(Path(torch.__file__).parents[1]))
        self.empty = self.files()
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        # pip reads the last of these backwards: 0 builds with the setuptools that is there.
        self.variables |= {"PATH": f"{folder}/bin:{os.environ['PATH']}", "PIP_NO_INDEX": "1", "PIP_NO_CACHE_DIR": "1"}
        self.variables |= {"PIP_NO_COMPILE": "0", "PIP_NO_BUILD_ISOLATION": "0"}

    def files(self):
        return {path for path in self.folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}

    def shell(self, script, cwd=None):
        return call("bash", "-ec", script, cwd=cwd or self.folder, env=self.variables)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    source = checkout(tmp_path_factory.mktemp("package") / "source")
    call(sys.executable, "-m", "build", "--no-isolation", source)  # The source distribution, and the wheel from that.
    return source / "dist"


def test_the_source_distribution_has_the_manual_and_the_tests_and_nothing_built(built):
    with tarfile.open(next(built.glob("*.tar.gz"))) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names >= {"Makefile", "constraints.txt", "docs/report.png", "examples/demo.py", "tests/native/crashes.cpp"}
    assert not [name for name in names if name.endswith((".so", ".pyc"))]


def test_one_wheel_has_all_that_is_needed_for_every_python(built):
    (wheel,) = built.glob("*.whl")
    assert wheel.stem.endswith(f"-cp310-abi3-{sysconfig.get_platform().replace('-', '_')}")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        (metadata,) = (email.message_from_bytes(archive.read(name)) for name in names if name.endswith("/METADATA"))
    sources = [path for path in (ROOT / "src" / "rollcage").rglob("*") if path.is_file()]
    wanted = {str(path.relative_to(ROOT / "src")) for path in sources if path.suffix not in (".c", ".pyc", ".so")}
    wanted |= {"rollcage.pth", "rollcage/py.typed", "rollcage/capture/_handler.abi3.so"}
    wanted |= {"rollcage/capture/_guard_pages.abi3.so"}
    assert {name for name in names if ".dist-info/" not in name} == wanted
    assert (metadata["License-Expression"], metadata["Requires-Python"]) == ("MIT", ">=3.10")
    assert any(name.endswith("/licenses/LICENSE") for name in names)
    assert [need for need in metadata.get_all("Requires-Dist") if need.startswith("torch>")] == ["torch>=2.4"]


def test_the_installed_wheel_captures_a_crash_and_leaves_nothing_when_removed(built, tmp_path, store):
    environment = Environment(tmp_path / "environment")
    environment.shell(f"python -m pip install --no-deps {built}/*.whl")
    environment.shell(f"rollcage run -- python -I -c '{CRASHES}' || rollcage show --html page.html; mv page.html ..")
    (incident,) = stored(store)
    assert "_ctypes" in incident.library or "libc" in incident.library
    assert incident.id in (tmp_path / "page.html").read_text()
    assert environment.shell("python -c 'import rollcage; print(rollcage.__file__)'").startswith(str(tmp_path))

    environment.shell("python -m pip uninstall --yes rollcage")
    assert environment.files() == environment.empty


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_each_way_to_install_in_the_manual_works_and_so_does_removing_it(tmp_path):
    source, environment = checkout(tmp_path / "source"), Environment(tmp_path / "environment")
    environment.shell("git init -q; git add .; git -c user.name=test -c user.email= commit -qm Sources", source)
    examples = [block.text for page in ("README.md", "docs/install.md") for block in blocks(page)]
    *ways, removal = [text for text in examples if text.startswith("python -m pip")]
    assert len(ways) == 4
    for way in ways:
        environment.shell(way, source)
        assert (environment.packages / "rollcage" / "capture" / "_handler.abi3.so").exists(), way
        assert not (environment.packages / "torch").exists()
        environment.shell(removal)
        assert environment.files() == environment.empty
