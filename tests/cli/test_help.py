"""The help, and what reaches a terminal."""

import importlib.metadata
import os
import pty
import re
import shlex
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from rollcage.cli import main
from rollcage.records.store import Store
from tests.manual.pages import ROOT
from tests.records.test_store import incident
from tests.support import ROLLCAGE, run_rollcage

COMMANDS = main.list_commands(click.Context(main))


def help_of(*words):
    return CliRunner().invoke(main, [*words, "--help"], prog_name="rollcage").output


@pytest.mark.processes
def test_the_version_is_the_packages():
    assert run_rollcage("--version").stdout == f"rollcage, version {importlib.metadata.version('rollcage')}\n"


def test_each_command_is_summed_up_in_one_whole_sentence():
    rows = help_of().partition("Commands:\n")[2].partition("\n\n")[0].splitlines()
    assert [re.fullmatch(r"  (\w+) +[A-Z][^.]+\.", row)[1] for row in rows] == COMMANDS


@pytest.mark.parametrize("words", [[], *([name] for name in COMMANDS)], ids=str)
def test_each_help_has_examples_that_parse(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.csv").touch()
    examples = [shlex.split(line) for line in re.findall(r"^  rollcage ([^>\n]*)", help_of(*words), re.MULTILINE)]
    assert any(example[: len(words)] == words for example in examples)
    for name, *arguments in examples:
        main.get_command(click.Context(main), name).make_context(name, arguments)


def test_a_mistyped_command_is_refused():
    assert "No such command 'shw'" in CliRunner().invoke(main, ["shw"]).output


@pytest.mark.processes
def test_no_help_imports_anything_heavy():
    code = f"""if True:
        import sys, rollcage.cli
        def loaded_after(*words):
            rollcage.cli.main([*words, "--help"], standalone_mode=False)
            return {{name.partition(".")[0] for name in sys.modules}}
        assert "msgspec" not in loaded_after()
        for name in {COMMANDS}:
            assert not loaded_after(name) & {{"torch", "numpy", "jinja2", "psutil", "cloudpickle", "pystack"}}, name
            assert "rich" not in sys.modules, name
        rollcage.Policy(), rollcage.incidents()
        assert "torch" not in sys.modules
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def on_a_terminal(*words, **variables):
    ours, theirs = pty.openpty()
    variables = {**os.environ, "TERM": "xterm-256color", **variables}
    output = b""
    with open(ours, "rb", buffering=0) as screen:
        with subprocess.Popen([*ROLLCAGE, *words], stdin=theirs, stdout=theirs, stderr=theirs, env=variables):
            os.close(theirs)
            try:
                while data := screen.read(4096):
                    output += data
            except OSError:  # The last writer has gone.
                pass
        return output.decode()


@pytest.mark.processes
@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["--help"], "Commands:"),
        (["show", "--wrong"], "No such option"),
        (["show"], "1 incident"),
        (["run", "--", sys.executable, "-c", "import os; os.abort()"], "crashed (SIGABRT)"),
        pytest.param(["scan", "tests.datasets:Augmented"], "24/24", marks=pytest.mark.thorough),
        pytest.param(["doctor"], "fix", marks=pytest.mark.thorough),
    ],
)
def test_there_is_no_colour_under_no_color_or_in_a_pipe(words, says, store):
    Store(store).save(incident())
    shown, piped = on_a_terminal(*words, NO_COLOR="1"), run_rollcage(*words)
    assert says in shown
    assert not re.search(r"\x1b\[[\d;]*m", shown)
    assert "\x1b" not in piped.stdout + piped.stderr


def without_styles(shown):
    return re.sub(r"\x1b\[[\d;]*m", "", shown).replace("\r\n", "\n")


@pytest.mark.processes
@pytest.mark.parametrize("words", [["show"], ["show", "0"]], ids=" ".join)
def test_a_terminal_gets_the_same_text_as_a_pipe_but_in_colour(words, store):
    Store(store).save(incident())
    shown = on_a_terminal(*words, NO_COLOR="", COLUMNS="80")
    assert "\x1b[1;31m" in shown
    assert without_styles(shown) == run_rollcage(*words, env={**os.environ, "COLUMNS": "80", "FORCE_COLOR": "1"}).stdout


CRASHING_JOB = """if True:
    import sys
    {first}
    from tests.datasets import Augmented
    assert len(list(DataLoader(Augmented(8, bad=[3]), 4, shuffle=True, num_workers=1))) == 2
    import rollcage
    assert [incident.kind for incident in rollcage.incidents()] == ["crash"]
    assert "rich" not in sys.modules
"""


@pytest.mark.processes
@pytest.mark.parametrize(
    ("launcher", "first"),
    [([*ROLLCAGE, "run", "--"], "from torch.utils.data import DataLoader"), ([], "from rollcage import DataLoader")],
    ids=["under run", "imported"],
)
def test_a_training_process_never_imports_rich(launcher, first):
    command = [*launcher, sys.executable, "-c", CRASHING_JOB.format(first=first)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
