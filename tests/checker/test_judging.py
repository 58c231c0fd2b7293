"""The decisions of the experiments, from made-up measurements."""

import random

import pytest

from rollcage.checker.growth import Reading
from rollcage.checker.kinds.duplicated_stream import Reader, same_records
from rollcage.checker.kinds.growing_memory import leak_in
from rollcage.records.check import CheckResult, Finding

MIB = 1 << 20


@pytest.mark.parametrize(
    ("size", "slope"),
    [
        pytest.param(lambda samples: samples * MIB, MIB, id="steady"),
        pytest.param(lambda samples: min(samples, 800) * MIB, 0, id="a cache that fills late"),
        pytest.param(lambda samples: (samples > 900) * 500 * MIB, 0, id="one late step"),
        pytest.param(lambda samples: samples * 100, 0, id="too little to tell"),
    ],
)
def test_only_growth_that_goes_on_to_the_end_is_a_leak(size, slope):
    assert leak_in([Reading(samples, size(samples), 0) for samples in range(0, 1001, 10)]) == slope


def reader(draw, ended=True):
    return Reader(*([(key,) for key in draw()] for _ in range(2)), ended)


chance = random.Random(0)


@pytest.mark.parametrize(
    ("draw", "ended", "is_duplicate"),
    [
        pytest.param(lambda: range(100), False, True, id="in order"),
        pytest.param(lambda: chance.sample(range(100), 100), True, True, id="shuffled"),
        pytest.param(lambda: [0] * 100, False, False, id="constant"),
        pytest.param(lambda: [key % 10 for key in range(100)], False, False, id="few values"),
        pytest.param(lambda: chance.choices(range(100), k=100), True, False, id="with replacement"),
        pytest.param(lambda: chance.sample(range(200), 100), True, False, id="random halves"),
    ],
)
def test_equal_records_count_only_where_chance_does_not_explain_them(draw, ended, is_duplicate):
    assert bool(same_records(reader(draw, ended), reader(draw, ended))) is is_duplicate


def test_a_users_text_stays_text_in_the_report():
    finding = Finding(kind="shared-file-offset", message="a\x1b[2Jb", evidence=["c\nd"], fix="")
    report = str(CheckResult(dataset="\x07", findings=[finding], untested=[]))
    assert "a\\x1b[2Jb" in report and "c\\nd" in report and "\\x07: 1 finding." in report
