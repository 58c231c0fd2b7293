"""With seeding="batch", the batches are the same with any number of workers."""

import dataclasses
import multiprocessing
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import get_worker_info

import rollcage
from rollcage import DataLoader, Policy, StatefulDataLoader, WorkerError
from rollcage.diagnose import replay_files
from rollcage.records import replay
from rollcage.records.protocol import Trial
from rollcage.records.settings import effective_policy
from rollcage.records.store import Store
from rollcage.supervisor.trials import run_trials
from rollcage.transport.tasks import seed_in
from tests import generators
from tests.datasets import Augmented, InBulk, Passing, Stream, draws, segfault, unreadable
from tests.marks import thorough
from tests.support import epochs, eventually, frozen, generator_states, processes_of, reloaded, seed_everything

pytestmark = [pytest.mark.processes, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


def loader_of(dataset, workers, kind=DataLoader, policy=(), **options):
    options = {"batch_size": 3, "shuffle": "sampler" not in options and "batch_sampler" not in options, **options}
    return kind(dataset, num_workers=workers, policy=Policy(seeding="batch", **dict(policy)), **options)


def same_with_any_workers(make_dataset, counts=(0, 1, 3), **options):
    results = [epochs(loader_of(make_dataset(), workers, **options), 2) for workers in counts]
    assert all(result == results[0] for result in results[1:])
    return results[0]


class Calling(Augmented):
    """Each sample is what a function of the dataset and the index returns."""

    def __init__(self, function, size=18, **attributes):
        super().__init__(size)
        vars(self).update(attributes, function=function)

    def __getitem__(self, index):
        return torch.tensor(self.function(self, index), dtype=torch.float64)


def values_of(loader, count=2):
    seed_everything(0)
    return torch.cat([batch for _ in range(count) for batch in loader])


def all_differ(values):
    return len(set(values.flatten().tolist())) == values.numel()


@pytest.mark.parametrize("kind", [Augmented, InBulk])
def test_the_batches_are_the_same_with_0_2_and_32_workers(kind):
    first, second = same_with_any_workers(lambda: kind(120), (0, 2, 32))
    assert len(first) == 40 and not set(map(repr, first)) & set(map(repr, second))


@pytest.mark.parametrize(
    "options",
    [
        {"persistent_workers": True},
        {"prefetch_factor": 1},
        {"multiprocessing_context": "forkserver"},
        {"policy": {"max_workers": 5}},
        {"policy": {"max_workers": 1}},
        {"policy": {"skip_exceptions": (OSError,)}},
        {"kind": StatefulDataLoader, "persistent_workers": True},
        thorough({"multiprocessing_context": "spawn"}),
    ],
    ids=str,
)
def test_no_option_of_the_workers_changes_a_batch(options):
    assert epochs(loader_of(Augmented(), 2, **options), 3) == epochs(loader_of(Augmented(), 0), 3)


def test_out_of_order_the_batches_are_the_same_ones():
    (unordered,), (ordered,) = epochs(loader_of(Augmented(60), 3, in_order=False)), epochs(loader_of(Augmented(60), 0))
    assert sorted(map(repr, unordered)) == sorted(map(repr, ordered))


def test_the_samples_come_in_torchs_order_and_the_loops_generators_end_as_torchs_do():
    def orders(loader):
        seed_everything(3)
        return [[batch[0].tolist() for batch in loader] for _ in range(2)], generator_states()

    expected = orders(torch.utils.data.DataLoader(Augmented(), 3, True, num_workers=1))
    assert orders(loader_of(Augmented(), 0)) == orders(loader_of(Augmented(), 2)) == expected


def test_no_two_draws_are_the_same_within_or_between_epochs_or_generators():
    def sample(dataset, _):
        return [*draws().tolist(), dataset.one.random(), dataset.other.random(), dataset.third.random()]

    dataset = Calling(sample, one=random.Random(1), other=random.Random(2), third=np.random.RandomState(1))
    assert all_differ(values_of(loader_of(dataset, 2, persistent_workers=True)))


def test_another_seed_gives_other_draws_for_the_same_samples():
    loader = loader_of(Augmented(), 0, shuffle=False)
    assert epochs(loader, seed=1) == epochs(loader, seed=1) != epochs(loader, seed=2)


def test_ranks_with_one_seed_get_other_draws_unless_they_load_the_same_samples():
    def of_rank(rank):
        dataset = Calling(lambda *_: random.random())
        return values_of(loader_of(dataset, 0, sampler=torch.utils.data.DistributedSampler(dataset, 2, rank)), 1)

    assert all_differ(torch.cat([of_rank(0), of_rank(1)]))
    assert torch.equal(of_rank(1), of_rank(1))


class Noisy(Augmented):
    def __init__(self, pairs):
        super().__init__(18)
        self.noise = generators.Noise(pairs)

    def __getitem__(self, index):
        return torch.tensor(self.noise(), dtype=torch.float64)


@pytest.mark.parametrize("place", [place for place in generators.PLACES if place != "set-up"])
def test_private_generators_are_seeded_wherever_they_are_kept(place):
    def run(workers):
        dataset = Noisy([(kind, place) for kind in generators.KINDS])
        seed_everything(0)
        loader = loader_of(dataset, workers, collate_fn=dataset.noise.collate)
        return [[*samples.flatten().tolist(), *more] for _ in range(2) for samples, more in loader]

    results = list(map(run, (0, 1, 3)))
    assert results[0] == results[1] == results[2]
    assert len({batch[0] for batch in results[0]}) == 12


def _lazy(dataset, _):
    if dataset.rng is None:
        dataset.rng = np.random.default_rng(os.getpid())
    return dataset.rng.random()


def _lazy_in_a_rare_branch(dataset, index):
    return _lazy(dataset, index) if index in (5, 11, 16) else random.random()


def _lazy_beside_a_seed_for_each_sample(dataset, index):
    np.random.seed(index)
    if index in (5, 11, 16) and dataset.rng is None:
        dataset.rng = np.random.default_rng(os.getpid())
    return dataset.rng.random() if index in (5, 11, 16) else random.random()


def _one_for_each_shard(dataset, index):
    if index % 5 not in dataset.shards:
        dataset.shards[index % 5] = random.Random(os.getpid() + index % 5)
    return dataset.shards[index % 5].random()


def _under_a_tuple(dataset, index):
    if (size := (index % 3, index % 2)) not in dataset.shards:
        dataset.shards[size] = np.random.default_rng()
    return dataset.shards[size].random()


def _one_seed_for_each_shard(dataset, index):
    if index % 5 not in dataset.shards:
        dataset.shards[index % 5] = np.random.default_rng(42)
    return dataset.shards[index % 5].random()


def _seeded_on_first_use(dataset, _):
    if dataset.rng != os.getpid():
        np.random.seed(os.getpid())
        dataset.rng = os.getpid()
    return np.random.rand()


def _in_a_generator_function(dataset, _):
    def numbers():
        rng = random.Random(os.getpid())
        while True:
            yield rng.random()

    dataset.rng = dataset.rng or numbers()
    return next(dataset.rng)


def _unseeded(*_):
    generator = torch.Generator()
    generator.seed()
    made = random.Random(), np.random.default_rng(), np.random.RandomState()
    return [*(one.random() for one in made), torch.rand(1, generator=generator, dtype=torch.float64).item()]


def _children(dataset, _):
    return [np.random.default_rng(dataset.sequence.spawn(1)[0]).random(), dataset.parent.spawn(1)[0].random()]


def _from_the_workers_seed(_, index):
    assert get_worker_info() is None or get_worker_info().seed == torch.initial_seed()
    return np.random.default_rng([torch.initial_seed(), index]).random()


def _of_other_bits(dataset, _):
    return [dataset.legacy.standard_normal(), dataset.philox.random()]


HABITS = [_lazy, _lazy_in_a_rare_branch, _one_for_each_shard, _seeded_on_first_use, _in_a_generator_function]
HABITS += [_under_a_tuple, _one_seed_for_each_shard]
HABITS += [_lazy_beside_a_seed_for_each_sample, _unseeded, _children, _from_the_workers_seed, _of_other_bits]


@pytest.mark.parametrize("function", HABITS)
def test_generators_that_are_seeded_by_chance_or_on_first_use_give_the_same_in_every_process(function, caplog):
    def run(workers):
        unseeded = {"sequence": np.random.SeedSequence(), "parent": np.random.default_rng()}
        unseeded |= {
            "legacy": np.random.RandomState(np.random.PCG64()),
            "philox": np.random.Generator(np.random.Philox()),
        }
        return values_of(loader_of(Calling(function, rng=None, shards={}, **unseeded), workers))

    without, one, three = map(run, (0, 1, 3))
    assert torch.equal(without, one) and torch.equal(without, three)
    assert all_differ(without)
    assert caplog.text == ""


def test_a_generator_that_worker_init_fn_replaces_gives_what_the_first_would_have():
    def replace(_):
        get_worker_info().dataset.rng = np.random.default_rng(get_worker_info().seed)

    same_with_any_workers(lambda: Calling(_lazy, rng=np.random.default_rng(0)), worker_init_fn=replace)


@pytest.mark.parametrize("workers", [0, 2])
def test_generators_that_began_in_step_stay_in_step(workers):
    def pair(dataset, _):
        dataset.late = dataset.late or [random.Random(7), random.Random(7)]
        return [dataset.image.random(), dataset.mask.random(), *(one.random() for one in dataset.late)]

    values = values_of(loader_of(Calling(pair, image=random.Random(5), mask=random.Random(5), late=None), workers))
    assert torch.equal(values[:, 0], values[:, 1]) and torch.equal(values[:, 2], values[:, 3])
    assert all_differ(values[:, 1:3])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_seed_for_each_sample_is_respected_and_only_one_batch_is_loaded_twice(workers):
    loads = multiprocessing.Value("i")

    def sample(dataset, index):
        loads.value += 1
        dataset.rng = np.random.default_rng(index)
        random.seed(index)
        return [dataset.rng.random(), random.random(), np.random.default_rng(1 << 100 | index).random()]

    values = values_of(loader_of(Calling(sample), workers, shuffle=False), 1)
    assert loads.value == 18 + 3
    assert values.tolist() == [sample(Calling(None), index) for index in range(18)]


@pytest.mark.parametrize("workers", [0, 2])
def test_generators_that_cannot_all_be_seeded_are_warned_of(workers, caplog):
    def hoard(dataset, _):
        dataset.all.append(random.Random(os.getpid()))
        return dataset.all[0].random()

    assert len(values_of(loader_of(Calling(hoard, all=[]), workers))) == 36
    said = caplog.text
    assert said.count("batches may depend on the worker") == 1 and "hoard of test_batch_seeding.py keeps making" in said


def test_without_workers_loading_leaves_the_loops_generators_and_classes_alone():
    dataset = Calling(_children, sequence=np.random.SeedSequence(4), parent=np.random.default_rng(4))
    methods = [vars(kind).copy() for kind in (random.Random, np.random.Generator, torch.Generator)]
    batches = iter(loader_of(dataset, 0))
    before = generator_states()
    assert len(list(batches)) == 6 and generator_states() == before
    assert dataset.parent.spawn(1)[0].random() == np.random.default_rng(4).spawn(1)[0].random()
    assert dataset.parent.random() == np.random.default_rng(4).random()
    assert methods == [vars(kind) for kind in (random.Random, np.random.Generator, torch.Generator)]


def test_without_workers_sums_add_up_as_in_a_worker_and_the_loop_keeps_its_threads():
    threads = torch.get_num_threads()
    same_with_any_workers(lambda: Calling(lambda *_: [torch.rand(3, 224, 224).std().item(), torch.get_num_threads()]))
    assert torch.get_num_threads() == threads


def test_a_worker_init_fn_that_leaves_the_workers_unlike_is_warned_of(caplog):
    def seed(worker):
        get_worker_info().dataset.one.seed(worker)
        get_worker_info().dataset.other.seed(2 * worker)

    values_of(loader_of(Calling(lambda *_: 0, one=random.Random(), other=random.Random()), 2, worker_init_fn=seed))
    assert caplog.text.count("After worker_init_fn, the workers differ") == 1


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sampler_may_yield_one_object_again_and_again(workers):
    def keys():
        key = {"index": 0}
        for key["index"] in range(10):
            yield key

    loader = loader_of(Calling(lambda _, key: key["index"]), workers, batch_size=None, sampler=keys())
    assert list(map(int, loader)) == list(range(10))


def test_batches_from_further_ahead_do_not_put_off_a_timeout():
    loaded, is_over = multiprocessing.Value("i"), multiprocessing.Event()

    def sample(_, index):
        is_over.wait(0.1 if index else 60)
        loaded.value += 1
        return index

    batches = iter(loader_of(Calling(sample, 60), 2, batch_size=1, shuffle=False, timeout=1))
    with pytest.raises(RuntimeError, match="timed out after 1 seconds"):
        next(batches)
    assert loaded.value < 50
    is_over.set()
    assert [int(batch) for batch in batches] == list(range(60))


def test_a_worker_frees_the_memory_that_its_lead_has_taken():
    loaded = multiprocessing.Value("i")

    def sample(_, index):
        assert index or eventually(lambda: loaded.value >= 40)
        loaded.value += 1
        return [0] * 20_000

    batches = iter(loader_of(Calling(sample, 200), 2, batch_size=1, shuffle=False))
    next(batches)
    batches._dispatcher._distance = 0  # The loop no longer waits, so the lead is used up.
    batches._dispatcher._headroom.further_batches = lambda _: 0
    for _ in range(55):
        next(batches)
    links = [link for one in processes_of(batches) for link in Path(f"/proc/{one.pid}/fd").iterdir()]
    arenas = {link.stat().st_ino: link.stat().st_blocks * 512 for link in links if "arena" in os.readlink(link)}
    assert 0 < sum(arenas.values()) < 20 * 160_000


def test_a_trial_that_repeats_a_batch_gets_other_draws_each_time():
    def sample(*_):
        if torch.initial_seed() in seeds:
            raise ValueError("the same draws again")
        seeds.add(torch.initial_seed())
        return 0

    seeds = set()
    batches = iter(loader_of(Calling(sample), 1, batch_size=1))
    trial = Trial.of(batches._dispatcher.queue[0].payload, times=5, checksums=True)
    (outcome,) = run_trials(batches._dispatcher._pool, [trial], None)
    assert outcome.failure is None and len(outcome.checksums) == 5


def with_a_private_generator(seeding):
    dataset = Calling(lambda dataset, index: [index, dataset.rng.random()], 200, rng=np.random.default_rng(1))
    return DataLoader(dataset, 2, num_workers=2, policy=Policy(seeding=seeding))


@pytest.mark.thorough
def test_check_finds_no_repeated_draws_where_each_batch_is_seeded():
    assert rollcage.check(with_a_private_generator("worker")).findings
    assert rollcage.check(with_a_private_generator("batch")).findings == []


def test_albumentations_gives_the_same_images(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    albumentations = pytest.importorskip("albumentations")
    image = np.random.default_rng(0).integers(255, size=(24, 24, 3), dtype=np.uint8)

    def make():
        steps = [albumentations.RandomCrop(8, 8), albumentations.GaussNoise(p=1), albumentations.HorizontalFlip()]
        return Calling(lambda dataset, _: dataset.steps(image=image)["image"], steps=albumentations.Compose(steps))

    first, second = same_with_any_workers(make)
    assert len(set(map(repr, first + second))) == 12


class DrawsAsItGoes:
    """A batch sampler that shares the global generators with the loop, and yields one list again and again."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        keys, offset = [], random.randrange(10)

        def batches():
            for _ in range(self.batches):
                keys[:] = (torch.randint(10, (2,)) + offset).tolist()
                yield keys

        return batches()


def test_a_sampler_that_shares_generators_with_the_loop_gives_the_same_keys():
    def run(workers, **options):
        seed_everything(0)
        loader = loader_of(Augmented(), workers, batch_size=1, batch_sampler=DrawsAsItGoes(900), **options)
        taken = []
        for stop in (150, 900):
            for batch, _ in zip(loader, range(stop), strict=False):
                taken.append((frozen(batch), torch.rand(1).item()))
        return taken

    assert run(0) == run(1, prefetch_factor=1) == run(4, persistent_workers=True)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_samplers_exception_takes_the_place_of_a_batch_and_the_rest_still_come(workers):
    def keys():
        yield from range(70)
        raise LookupError("no more")

    batches, numbers = iter(loader_of(Augmented(70), workers, batch_size=None, sampler=keys())), []
    with pytest.raises(LookupError, match="no more"):
        for index, _ in batches:
            numbers.append(index)
    assert numbers == [0] and [index for index, _ in batches] == list(range(2, 70))


@pytest.mark.parametrize("in_order", [True, False])
def test_one_slow_sample_holds_up_no_other_work(in_order):
    loaded = multiprocessing.Value("i")

    def sample(_, index):
        if index == 3:
            assert eventually(lambda: loaded.value >= 49)
        with loaded.get_lock():
            loaded.value += 1
        return index

    values = values_of(loader_of(Calling(sample, 50), 2, batch_size=1, shuffle=False, in_order=in_order), 1).tolist()
    assert (values if in_order else sorted(values)) == list(range(50))


def test_the_batches_that_wait_behind_a_slow_one_stay_within_the_bound(monkeypatch):
    monkeypatch.setattr("rollcage.loader.headroom.MOST_BYTES_AHEAD", 10 * 80_000)
    loaded = multiprocessing.Value("i")

    def sample(_, index):
        if not index:
            assert eventually(lambda: loaded.value >= 12)
            eventually(lambda: loaded.value > 13, 1)
            return [loaded.value] * 10_000
        loaded.value += 1
        return [0] * 10_000

    assert 12 <= next(iter(loader_of(Calling(sample, 50), 2, batch_size=1, shuffle=False)))[0, 0] <= 13


def test_a_death_changes_no_batch(tmp_path):
    loader = loader_of(Augmented(60, {4, 31, 32}, Passing(segfault, tmp_path, 3)), 3)
    assert epochs(loader, 2) == epochs(loader_of(Augmented(60), 0), 2)
    assert loader.statistics().restarts >= 1


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_bad_sample_gets_the_same_stand_in_however_it_is_found(batch_size):
    options = {"batch_size": batch_size}
    expected = same_with_any_workers(Augmented, policy={"quarantine": [4, 9]}, **options)
    raising = {"skip_exceptions": (OSError,)}
    assert same_with_any_workers(lambda: Augmented(bad={4, 9}, fault=unreadable), policy=raising, **options) == expected
    assert epochs(loader_of(Augmented(bad={4, 9}), 2, **options), 2) == expected


def test_a_fatal_error_comes_after_every_batch_before_it():
    batches, keys = iter(loader_of(Augmented(60, {40}), 3, shuffle=False)), []
    with pytest.raises(WorkerError, match="sample 40"):
        for indices, _ in batches:
            keys += indices.tolist()
    assert keys == list(range(39))


def fatal_draw(_, index):
    if (value := random.random()) < 0.01 and os.environ.get("FATAL"):
        segfault()
    return value


def test_a_batch_that_dies_of_its_draws_gets_others_and_no_other_batch_changes(monkeypatch):
    options = {"shuffle": False, "batch_size": 2}
    sound = values_of(loader_of(Calling(fatal_draw, 100), 0, **options), 1).view(-1, 2)
    monkeypatch.setenv("FATAL", "1")
    survived = values_of(loader_of(Calling(fatal_draw, 100), 2, **options), 1).view(-1, 2)
    is_fatal = (sound < 0.01).any(1)
    assert is_fatal.any() and torch.equal((sound != survived).any(1), is_fatal)
    assert not any(incident.bad_samples for incident in rollcage.incidents())


def test_a_stored_incident_is_replayed_with_the_batchs_draws(store):
    def sample(_, index):
        if index == 7:
            raise ValueError(torch.initial_seed())
        return index

    with pytest.raises(ValueError) as raised:
        list(loader_of(Calling(sample), 2))
    (incident,) = rollcage.incidents()
    context = replay_files.context_of(incident, replay.load(Store(store), incident.id), iterable=False)
    assert f"ValueError: {seed_in(context.task_runs[-1].tasks[-1])}\n" in str(raised.value)


@pytest.mark.parametrize("stop", [0, 5, thorough(80), thorough(90), 95])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"workers": 2}, {"workers": 0}),
        ({"workers": 0}, {"workers": 3, "persistent_workers": True}),
        (
            {"workers": 3, "persistent_workers": True},
            {"workers": 1, "prefetch_factor": 5, "policy": {"max_workers": 4}},
        ),
    ],
    ids=["2-0", "0-3", "3-1"],
)
def test_a_state_resumes_exactly_with_another_number_of_workers(before, after, stop):
    def make(**options):
        dataset = Calling(lambda *given: [_lazy(*given), given[1], random.random()], 180, rng=None)
        return loader_of(dataset, kind=StatefulDataLoader, batch_size=2, **options)

    def steps(loader):
        while True:
            for batch in loader:
                yield frozen(batch), random.random()

    seed_everything(0)
    stream = steps(loader := make(**before))
    for _ in range(stop):
        next(stream)
    state = reloaded(loader.state_dict())
    expected = [next(stream) for _ in range(120)]
    seed_everything(9)
    (resumed := make(**after)).load_state_dict(state)
    stream = steps(resumed)
    assert [next(stream) for _ in range(120)] == expected


def test_a_resumed_loader_can_be_saved_and_resumed_again_out_of_order():
    def make(workers):
        return loader_of(Augmented(300), workers, StatefulDataLoader, in_order=False)

    (expected,), taken, state = epochs(make(0)), [], {}
    seed_everything(0)
    for workers in (3, 0, 2, 0):
        (loader := make(workers)).load_state_dict(state)
        taken += [frozen(batch) for _, batch in zip(range(25), loader, strict=False)]
        state = reloaded(loader.state_dict())
    assert sorted(map(repr, taken)) == sorted(map(repr, expected))


class Scheduled(Augmented):
    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]


@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0)])
def test_what_the_loop_has_set_in_the_dataset_goes_to_the_other_number_of_workers(before, after, caplog):
    loader = loader_of(Scheduled(), before, StatefulDataLoader)
    loader.dataset.offset = 100
    next(batches := iter(loader))
    state, expected = reloaded(loader.state_dict()), list(map(frozen, batches))
    (resumed := loader_of(Scheduled(), after, StatefulDataLoader)).load_state_dict(state)
    assert list(map(frozen, resumed)) == expected
    assert "Scheduled.state_dict() is not taken in the workers" in caplog.text


def sampled_loader(workers):
    def sample(dataset, index):
        return [index, random.random(), np.random.rand(), dataset.rng.random(), *_unseeded()[:3], torch.initial_seed()]

    return loader_of(Calling(sample, rng=np.random.default_rng()), workers, StatefulDataLoader)


@pytest.mark.parametrize("workers", [0, 3])
def test_the_saved_sample_still_resumes_with_the_same_draws(workers):
    saved = torch.load(Path(__file__).parents[1] / "samples" / "loader-state-by-batch-v1.pt", weights_only=True)
    (loader := sampled_loader(workers)).load_state_dict(saved["state"])
    assert torch.equal(torch.cat(list(loader)), saved["rest"])


def test_a_state_with_the_other_seeding_is_refused():
    by_batch, by_worker = loader_of(Augmented(), 0, StatefulDataLoader), StatefulDataLoader(Augmented(), 3, True)
    with pytest.raises(ValueError, match=r"taken with seeding='batch'\. Give it Policy"):
        by_worker.load_state_dict(by_batch.state_dict())
    with pytest.raises(ValueError, match=r"taken with seeding='worker'\. Leave out"):
        by_batch.load_state_dict(by_worker.state_dict())


@pytest.mark.parametrize("policy", [Policy(seeding="batch"), Policy(max_workers="auto")])
def test_a_stream_refuses_it(policy):
    with pytest.raises(ValueError, match=r"need a map-style dataset.*Leave both out for Stream"):
        DataLoader(Stream(), policy=policy)


def test_a_flag_for_the_whole_job_leaves_a_stream_as_it_is_and_says_so(monkeypatch, caplog):
    expected = epochs(torch.utils.data.DataLoader(Stream(), 2, num_workers=2))
    monkeypatch.setenv("ROLLCAGE_RUN", '{"flags": {"max_workers": "auto"}}')
    assert epochs(DataLoader(Stream(), 2, num_workers=2)) == expected
    assert "keeps torch's seeding and its num_workers" in caplog.text


def test_max_workers_implies_it_unless_the_loader_itself_says_otherwise(monkeypatch):
    assert Policy(max_workers=3).seeding == dataclasses.replace(Policy(), max_workers=3).seeding == "batch"
    with pytest.raises(ValueError, match="seeding must be 'batch' or left out"):
        Policy(max_workers=3, seeding="worker")
    for wrong in (0, 257, True, 2.0, "many"):
        with pytest.raises(ValueError, match="max_workers must be 'auto', a whole number from 1 to 256"):
            Policy(max_workers=wrong)
    monkeypatch.setenv("ROLLCAGE_RUN", '{"flags": {"max_workers": "auto"}}')
    assert effective_policy(Policy(seeding="worker")).max_workers is None
    assert effective_policy(Policy(max_workers=None)).seeding == "worker"
    assert effective_policy(Policy(seeding="batch")).max_workers == "auto"
    monkeypatch.setenv("ROLLCAGE_RUN", '{"flags": {"seeding": "worker"}}')
    assert effective_policy(Policy(max_workers=2)).seeding == "batch"
