"""Cells in a real kernel, driven as a notebook drives it. Its interrupt is a SIGINT to the whole process group."""

import ast
import contextlib
import os
import re
import tempfile
from typing import NamedTuple

import psutil
import pytest
from jupyter_client.manager import KernelManager

from tests.support import eventually, is_gone

pytestmark = [pytest.mark.processes, pytest.mark.filterwarnings("ignore::DeprecationWarning:jupyter_client")]
OTHER_START_METHODS = ["forkserver", pytest.param("spawn", marks=pytest.mark.thorough)]

DEFINITIONS = """
import ctypes, dataclasses, os, pathlib, tempfile
import torch, rollcage
from rollcage import DataLoader, Policy

@dataclasses.dataclass
class Batch:
    rows: list

def collate(rows):
    return Batch([row * FACTOR for row in rows])

class Rows(torch.utils.data.Dataset):
    '''Sample 5 meets the faults in turn, one each time that it is loaded, in whichever process.'''

    def __init__(self, *faults):
        self.faults, self.folder = faults, pathlib.Path(tempfile.mkdtemp(dir="."))

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 5 and (turn := len(os.listdir(self.folder))) < len(self.faults):
            (self.folder / str(turn)).touch()
            self.faults[turn]()
        return index

def crash():
    ctypes.string_at(8)  # the line at fault

def wait():
    pathlib.Path("gate").read_text()

def leave():
    os._exit(3)

def rows(loader):
    return [int(row) for batch in loader for row in batch]

FACTOR, ALWAYS = 10, [crash] * 50
"""


class Output(NamedTuple):
    text: str
    value: str | None
    error: str | None


class Notebook:
    def __init__(self, folder):
        self.gate = f"{folder}/gate"
        os.mkfifo(self.gate)
        self.manager = KernelManager(transport="ipc", ip=f"{folder}/kernel", connection_file=f"{folder}/kernel.json")
        variables = {"ROLLCAGE_DIR": f"{folder}/store", "IPYTHONDIR": f"{folder}/ipython", "TMPDIR": folder}
        self.manager.start_kernel(cwd=folder, env={**os.environ, **variables})
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel()

    def processes(self):
        return psutil.Process(self.manager.provisioner.pid).children(recursive=True)

    def run(self, cell, interrupt=False):
        """With `interrupt`, the stop button is pressed once some process has reached `wait()`."""
        request = self.client.execute(cell)
        if interrupt:
            with open(self.gate, "w"):
                self.manager.interrupt_kernel()
        text, value, error = "", None, None
        while True:
            message = self.client.get_iopub_msg(timeout=120)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            if kind == "stream":
                text += content["text"]
            elif kind == "execute_result":
                value = content["data"]["text/plain"]
            elif kind == "error":
                error = f"{content['ename']}: {content['evalue']}"
            elif kind == "status" and content["execution_state"] == "idle":
                self.client.get_shell_msg(timeout=120)
                return Output(text, value, error)

    def value(self, cell):
        output = self.run(cell)
        assert output.error is None
        return ast.literal_eval(output.value or "None")


@contextlib.contextmanager
def new_notebook():
    with tempfile.TemporaryDirectory() as short, contextlib.closing(Notebook(short)) as notebook:  # For its sockets.
        notebook.value(DEFINITIONS)
        yield notebook


@pytest.fixture(scope="module")
def kernel():
    with new_notebook() as notebook:
        # These stay for the kernel's life. With torch loaded in the server, a worker starts at once.
        notebook.value(
            "import multiprocessing.forkserver as f; f.set_forkserver_preload(['rollcage.supervisor.spawn_launcher'])"
        )
        notebook.value("import gc; f.ensure_running(); gc.freeze()")
        yield notebook


@pytest.fixture
def notebook(kernel):
    yield kernel
    # IPython keeps the last traceback, and with it the iterator.
    kernel.run("loader = batches = None; raise Exception")
    kernel.value("gc.collect()")


@pytest.mark.parametrize("method", ["fork", *OTHER_START_METHODS])
def test_what_a_cell_defines_works_and_its_crash_is_shown_in_the_cell(notebook, method):
    output = notebook.run(
        f"policy = Policy(on_bad_sample='skip', start_method={method!r})\n"
        "loader = DataLoader(Rows(*ALWAYS), 4, num_workers=1, collate_fn=collate, policy=policy)\n"
        "list(loader) == [Batch([0, 10, 20, 30]), Batch([40, 60, 70])]"
    )
    assert (output.value, output.error) == ("True", None)
    assert "rollcage: worker 0 crashed (SIGSEGV) on sample 5\n" in output.text
    assert re.search(r"In\[\d+\]:\d+ in crash   ctypes.string_at\(8\)  # the line at fault\n", output.text)


@pytest.mark.parametrize("method", ["fork", *OTHER_START_METHODS])
def test_a_cell_that_is_run_again_takes_effect_and_leaves_no_more_processes(notebook, method):
    counts = []
    for factor in (2, 3, 4):
        notebook.value(DEFINITIONS.replace("row * FACTOR", f"row * {factor}"))
        assert notebook.value(
            f"options = dict(persistent_workers=True, multiprocessing_context={method!r})\n"
            "loader = DataLoader(Rows(), 4, collate_fn=collate, num_workers=1, **options)\n"
            "next(iter(loader)).rows"
        ) == [0, factor, 2 * factor, 3 * factor]
        counts.append(len(notebook.processes()))
    notebook.value(DEFINITIONS)
    assert counts[-1] <= counts[0] + 1  # A slow cell has a spare template by now.


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("faults", ["wait", "leave, wait"], ids=["waiting", "recovering"])
def test_after_an_interrupt_in_next_the_cell_can_be_run_again(notebook, faults, persistent):
    notebook.value(f"loader = DataLoader(Rows({faults}), 2, num_workers=2, persistent_workers={persistent})")
    assert notebook.run("rows(loader)", interrupt=True).error == "KeyboardInterrupt: "
    assert notebook.value("rows(loader), loader.bad_samples") == (list(range(8)), [])


def test_an_iterator_whose_recovery_was_interrupted_says_what_to_do(notebook):
    notebook.value("batches = iter(DataLoader(Rows(leave, wait), 2, num_workers=2))")
    assert notebook.run("rows(batches)", interrupt=True).error == "KeyboardInterrupt: "
    assert notebook.run("rows(batches)").error.endswith("Call iter(loader) again.")


def test_persistent_workers_come_back_after_the_interrupt_of_another_cell(notebook):
    notebook.value("loader = DataLoader(Rows(), 2, num_workers=2, persistent_workers=True); rows(loader)")
    assert notebook.run("wait()", interrupt=True).error == "KeyboardInterrupt: "
    assert notebook.value("rows(loader)") == list(range(8))


@pytest.mark.parametrize("method", ["fork", *OTHER_START_METHODS])
def test_a_cells_dataset_can_be_scanned(notebook, method):
    notebook.value("loader = DataLoader(Rows(*[leave] * 50), 2, collate_fn=collate)")
    output = notebook.run(f"rollcage.scan(loader, workers=1, start_method={method!r})")
    assert output.error is None
    assert output.value.startswith("1 sample exited (status 3)") and "\n  sample 5\n" in output.value


def test_an_interrupted_scan_continues(notebook):
    cell = "rollcage.scan(dataset, workers=1).scanned"
    notebook.value("dataset = Rows(wait)")
    assert notebook.run(cell, interrupt=True).error == "KeyboardInterrupt: "
    assert notebook.value(cell) == 8


@pytest.mark.thorough
def test_why_explains_a_cells_bad_sample_and_writes_a_script(notebook):
    notebook.value("policy = Policy(investigate='never')")
    notebook.value("loader = DataLoader(Rows(*ALWAYS), 2, num_workers=1, collate_fn=collate, policy=policy)")
    assert notebook.run("list(loader)").error.startswith("WorkerError: worker 0 crashed (SIGSEGV) on sample 5")
    shown = notebook.run("rollcage.why(loader)").value
    assert re.search(r"(?ms)^cause bad-sample .*^fix .* In\[\d+\]:\d+ .*^rerun python ", shown), shown


@pytest.mark.thorough
def test_why_tries_a_cells_dataset_in_a_clean_interpreter(notebook):
    verdict = notebook.value(
        "import sys\n"
        "class OnlyInForks(Rows):\n"
        "    def __getitem__(self, index):\n"
        "        return crash() if 'ipykernel' in sys.modules else index\n"
        "verdict = rollcage.why(DataLoader(OnlyInForks(), 2, num_workers=1, collate_fn=collate))\n"
        "verdict.cause, verdict.fix_confirmed"
    )
    assert verdict == ("fork-hazard", True)


@pytest.mark.parametrize("abruptly", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_restart_in_the_middle_of_a_recovery_leaves_no_process(abruptly):
    with new_notebook() as notebook:
        notebook.value("kept = iter(DataLoader(Rows(), num_workers=1, policy=Policy(start_method='forkserver')))")
        notebook.client.execute("rows(DataLoader(Rows(leave, wait), 2, num_workers=2))")
        with open(notebook.gate, "w"):  # A trial stays in its sample.
            processes = notebook.processes()
            assert len(processes) >= 5
            notebook.manager.restart_kernel(now=abruptly)
            assert eventually(lambda: all(is_gone(process.pid) for process in processes))
