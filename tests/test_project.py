"""The shape of the package, its public surface, and the demo."""

import ast
import graphlib
import inspect
import json
import operator
import os
import re
import subprocess
import sys

import click
import pytest
import torch
from click.testing import CliRunner

import rollcage
from rollcage.cli import main
from rollcage.records.incident import Frame, Thread
from rollcage.records.profile import read as read_profile
from rollcage.records.store import Store
from rollcage.records.verdict import TrialCount, Verdict
from tests.datasets import Augmented, unreadable
from tests.manual.pages import PAGES, ROOT, blocks, missing_from, text_of
from tests.records.test_store import incident

PACKAGE = ROOT / "src" / "rollcage"
EVERYWHERE = {"records", "_stdlib", "_libraries"}
FOR_CHILDREN = {"machine", "capture", "transport", "dataset", "_torch"}
BELOW_THE_LOADER = FOR_CHILDREN | {"recovery", "worker", "supervisor", "diagnose"}
MAY_IMPORT = {
    "records": set(),
    "_stdlib": set(),
    "_libraries": set(),
    "_torch": set(),
    "recovery": set(),
    "machine": set(),
    "capture": {"machine", "_torch"},
    "transport": {"_torch"},
    "dataset": {"_torch"},
    "worker": FOR_CHILDREN | {"recovery"},
    "supervisor": FOR_CHILDREN | {"recovery", "worker"},
    "diagnose": BELOW_THE_LOADER,
    "loader": BELOW_THE_LOADER,
    "scanner": BELOW_THE_LOADER,
    "checker": BELOW_THE_LOADER,
    "libraries": BELOW_THE_LOADER | {"loader"},
    "inject": {"machine", "capture", "loader"},
    "cli": BELOW_THE_LOADER | {"loader", "scanner", "checker", "inject"},
    "__init__": {"worker", "loader", "scanner", "checker", "inject"},
    "__main__": {"cli"},
}
"""What each part of the package may import, besides itself and those in EVERYWHERE."""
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


def test_each_package_imports_only_those_that_it_may():
    uses = {
        (part_of(path), name.split(".")[1])
        for path in MODULES
        for name in imports(path)
        if name.startswith("rollcage.")
    }
    assert ("loader", "supervisor") in uses
    assert [(user, used) for user, used in uses if used not in {user, *EVERYWHERE, *MAY_IMPORT[user]}] == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too, and so do those that only the type checker sees."""
    paths = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in MODULES}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports(path)} & paths.keys()
        for module, path in paths.items()
    }
    assert "rollcage.records.keys" in graph["rollcage.records.incident"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("part", ["records", "recovery", "machine"])
def test_the_lowest_packages_need_no_torch(part):
    used = {name.partition(".")[0] for path in MODULES if part_of(path) == part for name in imports(path)}
    assert "rollcage" in used and "torch" not in used


def test_recovery_uses_no_process_file_clock_or_log():
    used = {name for path in MODULES if part_of(path) == "recovery" for name in imports(path)}
    modules = {name.split(".")[2] if name.startswith("rollcage.records.") else name.partition(".")[0] for name in used}
    assert "failure" in modules
    assert not modules & {"os", "sys", "time", "subprocess", "threading", "random", "log", "store", "events", "files"}


def test_torchs_private_modules_are_used_in_one_place():
    users = {part_of(path) for path in MODULES for name in imports(path) if re.match(r"torch\b.*\._", name)}
    assert users == {"_torch"}


LOADER = (
    "(dataset, batch_size=1, shuffle=None, sampler=None, batch_sampler=None, num_workers=0, collate_fn=None, "
    "pin_memory=False, drop_last=False, timeout=0, worker_init_fn=None, multiprocessing_context=None, generator=None, "
    "*, prefetch_factor=None, persistent_workers=False, pin_memory_device='', in_order=True, policy=None, **newer)"
)
SIGNATURES = {
    "DataLoader.__init__": LOADER,
    "DataLoader.statistics": "()",
    "StatefulDataLoader.__init__": LOADER,
    "StatefulDataLoader.state_dict": "()",
    "StatefulDataLoader.load_state_dict": "(state_dict)",
    "Policy.__init__": "(*, on_bad_sample='auto', max_bad_samples='auto', max_retries=5, hang_timeout='auto', "
    "skip_exceptions=(), on_broken_stream='raise', start_method=None, investigate='auto', on_incident=None, "
    "max_worker_memory='auto', quarantine=None, retry_exceptions=(), seeding='worker', max_workers=None)",
    "WorkerError.__init__": "(message='', incident=None)",
    "check": "(target)",
    "incidents": "()",
    "install": "(policy=None)",
    "samples": "(iterable, key=None)",
    "scan": "(target, *, workers=None, limit=None, out=None, ray=None, hang_timeout='auto', start_method=None, "
    "restart=False, guard=False)",
    "statistics": "()",
    "why": "(target, incident=None, *, budget=120.0)",
}
COMMANDS = {
    "run": "COMMAND... --on-bad-sample= --max-bad-samples= --max-retries= --hang-timeout= --skip-exceptions= "
    "--on-broken-stream= --start-method= --investigate= --max-worker-memory= --quarantine= --retry-exceptions= "
    "--seeding= --max-workers= --watch-only --core --drill",
    "top": "--json",
    "show": "[ID] --json --html= --locals --quarantine=",
    "why": "TARGET --incident= --budget= --json",
    "scan": "TARGET --workers= --limit= --out= --hang-timeout= --start-method= --ray= --restart --guard --json",
    "check": "TARGET --json",
    "doctor": "--stress= --json",
    "compare": "--bad= --good= --json",
}
"""A flag that takes a value ends in "="."""
FIELDS = {
    "incident": "id version time job host profile pid rank worker loader epoch batch kind signal exit_code message "
    "stage samples sample_name difference bad_samples stand_ins quarantine action explanation verdict "
    "python_stack native_stack stack library library_function package fault_address fault_region fault_file "
    "instruction cpu_lacks sender blocked_on threads cpu resources memory_history environment core executable missing "
    "deadlock",
    "frame": "function file line module source locals",
    "thread": "id name holds_gil stack",
    "verdict": "cause culprits confidence summary evidence trials fix fix_confirmed warning script same_as "
    "library stack",
    "trial": "changed failures runs",
    "scan": "version dataset scanned complete bad_samples findings warnings node_faults",
    "scan's finding": "key name kind cause message alone companions incident node",
    "scan's warning": "kind key name detail",
    "check": "version dataset findings untested",
    "check's finding": "kind message evidence fix",
    "profile": "format version time host findings not_checked stress cpu memory system limits counters environment "
    "packages libraries crashed_in",
    "profile's finding": "severity check seen fix source",
    "profile's library": "sha256 package intact",
    "comparison": "differences hidden not_compared",
    "difference": "what bad good note fix on_stack",
    "statistics": "batches restarts samples_left_out seconds_waited batches_per_second waiting_share workers "
    "workers_computing workers_waiting worker_memory_bytes longest_sample_seconds loader_number",
}


def test_the_public_names_are_these():
    assert dir(rollcage) == sorted({"Incident", "Verdict", *(name.partition(".")[0] for name in SIGNATURES)})
    assert all(getattr(rollcage, name).__doc__ for name in dir(rollcage))
    added = {name for name in dir(rollcage.StatefulDataLoader) if name[0] != "_"} - set(
        dir(torch.utils.data.DataLoader)
    )
    assert added == {"bad_samples", "statistics", "state_dict", "load_state_dict"}


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signatures_are_these(name):
    given = inspect.signature(operator.attrgetter(name)(rollcage)).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in given if parameter.name != "self"]
    assert str(inspect.Signature(bare)) == SIGNATURES[name]


def test_the_commands_and_their_flags_are_these():
    context = click.Context(main)

    def words(command):
        for parameter in command.params:
            yield from parameter.get_usage_pieces(context) or (
                o + "=" * (not parameter.is_flag) for o in parameter.opts
            )

    found = {name: set(words(main.get_command(context, name))) for name in main.list_commands(context)}
    assert found == {name: set(text.split()) for name, text in COMMANDS.items()}


def one_unreadable():
    return Augmented(8, bad=[3], fault=unreadable)


@pytest.mark.processes
def test_the_fields_of_the_json_are_these(store, tmp_path):
    def printed(*words):
        return json.loads(CliRunner().invoke(main, [*map(str, words), "--json"], catch_exceptions=False).stdout)

    verdict = Verdict(cause="", culprits=[], confidence=None, evidence=[], fix="", trials=[TrialCount("", 1, 1)])
    Store(store).save(incident(python_stack=[Frame("")], threads=[Thread()], verdict=verdict))
    (shown,) = printed("show")
    scan = printed("scan", f"{__name__}:one_unreadable", "--workers", 1)
    check = printed("check", "tests.quality.silent_faults:sampler_with_a_fixed_seed")
    saved = ROOT / "tests" / "samples" / "profile-v1.json"
    profile = json.loads(read_profile(saved).encode())
    (tmp_path / "other.json").write_text(json.dumps(profile | {"system": {**profile["system"], "kernel": "other"}}))
    comparison = printed("compare", "--bad", saved, "--good", tmp_path / "other.json")
    found = {
        "incident": shown,
        "frame": shown["python_stack"][0],
        "thread": shown["threads"][0],
        "verdict": shown["verdict"],
        "trial": shown["verdict"]["trials"][0],
        "scan": scan,
        "scan's finding": scan["findings"][0],
        "scan's warning": scan["warnings"][0],
        "check": check,
        "check's finding": check["findings"][0],
        "profile": profile,
        "profile's finding": profile["findings"][0],
        "profile's library": next(iter(profile["libraries"].values())),
        "comparison": comparison,
        "difference": comparison["differences"][0],
        "statistics": vars(rollcage.DataLoader([]).statistics()),
    }
    assert {name: set(fields) for name, fields in found.items()} == {
        name: set(text.split()) for name, text in FIELDS.items()
    }


def test_elsewhere_than_linux_the_loader_is_torchs_with_one_warning(monkeypatch):
    loader = rollcage.DataLoader(range(2))
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.warns(UserWarning, match="needs Linux") as warned:
        kinds = [type(iter(loader)).__module__ for _ in range(2)]
    assert (kinds, len(warned)) == (["torch.utils.data.dataloader"] * 2, 1)


@pytest.mark.processes
def test_the_demo_kills_torch_and_names_the_damaged_files(tmp_path, ordinary_interpreters):
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    demo = subprocess.run([sys.executable, ROOT / "examples" / "demo.py"], cwd=tmp_path, **merged)
    assert demo.returncode == 0, demo.stdout
    assert "The job ended with exit status 1." in demo.stdout
    assert sorted(re.findall(r"path='.*/(\d+)\.npy'", demo.stdout)) == ["0087", "0342", "0518"]
    assert re.findall(r"(\d+)\.npy", demo.stdout.partition("The damaged files:")[2]) == ["0342", "0518", "0087"]
    (shown,) = (block.text for block in blocks("README.md") if block.text.startswith("== from torch"))
    # Which message torch gives is a race: it may first fail to fetch a batch's memory from the dead worker's socket.
    usual = "RuntimeError: DataLoader worker (pid 1) is killed by signal: Segmentation fault."
    output = re.sub(
        r"(?m)^(RuntimeError: DataLoader worker \(pid\(s\)|ConnectionResetError|EOFError).*", usual, demo.stdout
    )
    # Whether that function was inlined depends on SciPy's build.
    assert missing_from(output, shown.replace("_thunk", "...")) is None, output


@pytest.mark.processes
def test_each_make_target_in_the_manual_runs_what_it_should():
    runs = {
        "demo": "python examples/demo.py",
        "test-fast": "-m 'smoke or not (processes or thorough)'",
        "test": "-m 'not thorough'",
        "test-all": "-m ''",
        "test-apart": "tests/libraries/test_litdata.py",
        "test-neighbors": "",  # What it does depends on whether micromamba is installed.
        "lint": "mypy",
        "quality": "-m tests.quality.suite",
        "simulation": "-m tests.simulation",
        "soak": "-m tests.soak",
        "equivalence": "-m tests.equivalence",
        "benchmark": "benchmarks/throughput.py",
        "picture": "benchmarks/picture.py docs/report.png",
    }
    named = {target for page in PAGES for target in re.findall(r"(?:^|`)make ([a-z-]+)(?:[ `]|$)", text_of(page), re.M)}
    assert named == runs.keys()
    for target, command in runs.items():
        assert command in subprocess.check_output(
            ["make", "--dry-run", target], cwd=ROOT, text=True, env={"PATH": os.defpath}
        )
