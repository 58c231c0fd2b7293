"""The manual against the code: its links resolve, its reference is whole, and it quotes torch correctly."""

import dataclasses
import mmap
import multiprocessing.reduction
import os
import re
import signal
from pathlib import Path

import pytest
import torch

import rollcage
from rollcage.capture import resources
from rollcage.diagnose import causes
from rollcage.loader.resume import state_format
from rollcage.machine import facts
from rollcage.records import incident, profile, quarantine, replay, scan
from tests.manual.pages import PAGES, ROOT, prose_of, text_of
from tests.test_project import COMMANDS, FIELDS, MODULES, SIGNATURES

SECTIONS_OF_FIELDS = {
    "docs/formats.md#incidents": ["incident", "frame", "thread"],
    "docs/formats.md#profiles": ["profile", "profile's finding", "profile's library"],
    "docs/why.md#the-verdict": ["verdict", "trial"],
    "docs/scan.md#the-result": ["scan", "scan's finding", "scan's warning"],
    "docs/check.md#the-result": ["check", "check's finding"],
    "docs/commands.md#rollcage-compare": ["comparison", "difference"],
    "docs/api.md#dataloader": ["statistics"],
}


def sections(page):
    """By their anchors, as GitHub makes them."""
    _, *parts = re.split(r"(?m)^#+ (.*)\n", prose_of(page))
    anchors = (re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in parts[::2])
    return dict(zip(anchors, parts[1::2], strict=True))


def section(place):
    page, anchor = place.split("#")
    return sections(page)[anchor]


def code_words(text):
    return {word for span in re.findall(r"`([^`]+)`", text) for word in re.findall(r"[\w-]+", span)}


def links(page):
    for target in re.findall(r"\]\(([^)]+)\)", prose_of(page)):
        if not target.startswith("https://"):
            file, _, anchor = target.partition("#")
            yield os.path.normpath(Path(page).parent / file) if file else page, anchor


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    assert [file for file, _ in links(page) if not (ROOT / file).is_file()] == []
    assert [(file, anchor) for file, anchor in links(page) if anchor and anchor not in sections(file)] == []


def test_the_readme_links_every_page_and_the_source_names_only_those():
    assert {file for file, _ in links("README.md")} >= set(PAGES) - {"README.md"}
    assert {name for path in MODULES for name in re.findall(r"docs/\w+\.md", path.read_text())} <= set(PAGES)


def test_every_public_name_and_argument_is_documented():
    wanted = {
        word for name, signature in SIGNATURES.items() for word in re.findall(r"(?<![=\w'.])\w+", name + signature)
    }
    wanted |= {*dir(rollcage), *(name.rpartition(".")[2] for name in SIGNATURES), "bad_samples"}
    headings = set(re.findall(r"(?m)^## (\w+)$", text_of("docs/api.md")))
    assert wanted - code_words(prose_of("docs/api.md")) - headings == {"__init__"}


def test_every_field_of_policy_is_documented_with_its_default():
    rows = re.findall(r"(?m)^\| `(\w+)` \| `(.*?)` \|", section("docs/api.md#policy"))
    assert dict(rows) == {one.name: repr(one.default).replace("'", '"') for one in dataclasses.fields(rollcage.Policy)}


@pytest.mark.parametrize("command", COMMANDS)
def test_the_documented_flags_are_the_real_ones(command):
    first_cells = "".join(re.findall(r"(?m)^\| (.*?) \|", section(f"docs/commands.md#rollcage-{command}")))
    assert set(re.findall(r"--[\w-]+", first_cells)) == set(re.findall(r"--[\w-]+", COMMANDS[command]))


def test_every_field_of_the_json_is_documented():
    assert sorted(name for names in SECTIONS_OF_FIELDS.values() for name in names) == sorted(FIELDS)
    for place, names in SECTIONS_OF_FIELDS.items():
        assert {field for name in names for field in FIELDS[name].split()} - code_words(section(place)) == set(), place
    assert set(scan.Scan.__struct_fields__) <= code_words(section("docs/formats.md#scan-progress"))


def test_the_variables_that_a_report_gives_away_are_listed():
    assert set(resources.ALLOWED_VARIABLES) <= code_words(section("docs/incidents.md#what-a-report-holds"))
    assert set(facts.VARIABLES) <= code_words(section("docs/formats.md#profiles"))


def test_every_variable_cause_and_format_version_is_documented():
    variables = {name for path in MODULES for name in re.findall(r"ROLLCAGE_[A-Z]+", path.read_text())}
    assert variables == set(re.findall(r"ROLLCAGE_[A-Z]+", section("docs/commands.md#environment-variables")))
    latest_first = {cause.NAME: 0 for cause in reversed(causes.in_order())}  # A cause may have several modules.
    assert list(sections("docs/causes.md"))[1:] == [*reversed(latest_first), "unknown"]
    versions = [str(module.FORMAT_VERSION) for module in (incident, replay, quarantine, state_format, scan, profile)]
    assert re.findall(r"\| (\d+) \|", section("docs/formats.md#file-formats")) == versions


@pytest.mark.skipif(f"torch=={torch.__version__.partition('+')[0]}" not in text_of("constraints.txt"), reason="wording")
def test_the_error_messages_are_quoted_as_they_are_printed():
    home, page = Path(torch.__file__).parent, prose_of("docs/errors.md")
    modules = ["utils/data/dataloader", "utils/data/_utils/collate", "cuda/__init__", "multiprocessing/spawn"]
    modules += ["distributed/elastic/multiprocessing/errors/__init__"]
    sources = [*(home / f"{name}.py" for name in modules), Path(multiprocessing.reduction.__file__)]
    joined = re.sub(r'"\s+f?"', "", "".join(path.read_text() for path in sources))
    libc = re.search(r"/\S+/libc\.so\.6", Path("/proc/self/maps").read_text())[0]

    def is_printed(words):
        for library in (libc, home / "lib/libtorch_python.so", home / "lib/libtorch_cpu.so"):
            with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                if words in joined or data.find(words.encode()) >= 0:
                    return True
        return False

    messages = re.findall(r"(?m)^> (.*)", page) + re.findall(r"(?m)^### ((?:DataLoader|Pin|Cannot) .*)", page)
    filled_in = "|".join(
        [r"/torch_N|\bN(?=\b|ms)|\(?SIGSEGV\)?", *map(signal.strsignal, range(1, 16)), *map(os.strerror, (12, 28))]
    )
    parts = {part.strip(" .:") for message in messages for part in re.split(filled_in, message)}
    assert len(messages) > 25
    # NCCL is not in a build for the CPU.
    assert {part for part in parts if not is_printed(part)} <= {"Watchdog caught collective operation timeout"}
