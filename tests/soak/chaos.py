"""What is done to the job. The seed fixes the order of moves and of signals; where each lands is up to timing."""

import contextlib
import itertools
import os
import random
import resource
import signal
import time
from collections import Counter

import psutil

from rollcage.capture.handler import CRASH_SIGNALS, REPORT_SIGNAL
from tests.soak import family, traps

_HARMLESS = {signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH}
_STOPPING = {signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
FATAL = sorted(map(int, signal.valid_signals() - _HARMLESS - _STOPPING))
_NEED_A_TRAP = {signal.SIGPIPE, signal.SIGXFSZ, REPORT_SIGNAL - 1}
"""Python ignores two, and the third makes it write its stacks. A trap gives them their default effect back."""
_SHARES = {
    "at_random": 5,
    "all_at_once": 1,
    "in_the_code": 3,
    "during_recovery": 2,
    "during_a_snapshot": 1,
    "at_a_boundary": 2,
    "after_scribbling": 4,
    "kill_the_template": 1,
    "suspend_the_job": 1,
    "fail_forks": 1,
    "fill_the_disk": 1,
}
MOVES = list(_SHARES)


class Chaos:
    def __init__(self, plan, job, folder, disk, forks_can_fail):
        """`job` is a `Watch`. `disk` is a small file system of the job's own, if there is one."""
        self.landed = Counter()
        self._plan, self._job, self._folder, self._disk = plan, job, folder, disk
        self._generator = generator = random.Random(plan.seed)
        self._wait_seconds = 20 if plan.method == "spawn" else 2
        impossible = ["fill_the_disk"] * (disk is None) + ["fail_forks"] * (not forks_can_fail)
        impossible += ["kill_the_template"] * (plan.method == "spawn")
        self.moves = ["all_at_once"] if plan.barrage else [move for move in MOVES if move not in impossible]
        # Each once before any comes again, so that a short round has them all.
        extra = [move for move in self.moves for _ in range(_SHARES[move] - 1)]
        self._moves = self._shuffled_rounds(self.moves, extra)
        # Two like deaths at one place would be the data's fault, by the rules. So no signal follows itself.
        self._signals = itertools.cycle(generator.sample([*FATAL, 0, -1, -255], len(FATAL) + 3))
        self._crashes = itertools.cycle(generator.sample(sorted(CRASH_SIGNALS), len(CRASH_SIGNALS)))
        self._scribbles = self._shuffled_rounds(traps.SCRIBBLES)

    def _shuffled_rounds(self, *groups):
        generator = random.Random(self._generator.random())
        while True:
            for group in groups:
                yield from generator.sample(group, len(group))

    def move(self):
        name = next(self._moves)
        self._move_generator = random.Random(self._generator.random())  # How much a move draws depends on timing.
        self.landed[name] += bool(getattr(self, name)())
        self._job.await_batches(8 if self._plan.barrage else self._move_generator.randint(1, 12))

    def _find(self, role, seconds=None, apart_from=()):
        deadline = time.monotonic() + (seconds or self._wait_seconds)
        while time.monotonic() < deadline and self._job.is_running():
            if found := [process for process in family.in_role(self._job.pid, role) if process not in apart_from]:
                return self._move_generator.choice(found)
            time.sleep(0.002)
        return None

    def _outside_signal(self):
        return next(number for number in self._signals if number > 0 and number not in _NEED_A_TRAP)

    def _send_signal(self, process, number=None):
        return process is not None and family.send(process, number or self._outside_signal())

    def _spring(self, place, **trap):
        path = traps.lay(self._folder, place, seed=self._move_generator.random(), **trap)
        deadline = time.monotonic() + self._wait_seconds
        while path.exists() and time.monotonic() < deadline:
            time.sleep(0.005)
        return traps.claim(self._folder, place) is None

    def at_random(self):
        time.sleep(self._move_generator.uniform(0, 0.02))
        return self._send_signal(self._find("worker"))

    def all_at_once(self):
        return sum(self._send_signal(worker) for worker in family.in_role(self._job.pid, "worker")) > 1

    def in_the_code(self, scribbles=()):
        places = ["fetch"] + ["collate"] * (self._plan.seed % 2) + ["state_dict"] * ("stateful" in self._plan.datasets)
        if (place := self._move_generator.choice([*places, "init"])) == "init":
            self.at_random()
        return self._spring(place, signal=next(self._signals), scribbles=scribbles)

    def after_scribbling(self):
        sprung = self.in_the_code([next(self._scribbles) for _ in range(self._move_generator.randint(1, 2))])
        self._job.await_batches(16)  # Deaths by nonsense are all alike, so the next must be at another place.
        return sprung

    def during_recovery(self):
        """The second process to be killed is a trial or a replacement, from its first instant on."""
        before = family.in_role(self._job.pid, "worker")
        if not self.at_random() or (second := self._find("worker", apart_from=before)) is None:
            return False
        time.sleep(self._move_generator.choice([0, 0, 0.005, 0.02]))
        return self._send_signal(second)

    def during_a_snapshot(self):
        """A crash that repeats an earlier one gets no snapshot, and then this move does not land."""
        if not self._send_signal(worker := self._find("worker"), next(self._crashes)):
            return False
        if (inspector := self._find("inspector", seconds=0.5)) is None:
            return False
        time.sleep(self._move_generator.uniform(0, 0.3))
        target = self._move_generator.choice([worker, inspector, self._find("worker")])
        return inspector.is_running() and self._send_signal(target, self._move_generator.choice([signal.SIGKILL, None]))

    def at_a_boundary(self):
        place = self._move_generator.choice(["after iter", "last batches"] + ["before iter"] * self._plan.persistent)
        return self._spring(place, signal=self._outside_signal(), count=self._move_generator.randint(1, 2))

    def kill_the_template(self):
        """Under fork, only one that has a spare: see docs/recovery.md."""
        if self._plan.method != "fork":
            return self._send_signal(self._find("template"), signal.SIGKILL) and self.all_at_once()
        return self._send_signal(self._template_with_a_spare(), signal.SIGKILL) and self.all_at_once()

    def _template_with_a_spare(self):
        with self._job.lingering():  # An epoch here is over too soon for one to be made.
            deadline, earlier = time.monotonic() + 6, []
            while time.monotonic() < deadline:
                with contextlib.suppress(psutil.Error):
                    # A worker has the template's name for an instant.
                    templates = [one for one in family.in_role(self._job.pid, "template") if one in earlier]
                    earlier = family.in_role(self._job.pid, "template")
                    if pairs := [(one, one.parent()) for one in templates if one.parent() in templates]:
                        return self._move_generator.choice(self._move_generator.choice(pairs))
                time.sleep(0.2)
        return None

    def suspend_the_job(self):
        """Often in the middle of a recovery."""
        self.at_random()
        time.sleep(self._move_generator.choice([0, 0.01, 0.05]))
        os.killpg(self._job.pid, signal.SIGSTOP)
        time.sleep(self._move_generator.choice([0.05, 0.05, 0.3, 0.3, 2.5, 6]))
        os.killpg(self._job.pid, signal.SIGCONT)
        return True

    def fail_forks(self):
        """Threads cannot start either. It lasts into the next epoch's start as often as not."""
        usual = resource.getrlimit(resource.RLIMIT_NPROC)
        self._limit_processes((0, usual[1]))
        try:
            struck = self._move_generator.random() < 0.3 or self._send_signal(self._find("worker", seconds=0.2))
            time.sleep(self._move_generator.uniform(0.1, 0.45))
        finally:
            self._limit_processes(usual)
        return struck

    def _limit_processes(self, limits):
        for _ in range(2):  # The second pass is for those that started during the first.
            for _, process in family.members(self._job.pid):
                with contextlib.suppress(OSError):
                    resource.prlimit(process.pid, resource.RLIMIT_NPROC, limits)

    def fill_the_disk(self):
        """It holds the store, the temporary folder and the job's log."""
        ballast = self._disk / "ballast"
        try:
            with open(ballast, "wb", buffering=0) as file, contextlib.suppress(OSError):
                while file.write(bytes(1 << 20)):
                    pass
            struck = self._send_signal(self._find("worker"), next(self._crashes))
            self._job.await_batches(8)
            struck |= self.in_the_code()
            self._job.await_batches(8)
        finally:
            ballast.unlink()
        return struck
