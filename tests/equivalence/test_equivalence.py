"""The short run. `make equivalence` is the long one."""

from collections import Counter
from multiprocessing import resource_sharer

import pytest
from hypothesis import given

from tests.equivalence.cases import cases
from tests.equivalence.comparison import compare
from tests.equivalence.data import MAPS, STREAMS
from tests.support import seeded

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("quick_stock_shutdown")]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kinds", [MAPS, STREAMS], ids=["map-style", "streams"])
def test_whatever_dies_and_whatever_the_loop_does_the_batches_are_torchs(kinds, no_snapshots, no_pauses):
    totals = Counter()

    @seeded(40)
    @given(cases(list(kinds), ["fork"]))
    def check(case):
        totals.update(compare(case))

    check()
    resource_sharer.stop()  # It starts when the loop sends a tensor, and would count as a leak.
    assert totals["deaths"] >= 20
    assert totals["resumes"] >= 1
