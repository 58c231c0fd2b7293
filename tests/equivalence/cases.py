"""What is drawn: a dataset, its samples, the loader's arguments, the loop's habits and a schedule of deaths."""

import itertools
from dataclasses import dataclass

from hypothesis import strategies as st

from tests import generators
from tests.batch_types import LEAVES, plans
from tests.equivalence.data import MAPS
from tests.equivalence.habits import HABITS

WHOLE = 99
"""More steps than any epoch has."""


@dataclass(frozen=True)
class Case:
    kind: str
    size: int
    plan: tuple
    generators: list[tuple[str, str]]
    collate: str
    options: dict
    """For the loader's constructor. The `generator` is given by its seed."""
    stateful: bool
    epochs: list[tuple[int, int]]
    """How many batches the loop asks for at most, and from how many iterators in turn."""
    habits: list[str]
    """What the loop does with each batch, in rotation."""
    events: dict[int, str]
    """What happens to rollcage's loader before each of these calls of `iter` or `next`, counted round the end."""
    seed: int


@st.composite
def cases(draw, kinds, contexts):
    kind = draw(st.sampled_from(kinds))
    options = {"num_workers": draw(st.sampled_from([2, 1, 3, 2, 0])), "generator": draw(st.none() | st.integers(0, 9))}
    options["batch_size"] = draw(st.sampled_from([2, None, 1, 3, 5]))
    if options["batch_size"]:
        options["drop_last"] = draw(st.booleans())
    if kind in MAPS:
        options["shuffle"] = draw(st.booleans())
    if options["num_workers"]:
        options["prefetch_factor"] = draw(st.sampled_from([2, 1, 3]))
        options["persistent_workers"] = draw(st.booleans())
        options["multiprocessing_context"] = "fork" if kind == "one file" else draw(st.sampled_from(contexts))
    pairs = list(itertools.product(generators.KINDS, generators.PLACES))
    if options.get("multiprocessing_context", "fork") != "fork":
        pairs = [pair for pair in pairs if generators.can_be_pickled(*pair)]
    if not options["num_workers"] and kind in ("omits its buffer", "hugging face, shuffled"):  # A resume is refused.
        pairs = [pair for pair in pairs if pair[1] not in ("lazy", "cached")]
    stateful = draw(st.booleans())
    events = ["kill a worker", "kill all workers", "fetch-sigkill", "collate-sigkill", "init-sigkill"]
    events = events if options["num_workers"] else ["nothing"]
    schedule = draw(st.dictionaries(st.integers(0, 60), st.sampled_from(events), min_size=1, max_size=3))
    # A second crash on one batch is met with other random draws on purpose, so there is at most one.
    if options["num_workers"] and draw(st.booleans()):
        schedule[min(schedule)] = draw(st.sampled_from(["fetch-segfault", "collate-segfault", "fetch-exit"]))
    if resumes := stateful and draw(st.sets(st.integers(1, 60), max_size=6)):
        schedule |= dict.fromkeys(resumes, "resume")
    # How far a stream's persistent workers have run ahead when an epoch is cut short is a race, in torch too.
    may_break = kind in MAPS or not options.get("persistent_workers")
    steps = st.sampled_from([WHOLE, WHOLE, 0, 1, 4] if may_break else [WHOLE])
    # A persistent loader has one iterator, and a state describes only the latest.
    iterators = st.just(1) if resumes or options.get("persistent_workers") else st.sampled_from([1, 1, 2])
    # Only a batch can check a stream's state, so without workers each epoch has one.
    fewest = 1 if options["num_workers"] else options["batch_size"] or 1
    return Case(
        kind=kind,
        size=draw(st.integers(1, 23) if kind in MAPS else st.integers(fewest, 40)),
        plan=draw(plans([leaf for leaf in LEAVES if leaf != "graph"])),
        generators=draw(st.lists(st.sampled_from(pairs), max_size=4, unique=True)),
        collate=draw(st.sampled_from(["list", "default"])),
        options=options,
        stateful=stateful,
        epochs=draw(st.lists(st.tuples(steps, iterators), min_size=2, max_size=4)),
        habits=draw(st.lists(st.sampled_from(list(HABITS)), min_size=1, max_size=3)),
        events=schedule,
        seed=draw(st.integers(0, 99)),
    )
