"""The short soak. `make soak` is the long one."""

import pytest
from msgspec.structs import replace

from tests.marks import thorough
from tests.soak import one_round
from tests.soak.plan import ROUNDS

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("ordinary_interpreters")]

PLANS = {plan.name: plan for plan in ROUNDS}


@pytest.mark.parametrize("name", ["fork-map-stateful-threads", thorough("forkserver-stream-persistent")])
def test_under_chaos_the_batches_are_torchs_and_nothing_leaks(name):
    result = one_round.run(replace(PLANS[name], deaths=20, seed=7))
    assert result.problems == []
    assert sum(result.deaths.values()) >= 20
    assert result.batches >= 100
    assert all(result.landed[move] for move in ("at_random", "suspend_the_job"))
