"""The rounds of a soak. Each is one job, which runs until it has survived its number of deaths."""

import math

import msgspec


class Round(msgspec.Struct, frozen=True):
    method: str
    datasets: tuple[str, ...]
    """One for each loader: "map", "long", "stream" (replayed after a death) or "stateful" (with state_dict)."""
    deaths: int
    persistent: bool = False
    threads: bool = False
    """Whether each epoch of each loader runs in a new thread. If not, the main thread takes turns with them."""
    investigate: str = "never"
    barrage: bool = False
    """Whether to do nothing but signal workers, as fast as they are replaced. That shows a slow leak."""
    scales: bool = False
    """Whether its loader has `max_workers`, and its loop is quick and slow by turns so that workers come and go."""
    seed: int = 0

    @property
    def name(self):
        traits = ["persistent"] * self.persistent + ["threads"] * self.threads + ["barrage"] * self.barrage
        traits += ["scaling"] * self.scales
        return "-".join([self.method, *self.datasets, *traits, *["investigate"] * (self.investigate != "never")])


# A process takes a hundred times longer to start under spawn, and so gets few of the deaths.
ROUNDS = [
    Round("fork", ("map",), 3000, persistent=True, barrage=True),
    Round("fork", ("map", "map"), 2000, threads=True, barrage=True),
    Round("fork", ("map",), 400, persistent=True),
    Round("spawn", ("map",), 36, persistent=True),
    Round("spawn", ("stream",), 36),
    Round("spawn", ("stateful",), 36, persistent=True, threads=True),
    Round("fork", ("map",), 120, investigate="auto"),
    Round("fork", ("stream",), 140),
    Round("fork", ("stateful",), 140, persistent=True),
    Round("fork", ("map", "stream"), 200, persistent=True),
    Round("fork", ("map", "stateful"), 260, threads=True),
    Round("forkserver", ("map",), 160),
    Round("forkserver", ("stream",), 120, persistent=True),
    Round("forkserver", ("map", "stateful"), 200, persistent=True),
    Round("forkserver", ("map", "stream"), 200, threads=True),
    Round("fork", ("long",), 1400, barrage=True, scales=True),
    Round("fork", ("long",), 300, scales=True),
    Round("fork", ("long",), 200, persistent=True, scales=True),
    Round("forkserver", ("long",), 100, scales=True),
]


def scaled(rounds, deaths, seed):
    share = deaths / sum(one.deaths for one in rounds)
    return [
        msgspec.structs.replace(one, deaths=math.ceil(one.deaths * share), seed=seed * 1000 + ROUNDS.index(one))
        for one in rounds
    ]
