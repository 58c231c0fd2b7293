"""What an incident stores as prose reads back as the values that it was written from."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollcage.records.descriptions import (
    NOT_MAPPED,
    NULL_POINTER,
    STACK_OVERFLOW,
    FaultRegion,
    LoaderDescription,
    Sender,
)
from tests.support import seeded

PATHS = st.text().map("/".__add__) | st.just("/a (rw-s), beyond its end: the file has 1 bytes/not mapped")
SIZES = st.integers(0, 1 << 62)
PERMISSIONS = st.sampled_from(["r--p", "rw-p", "rw-s", "r-xp", "---p"])


@seeded(200)
@given(
    st.builds(FaultRegion, PATHS, PERMISSIONS, SIZES, st.none() | SIZES)
    | st.builds(FaultRegion, st.sampled_from(["heap", "anonymous memory"]), PERMISSIONS, st.none(), st.none())
    | st.sampled_from([NOT_MAPPED, NULL_POINTER, STACK_OVERFLOW])
    | st.builds(Sender, st.text(), st.integers(1, 1 << 22))
    | st.builds(LoaderDescription, st.just("Clips of 1,000 samples"), st.text())
)
def test_each_description_reads_back(value):
    assert type(value).parse(value.text()) == value


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (
            "/d.bin at offset 8,192 (r--s), beyond its end: the file has 4,096 bytes",
            FaultRegion("/d.bin", "r--s", 8192, 4096),
        ),
        ("not mapped", NOT_MAPPED),
        ("earlyoom (pid 12)", Sender("earlyoom", 12)),
        ("a process outside this container", Sender("a process outside this container")),
        ("Clips of 32 samples, built at train.py:9", LoaderDescription("Clips of 32 samples", "train.py:9")),
    ],
)
def test_the_stored_wording_stays_as_it_is(text, value):
    assert (type(value).parse(text), value.text()) == (value, text)
