import os
import signal
import subprocess

import pytest

from rollcage.dataset import pickling
from rollcage.worker import new_interpreter

OVERRUN = """#include <stdlib.h>
int main(void) { volatile char *block = malloc(13); block[13] ^= 0x55; free((void *)block); }"""


@pytest.mark.processes
def test_the_heap_checks_see_one_byte_too_many_though_the_job_has_turned_them_off(tmp_path, monkeypatch):
    subprocess.run(["gcc", "-w", "-x", "c", "-o", tmp_path / "overrun", "-"], input=OVERRUN, text=True, check=True)
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.check=0")
    assert subprocess.run(tmp_path / "overrun").returncode == 0
    checked = subprocess.run(tmp_path / "overrun", env=os.environ | new_interpreter._heap_checks(), cwd=tmp_path)
    assert checked.returncode == -signal.SIGABRT


def test_the_heap_checks_take_the_place_of_another_allocator_and_of_nothing_else(monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", "/usr/lib/libtcmalloc.so.4:/opt/libjemalloc/libiomp5.so libjemalloc.so.2")
    preloaded = new_interpreter._heap_checks()["LD_PRELOAD"].split()
    assert [path for path in preloaded if "malloc_debug" not in path] == ["/opt/libjemalloc/libiomp5.so"]


@pytest.mark.parametrize("runtime", ["/usr/lib/libasan.so.8", "libclang_rt.asan-x86_64.so"])
def test_a_sanitiser_prevents_the_heap_checks_and_is_not_a_failure_under_them(runtime, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", runtime)
    with pytest.raises(pickling.NotPortable, match="sanitiser"):
        new_interpreter._heap_checks()
