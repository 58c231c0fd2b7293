"""Answers the questions of the rules in a world, as `SampleTrials` does with processes."""

from rollcage.records.exception_types import kind_of
from rollcage.records.failure import Failure
from rollcage.recovery.bad_samples import Status
from rollcage.recovery.blame import blame
from rollcage.recovery.outages import SURVEY_SECONDS
from rollcage.recovery.questions import Blame, Investigate, KeepTrying, Recheck, RenewTemplate, SampleName
from tests.simulation.world import Death

START_SECONDS = 0.03
SIGNALS = {"crash": "SIGSEGV", "killed": "SIGKILL"}


def failure_of(error, position=None, serial=None):
    if isinstance(error, Death):
        manner = {"kind": error.kind, "signal": SIGNALS.get(error.kind), "was_active": error.was_active}
    else:
        manner = {"kind": "exception", "exception": type(error).__name__, "exception_kind": kind_of(error)}
    return Failure(stage="fetch", position=position, serial=serial, **manner)


class Trials:
    def __init__(self, world):
        self.world = world

    def one(self, keys, side_by_side=1):
        self.world.now += START_SECONDS
        try:
            for key in keys:
                self.world.load(key, side_by_side)
        except (OSError, Death) as error:
            return failure_of(error)
        return None

    def run(self, batches):
        world, failures = self.world, []
        began = ended = world.now
        busy = sum(any(key in world.slow for key in keys) for keys in batches)
        for keys in batches:
            world.now = began
            failures.append(self.one(keys, max(1, busy)))
            ended = max(ended, world.now)
        world.now = ended
        return failures

    def survey(self, keys):
        left = SURVEY_SECONDS
        for key in keys:
            began = self.world.now = self.world.now - START_SECONDS
            failure = self.one([key])
            left -= self.world.now - began - START_SECONDS if failure is None else 0
            yield failure
            if left < 0:
                return

    def statuses(self, samples):
        return {sample.key: Status.of(sample, self.one([sample.key]), None) for sample in samples}

    def keeps_failing(self, question):
        for pause in question.pauses:
            self.world.now += pause
            if self.one([question.key]) is None:
                return False
        return True

    def answer(self, question, facts):
        match question:
            case Blame(request):
                return facts.with_answers(blame=(blame(request, self.run, self.survey), SampleName()))
            case Recheck(samples, optional):
                return facts.with_answers(statuses={**facts.answers.statuses, **self.statuses([*samples, *optional])})
            case KeepTrying():
                return facts.with_answers(keeps_failing=self.keeps_failing(question))
            case Investigate():
                return facts.with_answers(verdict=None)
            case RenewTemplate():
                return facts.with_answers(has_renewed_template=False)
        return facts.with_answers(draws=None)  # No world has a failure that depends on the random draws.
