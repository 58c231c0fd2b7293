"""The short soak. `make soak` is the long one."""

import pytest
from msgspec.structs import replace

from tests.soak import one_round
from tests.soak.plan import ROUNDS

SHORT = ["fork-map-stateful-threads", "forkserver-stream-persistent"]


@pytest.mark.parametrize("plan", [one for one in ROUNDS if one.name in SHORT], ids=lambda plan: plan.name)
def test_under_chaos_the_batches_are_torchs_and_nothing_leaks(plan):
    result = one_round.run(replace(plan, deaths=20, seed=7))
    assert result.problems == []
    assert sum(result.deaths.values()) >= 20
    assert result.batches >= 100
    assert all(result.landed[move] for move in ("at_random", "suspend_the_job"))
