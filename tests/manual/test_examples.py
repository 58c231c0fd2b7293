"""Each page's examples are run in order, in a copy of project/, and what it shows is looked for in their output."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.manual.pages import PAGES, ROOT, blocks, commands, missing_from, parts
from tests.support import can_mount

pytestmark = pytest.mark.usefixtures("ordinary_interpreters")

TRAINED = "trained on 1200 clips"
CRASH = "rollcage run -- python train.py"


@dataclass(frozen=True)
class Setting:
    before: str = ""
    """Shell commands that bring about what the page takes for granted."""
    after: str = ""
    checks: dict[str, str] = field(default_factory=dict)
    """Python to run after the example that has these words."""
    prints: tuple[str, ...] = ()
    """What the examples must print, besides what the page shows."""
    network: bool = False
    times: int = 1


def framework(name, file="train.py"):
    program = f"from tests.programs.frameworks import {name} as job\nif __name__ == '__main__': job()"
    return f'echo "{program}" > {file}\n'


SETTINGS = {
    "README.md": Setting(
        after="! rollcage run -- python failing.py truncated\nbash watch.sh", prints=(f"{TRAINED} ... {TRAINED}",)
    ),
    "docs/frameworks.md#Accelerate and the Hugging Face Trainer": Setting(
        framework("accelerate") + framework("trainer", "train_with_trainer.py"),
        prints=("DONE 32 ... 1 worker death ... DONE 32 ... 1 worker death",),
        network=True,
    ),
    "docs/api.md": Setting(),
    "docs/workers.md": Setting(prints=(TRAINED,)),
    "docs/capture.md": Setting(),
    "docs/check.md": Setting(),
    "docs/commands.md": Setting(prints=("Commands: ... rollcage, version",)),
    "docs/frameworks.md#Containers": Setting(after="ls incidents/incidents/*.json", prints=(TRAINED,)),
    "docs/doctor.md": Setting("rollcage doctor --json | tee node1.json > node2.json; ulimit -n 256"),
    "docs/errors.md": Setting(after="! rollcage run -- python failing.py grey", prints=(TRAINED,)),
    "docs/formats.md": Setting("rollcage scan train.py:dataset --out bad.csv || cat bad.csv"),
    "docs/gpu.md": Setting(checks={"pin_memory": "assert loader.statistics().batches == 19"}),
    "docs/hangs.md": Setting(prints=(TRAINED,)),
    "docs/incidents.md": Setting(
        CRASH,
        "grep 0412.mp4 report.html bad.csv\n"
        "rollcage run --skip-exceptions OSError --max-bad-samples 16 -- python failing.py features",
        prints=("report.html: ... bad.csv:",),
    ),
    "docs/frameworks.md#Jupyter": Setting(),
    "docs/frameworks.md#Lightning": Setting(
        framework("lightning"),
        checks={
            "on_save_checkpoint": "import resuming; resuming.on_two_ranks(on_save_checkpoint)",
            "on_load_checkpoint": "import resuming; resuming.with_another_loader(on_load_checkpoint)",
        },
        prints=("DONE 16",),
        network=True,
    ),
    "docs/memory.md": Setting(prints=("Clips of 1,200 samples: no findings",)),
    "docs/frameworks.md#Ray Train": Setting(
        framework("ray_train"),
        "ls shared/incidents/*-experiment_7-*.json",
        checks={"ray.init": "assert ray.get(ray.remote(lambda: len(list(loader))).remote()) == 24"},
        prints=("DONE 16",),
        network=True,
    ),
    "docs/resume.md": Setting(
        "printf '\\0\\0\\0\\0\\0' | tee clips/0412.mp4 > clips/0977.mp4",
        checks={"state_dict": "assert loader.statistics().batches == (18 if 'checkpoint' in dir() else 19)"},
        times=2,
    ),
    "docs/run.md": Setting(
        "FAILING_RANK=1 rollcage run -- torchrun --nproc-per-node 2 train.py || true",
        checks={"install": "assert sum(len(frames) for frames, _ in loader) == 1198"},
        network=True,
    ),
    "docs/scan.md": Setting(
        checks={"scan": "assert result.bad_samples == loader.bad_samples == [412, 977]"},
        prints=(f"in quarantine ... samples 412, 977 ... {TRAINED}",),
    ),
    "docs/streams.md": Setting(
        checks={"samples": "assert sum(len(frames) for frames, _ in loader) == 1198"},
        prints=("clips/0412.mp4",),
    ),
    "docs/frameworks.md#torchrun": Setting(prints=("trained on 600 clips ... trained on 600 clips",), network=True),
    "docs/waiting.md": Setting(
        "bash watch.sh",
        checks={"SummaryWriter": "assert b'/waiting_share' in next(pathlib.Path('runs').iterdir()).read_bytes()"},
    ),
    "docs/why.md": Setting(CRASH, checks={"why": "assert verdict.cause == 'bad-sample'"}),
}
QUICK = {"README.md", "docs/api.md", "docs/commands.md", "docs/gpu.md", "docs/resume.md"}

ELSEWHERE = {
    "python -m pip": "tests/test_package.py::test_each_way_to_install_in_the_manual_works_and_so_does_removing_it",
    "make ": "tests/test_project.py::test_each_make_target_in_the_manual_runs_what_it_should",
    "== from torch": "tests/test_project.py::test_the_demo_kills_torch_and_names_the_damaged_files",
}
"""Blocks that begin so, and the test that covers them."""


def own_blocks(page):
    return [block for block in blocks(page) if block.language != "diagram" and not block.text.startswith((*ELSEWHERE,))]


def test_no_example_goes_untested():
    assert {block.language for page in PAGES for block in blocks(page)} <= {"sh", "python", "diff", "text", "diagram"}
    assert {part for page in PAGES for part in parts(page) if own_blocks(part)} == SETTINGS.keys()
    assert all(blocks(page) == [block for part in parts(page) for block in blocks(part)] for page in PAGES)
    for test in ELSEWHERE.values():
        file, name = test.split("::")
        assert f"\ndef {name}(" in (ROOT / file).read_text()


def test_output_of_another_shape_is_noticed():
    shown = "worker 1 crashed on sample 385\n...\n  Details: rollcage show 9a337713"
    assert missing_from("worker 0 crashed on sample 7,\nsadly. Details: rollcage show 0badf00d", shown) is None
    assert missing_from("It redid 2 batches and 1 sample.", "It redid 1 batch and 3 samples.") is None
    assert missing_from("worker 0 hung on sample 7. Details: rollcage show 0badf00d", shown)
    assert missing_from("Details: rollcage show 0badf00d. worker 0 crashed on sample 7", shown)


@pytest.fixture
def project(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("project"), tmp_path / "project")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", "libcodec.so", "codec.c"], cwd=folder, check=True)
    (folder / "clips").mkdir()
    for number in range(1200):
        (folder / "clips" / f"{number:04}.mp4").write_bytes(bytes([number in (412, 977), 0, 1, 2, 255 * (number == 6)]))
    return folder


@pytest.mark.processes
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=[] if page in QUICK else [pytest.mark.thorough]) for page in SETTINGS]
)
def test_a_pages_examples_run_and_print_what_it_shows(page, project, isolated):
    setting, script = SETTINGS[page], ""
    if setting.network and not can_mount():
        pytest.skip("needs user namespaces")
    for block in own_blocks(page):
        if block.language != "text":
            script += commands(block, "".join(code for words, code in setting.checks.items() if words in block.text))
    assert all(code in script.replace("'\"'\"'", "'") for code in setting.checks.values())
    variables = {**isolated["env"], "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    del variables["ROLLCAGE_DIR"]
    shell = [
        *isolated["prefix"] * setting.network,
        "bash",
        "-ec",
        f"{setting.before}\n{script * setting.times}\n{setting.after}",
    ]
    done = subprocess.run(
        shell, cwd=project, env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert done.returncode == 0, done.stdout
    for shown in [*(block.text for block in own_blocks(page) if block.language == "text"), *setting.prints]:
        assert missing_from(done.stdout, shown) is None, done.stdout
