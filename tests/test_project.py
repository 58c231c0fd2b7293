"""The shape of the package, and the demo."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rollcage

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "rollcage"
LAYERS = [
    {"records"},
    {"_torch"},
    {"machine"},
    {"capture", "transport"},
    {"workers"},
    {"diagnose"},
    {"loader", "scanner", "stress"},
    {"inject"},
    {"report"},
    {"cli"},
    {"__init__", "__main__"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
MODULES = sorted(PACKAGE.rglob("*.py"))


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_layer_imports_only_those_above_it():
    uses = {
        (part_of(path), name.split(".")[1])
        for path in MODULES
        for name in imports(path)
        if name.startswith("rollcage.")
    }
    assert ("loader", "workers") in uses
    assert [(user, used) for user, used in uses if user != used and DEPTH[used] >= DEPTH[user]] == []


def test_torchs_private_modules_are_used_in_one_place():
    users = {part_of(path) for path in MODULES for name in imports(path) if re.match(r"torch\b.*\._", name)}
    assert users == {"_torch"}


def test_the_public_names_are_these():
    assert dir(rollcage) == [
        "DataLoader",
        "Incident",
        "Policy",
        "StatefulDataLoader",
        "Verdict",
        "WorkerError",
        "incidents",
        "install",
        "scan",
        "why",
    ]
    assert all(getattr(rollcage, name).__doc__ for name in dir(rollcage))
    assert (PACKAGE / "py.typed").exists()


def test_elsewhere_than_linux_the_loader_is_torchs_with_one_warning(monkeypatch):
    loader = rollcage.DataLoader(range(2))
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.warns(UserWarning, match="needs Linux") as warned:
        kinds = [type(iter(loader)).__module__ for _ in range(2)]
    assert (kinds, len(warned)) == (["torch.utils.data.dataloader"] * 2, 1)


def test_the_demo_kills_torch_and_names_the_damaged_files(tmp_path):
    demo = subprocess.run([sys.executable, ROOT / "examples" / "demo.py"], cwd=tmp_path, capture_output=True, text=True)
    assert demo.returncode == 0, demo.stderr
    assert "The job ended with exit status 1." in demo.stdout
    assert "epoch 2: accuracy" in demo.stdout
    assert sorted(re.findall(r"path='.*/(\d+)\.npy'", demo.stderr)) == ["0087", "0342", "0518"]
    assert re.findall(r"(\d+)\.npy", demo.stdout) == ["0342", "0518", "0087"]
