import contextlib
import gc
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import subprocess
import tempfile
import threading
from pathlib import Path

import psutil
import pytest

from rollcage.loader import monitor
from rollcage.loader.record import LoaderRecord
from rollcage.records import log
from rollcage.worker.status_page import MOST_KNOWN
from tests.support import ISOLATED, eventually

pytest_plugins = ["tests.process_guard"]

ROOT = Path(__file__).parents[1]


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("last") is not None)


@pytest.fixture(scope="session", autouse=True)
def environment():
    # A shell's background job, or one under nohup, starts with these ignored, and so would every process of a test.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests" / "site")])


@pytest.fixture
def ordinary_interpreters(monkeypatch):
    """Start this test's interpreters without tests/site/sitecustomize.py, so that they end as a user's do."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.fixture(scope="session")
def helpers_of_multiprocessing():
    """Start the fork server and the resource tracker. They last until pytest ends, so they precede any leak check."""
    multiprocessing.set_forkserver_preload(["rollcage.supervisor.spawn_launcher", "tests.datasets"])
    multiprocessing.resource_tracker.ensure_running()
    multiprocessing.forkserver.ensure_running()
    multiprocessing.Value("i")  # The first opens the shared heap's file.


def holdings():
    descriptors = set()
    for number in os.listdir("/proc/self/fd"):
        if os.path.lexists(path := f"/proc/self/fd/{number}"):
            descriptors.add(os.readlink(path))
    return {
        *(f"process {child.pid}" for child in psutil.Process().children(recursive=True)),
        *(f"descriptor {target}" for target in descriptors),
        *(f"mapping {line}" for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:rollcage" in line),
        *(f"thread {thread.name} {thread.ident}" for thread in threading.enumerate() if "rollcage" in thread.name),
    }


@contextlib.contextmanager
def leak_check():
    # Freezing keeps the collection after the test quick, whatever libraries earlier tests have imported.
    gc.collect()
    gc.freeze()
    before = holdings()
    yield

    def leaks():
        gc.collect()
        multiprocessing.active_children()  # Reaps the workers that torch's own loader had to terminate.
        return holdings() - before

    assert eventually(lambda: not leaks(), 10), leaks()


@pytest.fixture(autouse=True)
def store(request, tmp_path, monkeypatch):
    """Give each test its own incidents. One marked `processes` must leave no process, descriptor, mapping or thread."""
    if starts_processes := request.node.get_closest_marker("processes"):
        request.getfixturevalue("helpers_of_multiprocessing")
    monkeypatch.setenv("ROLLCAGE_DIR", str(tmp_path / "store"))
    log.forget()
    monitor.forget()
    with leak_check() if starts_processes else contextlib.nullcontext():
        yield tmp_path / "store"
        log.forget()


@pytest.fixture
def no_pauses(monkeypatch):
    """For tests that use up every retry, and are not about the waits between them."""
    monkeypatch.setattr("rollcage.recovery.retries.TASK_PAUSES", ())


@pytest.fixture
def quick_stock_shutdown(monkeypatch):
    """Shorten the 5 s that torch's loader waits for each worker when the garbage collector closes its iterator."""
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.2)


@pytest.fixture
def no_snapshots(monkeypatch):
    """Reading the locals of a fork of pytest takes seconds, so these loaders start with their quota used up."""
    used_up = list(range(1, MOST_KNOWN + 1))
    for module in ("dataloader", "why"):
        monkeypatch.setattr(
            f"rollcage.loader.{module}.LoaderRecord", lambda line: LoaderRecord(line, snapshotted=used_up)
        )


@pytest.fixture(scope="session")
def native(tmp_path_factory):
    """A folder with libcrashes.so and the no_ptrace launcher."""
    folder, sources = tmp_path_factory.mktemp("native"), Path(__file__).with_name("native")
    library = ["-shared", "-fPIC", "-g", "-O0", "-w", "-fno-stack-protector", "-o", folder / "libcrashes.so"]
    subprocess.run(["g++", *library, sources / "crashes.cpp", "-pthread"], check=True)
    subprocess.run(["gcc", "-o", folder / "no_ptrace", sources / "no_ptrace.c"], check=True)
    return folder


@pytest.fixture
def isolated(tmp_path):
    """Options for a subprocess that must stay on loopback."""
    # Without a cluster file in HOME, Ray asks cloud metadata services where it is.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    with tempfile.TemporaryDirectory(prefix="ray") as short:  # For the paths of its sockets.
        variables = {"HOME": str(tmp_path), "RAY_TMPDIR": short, "RAY_USAGE_STATS_ENABLED": "0"}
        variables |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
        variables["RAY_worker_niceness"] = "0"  # At Ray's default of 15, other tests leave its workers almost no CPU.
        yield {
            "prefix": ISOLATED,
            "cwd": tmp_path,
            "env": {**os.environ, **variables},
        }
