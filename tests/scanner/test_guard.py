"""`scan --guard`, and through it the guard-page allocator."""

import ctypes
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import rollcage
import rollcage.scanner.local
from rollcage.capture import guard_pages
from rollcage.records import scan as records
from rollcage.scanner.plan import plan_for
from tests.marks import thorough
from tests.quality.cases import Calls, Divided
from tests.scanner.real_libraries import PIPELINES
from tests.support import run_rollcage, stored

pytestmark = pytest.mark.processes
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def heap(tmp_path_factory):
    library = tmp_path_factory.mktemp("heap") / "libheap.so"
    source = ROOT / "tests" / "native" / "heap.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-w", "-fno-builtin", "-pthread", "-o", library, source], check=True)
    return str(library)


@pytest.fixture(autouse=True)
def no_snapshots(monkeypatch):
    make_scan = rollcage.scanner.local.LocalScan
    monkeypatch.setattr(
        "rollcage.scanner.local.LocalScan", lambda plan, workers: make_scan(plan, workers, list(range(1, 65)))
    )


def call(index, library, function, damaged):
    getattr(ctypes.CDLL(library), function)(index, index in damaged)


def using(library, function, damaged=(), size=40):
    return Calls(call, library, function, damaged, size=size)


def unsteady(result):
    return [warning for warning in result.warnings if warning["kind"] == "unsteady"]


@pytest.mark.parametrize(
    ("function", "kind", "deed"),
    [
        ("far_too_much", "overrun", "wrote past the end of a block in libheap.so"),
        ("one_byte_too_many", "overrun", "wrote past the end of a block in libheap.so"),
        ("past_an_aligned_block", "overrun", "wrote past the end of a block in libheap.so"),
        ("past_a_shrunk_block", "overrun", "wrote past the end of a block in libheap.so"),
        ("past_a_block_that_is_kept", "overrun", "wrote past the end of a block in libheap.so"),
        ("past_a_block_of_the_first_sample", "overrun", "wrote past the end of a block in libheap.so"),
        ("on_another_thread", "overrun", "wrote past the end of a block in libheap.so"),
        ("before_the_start", "overrun", "wrote before the start of a block"),
        ("after_free", "use-after-free", "used a freed block in libheap.so"),
        ("after_realloc", "use-after-free", "used a freed block in libheap.so"),
        ("frees_the_middle", "crash", "crashed (SIGABRT) in libheap.so"),
        ("freed_twice", "use-after-free", "freed a freed block in libheap.so"),
    ],
)
def test_exactly_the_samples_that_misuse_the_heap_are_listed(heap, function, kind, deed):
    result = rollcage.scan(using(heap, function, [23]), workers=1, guard=True)
    assert (result.bad_samples, result.scanned, unsteady(result)) == ([23], 40, [])
    (finding,) = result.findings
    assert finding["kind"] == kind and finding["cause"].partition(", from")[0] == deed


@pytest.mark.thorough
def test_a_process_at_its_limit_of_mappings_goes_on_and_is_still_checked(heap):
    result = rollcage.scan(using(heap, "among_many_blocks", [5], size=8), workers=1, guard=True)
    assert [(finding["key"], finding["kind"]) for finding in result.findings] == [(5, "overrun")]


def overruns_a_small_buffer(index, library, make):
    buffer, size = make(), 100 + (index == 23)
    address = buffer.data_ptr() if torch.is_tensor(buffer) else np.frombuffer(buffer, np.uint8).ctypes.data
    ctypes.CDLL(library).fill(ctypes.c_void_p(address), size)


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.empty(100, np.uint8),
        lambda: ctypes.create_string_buffer(100),
        lambda: torch.empty(100, dtype=torch.uint8),
    ],
    ids=["numpy", "python", "torch"],
)
def test_the_caches_of_small_blocks_hide_no_overrun(heap, make, store):
    for _ in range(10):  # This fills the caches with blocks from before the fork.
        make()
    result = rollcage.scan(Calls(overruns_a_small_buffer, heap, make, size=40), workers=1, guard=True)
    assert result.bad_samples == [23]
    (incident,) = stored(store)
    assert (incident.library, incident.library_function) == (heap, "fill")
    assert incident.python_stack[-1].function == "overruns_a_small_buffer"


def test_an_overrun_in_collate_fn_is_traced_to_its_sample(heap):
    def collate(samples):
        call(0, heap, "one_byte_too_many", [0] if 23 in samples else [])

    result = rollcage.scan(DataLoader(range(40), 8, collate_fn=collate), workers=1, guard=True)
    assert [(finding["key"], finding["kind"]) for finding in result.findings] == [(23, "overrun")]


def test_a_stream_is_scanned_up_to_its_overrun(heap):
    result = rollcage.scan(Divided(using(heap, "far_too_much", [23])), guard=True)
    assert [(finding["key"], finding["kind"]) for finding in result.findings] == [(23, "overrun")]


@pytest.mark.thorough
def test_spawned_workers_have_guard_pages_too(heap):
    result = rollcage.scan(using(heap, "one_byte_too_many", [23]), workers=1, guard=True, start_method="spawn")
    assert result.bad_samples == [23]


@pytest.mark.parametrize(
    "function", ["reads_past_the_end", "keeps_every_promise_of_malloc", "forks_while_threads_allocate"]
)
def test_correct_code_raises_no_alarm(heap, function):
    result = rollcage.scan(using(heap, function, size=24), workers=1, guard=True)
    assert (result.findings, result.scanned, unsteady(result)) == ([], 24, [])


def test_blocks_from_before_the_fork_can_be_resized_and_freed_through_libc_itself(heap):
    libc, library = ctypes.CDLL("libc.so.6"), ctypes.CDLL(heap)
    library.make_block.restype = libc.realloc.restype = ctypes.c_void_p
    libc.realloc.argtypes, libc.free.argtypes = [ctypes.c_void_p, ctypes.c_size_t], [ctypes.c_void_p]
    sizes = [1, 24, 25, 5000, 40 << 20]
    old = [library.make_block(size) for size in sizes]

    def resize(index):
        old[index] = libc.realloc(old[index], sizes[index] + 100)
        assert ctypes.string_at(old[index], sizes[index]) == b"\7" * sizes[index]
        libc.free(library.make_block(100))

    result = rollcage.scan(Calls(resize, size=5), workers=1, guard=True)
    assert (result.findings, result.scanned, unsteady(result)) == ([], 5, [])
    for block in old:
        libc.free(block)


@pytest.mark.parametrize("size", [15, thorough(120)])
def test_real_libraries_raise_no_alarm(size, tmp_path):
    for name in ("av", "cv2", "h5py", "PIL", "scipy", "soundfile"):
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"needs {name}")
    command = [sys.executable, "-m", "tests.scanner.real_libraries", tmp_path, str(size)]
    results = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    assert results == {name: {"scanned": size, "alarms": []} for name in PIPELINES}


def test_a_library_that_overruns_on_every_sample_is_named_and_no_sample_is(heap):
    with pytest.raises(RuntimeError, match=r"(?s)fill\(\) in libheap.so wrote past the end.*whatever the sample"):
        rollcage.scan(using(heap, "one_byte_too_many", range(40)), workers=1, guard=True)


def test_a_plain_scans_progress_does_not_satisfy_a_guarded_one(heap, store):
    dataset = using(heap, "one_byte_too_many", [3])
    assert rollcage.scan(dataset, workers=1).bad_samples == []
    path = store / records.FOLDER / f"{plan_for(dataset, None, 'auto', None).identity()}.json"
    unfinished = json.loads(path.read_text()) | {"done": [[0, 30]]}
    del unfinished["guard"]  # Earlier releases did not write it.
    path.write_text(json.dumps(unfinished))
    result = rollcage.scan(dataset, workers=1, guard=True)
    assert result.bad_samples == [3] and "scanned 40 with guard pages" in str(result)
    assert records.load(path).missing() == [range(30, 40)]


def test_why_explains_what_a_guarded_scan_has_found(heap):
    dataset = using(heap, "one_byte_too_many", [23])
    rollcage.scan(dataset, workers=1, guard=True)
    verdict = rollcage.why(dataset)
    assert (verdict.cause, verdict.culprits, verdict.library) == ("delayed-corruption", [23], heap)
    assert verdict.stack[0] == "libheap.so  fill" and "crash came later" not in verdict.summary


def test_without_the_allocator_the_scan_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setattr(guard_pages, "_PATH", str(tmp_path / "never-built.so"))
    with pytest.raises(RuntimeError, match=r"installed without a C compiler.*Install gcc"):
        rollcage.scan(range(4), guard=True)


def test_beside_another_allocator_the_command_refuses_and_says_why(monkeypatch, tmp_path):
    subprocess.run(["gcc", "-shared", "-o", tmp_path / "libjemalloc.so.2", "-xc", "/dev/null"], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(tmp_path / "libjemalloc.so.2"))
    done = run_rollcage("scan", "no_such.py:dataset", "--guard")
    assert done.returncode == 2 and "cannot watch the allocator in LD_PRELOAD" in done.stderr
