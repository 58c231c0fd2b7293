"""Whole epochs of drawn failures, decided by the real rules against a world whose bad samples are known."""

from hypothesis import given
from hypothesis import strategies as st

from rollcage.recovery.batch_edit import BatchEdit
from rollcage.recovery.decisions import Action, Attempts
from rollcage.recovery.events import Died, Raised, Sending
from tests.recovery.situations import CRASH, ERROR, bad_samples, changed, decided, facts
from tests.support import seeded

SAMPLES = st.integers(0, 15)
ACCIDENTS = [
    changed(CRASH, position=0),
    changed(CRASH, position=None, stage="collate"),
    changed(CRASH, position=None, stage="init"),
    changed(CRASH, position=0, kind="killed", signal="SIGKILL"),
    changed(CRASH, position=0, kind="hang", signal=None),
    changed(ERROR, position=None, stage="collate"),
]


class World:
    def __init__(self, bad, accidents, policy):
        self.bad, self.accidents, self.policy = bad, iter(accidents), policy
        self.epoch, self.loaded, self.unexplained = bad_samples(), [], 0

    def fails(self, keys):
        return next((changed(self.bad[key], position=at) for at, key in enumerate(keys) if key in self.bad), None)

    def decide(self, event, edit, attempts):
        given = facts(
            event, edit=edit, attempts=attempts, bad_samples=self.epoch, loaded_batches=self.loaded, **self.policy
        )
        decision, _ = decided(given, self.fails)
        failure = getattr(event, "failure", None)
        self.epoch.apply(decision.bad_samples, failure, failure and failure.incident(), 0.0)
        return decision

    def run(self, keys):
        """Returns how the task ends, with its last edit and its attempts."""
        edit, attempts = BatchEdit.of(keys), Attempts()
        for _ in range(100):
            while edit.rows and (decision := self.decide(Sending(), edit, attempts)).action is not Action.SEND:
                if decision.action is Action.FAIL_TASK:
                    return "failed", edit, attempts
                edit = decision.edit
            if not edit.rows:
                return "dropped", edit, attempts
            if (failure := next(self.accidents, None) or self.fails(edit.loaded_keys)) is None:
                self.loaded = [edit.loaded_keys]
                return "done", edit, attempts
            decision = self.decide(Raised(failure) if failure.kind == "exception" else Died(failure), edit, attempts)
            edit, attempts = decision.edit, decision.attempts
            if decision.action in (Action.STOP, Action.PROPAGATE):
                return "failed", edit, attempts
        raise AssertionError("the task never ends")


@seeded(300)
@given(
    tasks=st.lists(st.lists(SAMPLES, min_size=1, max_size=4), min_size=1, max_size=6),
    bad=st.dictionaries(SAMPLES, st.sampled_from([CRASH, ERROR]), max_size=6),
    accidents=st.lists(st.none() | st.sampled_from(ACCIDENTS), max_size=12),
    mode=st.sampled_from(["replace", "skip", "raise"]),
    retries=st.integers(0, 5),
    budget=st.integers(0, 8),
)
def test_every_task_ends_within_its_retries_and_loses_only_bad_samples(tasks, bad, accidents, mode, retries, budget):
    world = World(bad, accidents, {"on_bad_sample": mode, "max_retries": retries, "max_bad_samples": budget})
    for keys in tasks:
        ending, edit, attempts = world.run(keys)
        assert attempts.count <= retries + (ending == "failed")
        assert {keys[position] for position in edit.bad} | world.epoch.of_loader.known.keys() <= bad.keys()
        if ending == "failed":
            break
        assert len(world.epoch.counted) <= budget and (mode != "raise" or not edit.bad)
        assert [row.key for row in edit.rows if not row.stand_in] == [key for key in keys if key not in bad]
        assert len(edit.rows) == len(keys) or mode == "skip"
