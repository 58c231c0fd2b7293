import pytest

from rollcage.records.failure import suggests_heap_damage
from rollcage.records.incident import Frame
from rollcage.records.messages import is_users


@pytest.mark.parametrize(
    ("stderr_tail", "damage"),
    [
        ("free(): invalid next size (fast)", True),
        ("Fatal glibc error: malloc assertion failure in sysmalloc: (old_top == initial_top (av))", True),
        ("Fatal glibc error: malloc.c:2599 (sysmalloc): assertion failed: (old_top == initial_top (av))", True),
        ("malloc_check_get_size: memory corruption", True),
        ("tcache_thread_shutdown(): unaligned tcache chunk detected", True),
        ("Fatal glibc error: rseq registration failed", False),
        ("python: xmalloc.c:12: grow: Assertion `size' failed.", False),
        ("Corrupt JPEG data: premature end of data segment", False),
    ],
)
def test_glibcs_messages_about_the_heap_are_told_from_others(stderr_tail, damage):
    assert suggests_heap_damage(stderr_tail) == damage


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("h5py/_selector.pyx", False),
        ("pyarrow/error.pxi", False),
        ("numpy/compiled_by_cython.py", False),
        ("scripts/train.py", True),
        ("train.py", True),
        ("/project/fast.pyx", True),
    ],
)
def test_a_librarys_cython_source_is_not_the_users_code(file, expected):
    assert is_users(Frame("read", file)) is expected
