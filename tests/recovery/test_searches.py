import msgspec
import pytest

from rollcage.records.failure import Failure
from rollcage.records.incident import Deadlock, Evidence
from rollcage.records.policy import Policy
from rollcage.recovery.blame import BlameResult
from rollcage.recovery.searches import FailureGroup, Search, may_be_fork_hazard, search_for
from tests.recovery.situations import CRASH, verdict

UNKNOWN = verdict("unknown", confidence=None)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, Search.NONE),
        ({"investigate": "always"}, Search.RUN),
        ({"action": "raised"}, Search.RUN),
        ({"action": "raised", "investigate": "never"}, Search.NONE),
        ({"deaths": 3}, Search.RUN),
        ({"deaths": 3, "blamed": True}, Search.NONE),
        ({"crashes": 3}, Search.RUN),
        ({"crashes": 4}, Search.NONE),
        ({"deaths": 4, "found": verdict("flaky")}, Search.REUSE),
        ({"deaths": 4, "found": verdict("delayed-corruption", 1)}, Search.RUN),
        ({"deaths": 4, "found": verdict("bad-sample", 1), "blamed": True}, Search.REUSE),
        ({"deaths": 3, "found": UNKNOWN}, Search.RUN),
        ({"deaths": 3, "found": UNKNOWN, "earlier": [5]}, Search.REUSE),
        ({"deaths": 4, "found": UNKNOWN}, Search.REUSE),
    ],
)
def test_a_search_is_run_when_it_can_tell_something_new(given, expected):
    incident = msgspec.structs.replace(CRASH.incident(samples=[5]), action=given.get("action", "retried"))
    group = FailureGroup(deaths=given.get("deaths", 1), verdict=given.get("found"))
    earlier = [CRASH.incident(samples=given.get("earlier", [6]))]
    blamed, crashes = given.get("blamed", False), given.get("crashes", 1)
    assert search_for(given.get("investigate", "auto"), incident, blamed, group, earlier, crashes) is expected


BLAMED = BlameResult(text="", suspects=[3], culprit=0)
ALL_FAIL = BlameResult(text="", everything_fails=True)
DEADLOCK = {"deadlock": Deadlock(threads=1)}


@pytest.mark.parametrize(
    ("evidence", "blame", "given", "is_urgent"),
    [
        (DEADLOCK, None, {}, False),
        (DEADLOCK, None, {"deaths": 2}, True),
        (DEADLOCK, ALL_FAIL, {}, True),
        (DEADLOCK, BLAMED, {}, False),
        (DEADLOCK, BLAMED, {"threads": True}, True),
        (DEADLOCK | {"library": "libgomp.so"}, BLAMED, {}, True),
        ({"deadlock": Deadlock(threads=1, holder="thread 'a'")}, None, {}, True),
        ({}, ALL_FAIL, {}, False),
        ({}, BLAMED, {"start_method": "auto"}, True),
    ],
)
def test_which_deaths_of_a_fork_get_a_search_at_once(evidence, blame, given, is_urgent):
    incident = Failure(kind="hang", stage="fetch", evidence=Evidence(**evidence)).incident()
    policy, group = Policy(start_method=given.get("start_method")), FailureGroup(deaths=given.get("deaths", 1))
    assert may_be_fork_hazard(policy, incident, blame, group, given.get("threads", False)) is is_urgent
