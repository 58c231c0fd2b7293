"""With the same seeds and no faults, rollcage's loader behaves exactly as torch's does."""

import copy
import inspect
import multiprocessing
import pickle
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.utils.data as stock
from hypothesis import given
from hypothesis import strategies as st

import rollcage
from tests.batch_types import LEAVES, SIDES, Built, filled, graph, plans
from tests.datasets import Augmented, InBulk, Stream, draws, hang
from tests.marks import thorough
from tests.support import epochs, frozen, generator_states, seed_everything, seeded

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("quick_stock_shutdown")]

LOADERS = stock.DataLoader, rollcage.DataLoader
DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
DTYPES = [dtype for dtype in DTYPES if not str(dtype).startswith("torch.q")]


def outcome(step):
    try:
        return frozen(step())
    except Exception as error:
        return type(error)


def transcript(loader, limits):
    """What a loop that also draws random numbers sees in each epoch, going on after errors."""
    seen = []
    for limit in limits:
        batches = iter(loader)
        seen.append(generator_states())
        for _ in range(limit):
            seen.append(result := outcome(batches.__next__))
            seen.append(frozen(draws()))
            if result is StopIteration:
                break
        seen.append(loader.generator and frozen(loader.generator.get_state()))
    return seen


def assert_same(build, limits=(99,), seed=0):
    transcripts = []
    for kind in LOADERS:
        seed_everything(seed)
        transcripts.append(transcript(build(kind), limits))
    assert transcripts[0] == transcripts[1]
    assert all((one.kind, one.action) == ("exception", "raised") for one in rollcage.incidents())


class EagerSampler:
    """Shows how often `iter` is called on it, and when it is advanced."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        order = torch.randperm(self.size).tolist()
        return ((index + np.random.randint(2)) % self.size for index in order)


def reseed(worker):
    info = stock.get_worker_info()
    assert (info.id, info.seed) == (worker, torch.initial_seed())
    np.random.seed((torch.initial_seed() + info.num_workers) % 2**32)
    draws()


def noisy_collate(samples):
    return stock.default_collate(samples), draws()


def raise_key_error():
    raise KeyError("no such label")


@st.composite
def arguments(draw, contexts):
    size = draw(st.integers(1, 23))
    kind = draw(st.sampled_from(["map", "bulk", "subset", "stream"]))
    bad = draw(st.sets(st.integers(0, size), max_size=1))
    dataset = {"bulk": InBulk, "stream": Stream}.get(kind, Augmented)(size, bad, raise_key_error)
    if kind == "subset":
        dataset = stock.Subset(dataset, list(range(size))[::-1])
    options = {"num_workers": draw(st.sampled_from([1, 2, 3] if contexts != ["fork"] else [0, 1, 2, 2, 3]))}
    if options["num_workers"]:
        options["prefetch_factor"] = draw(st.sampled_from([None, 1, 3]))
        options["persistent_workers"] = draw(st.booleans())
        options["multiprocessing_context"] = draw(st.sampled_from(contexts))
        options["worker_init_fn"] = draw(st.sampled_from([None, reseed]))
        options["timeout"] = draw(st.sampled_from([0, 100]))
    options["batch_size"] = draw(st.sampled_from([None, 1, 2, 3, 5]))
    if options["batch_size"]:
        options["drop_last"] = draw(st.booleans())
        options["collate_fn"] = draw(st.sampled_from([None, noisy_collate]))
    order = "plain" if kind == "stream" else draw(st.sampled_from(["plain", "shuffle", "eager", "weighted", "batches"]))
    if order == "shuffle":
        options["shuffle"] = True
    elif order == "eager":
        options["sampler"] = EagerSampler(size)
    elif order == "weighted":
        options["sampler"] = stock.WeightedRandomSampler(range(1, size + 1), size + 3)
    elif order == "batches":
        options.update(batch_size=1, drop_last=False, batch_sampler=stock.BatchSampler(EagerSampler(size), 4, False))
    # How far a stream's persistent workers have run ahead when an epoch is cut short is a race, in torch too.
    whole = kind == "stream" and options.get("persistent_workers")
    limits = draw(st.lists(st.sampled_from([99] if whole else [99, 99, 0, 2]), min_size=2, max_size=3))
    return dataset, options, draw(st.none() | st.integers(0, 99)), limits, draw(st.integers(0, 99))


def check_arguments(case):
    dataset, options, generator_seed, limits, seed = case

    def build(kind):
        generator = None if generator_seed is None else torch.Generator().manual_seed(generator_seed)
        return kind(dataset, generator=generator, **options)

    assert_same(build, limits, seed)


@seeded(35)
@given(arguments(["fork"]))
def test_any_arguments_give_the_same_batches_and_generator_states(case):
    check_arguments(case)


@pytest.mark.thorough
@seeded(6)
@given(arguments(["forkserver"]))
def test_any_arguments_give_the_same_under_forkserver(case):
    check_arguments(case)


@pytest.mark.parametrize("dataset", [Augmented(), thorough(Stream())], ids=["map", "iterable"])
def test_spawn_gives_the_same(dataset):
    options = {"batch_size": 3, "num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True}
    assert_same(lambda kind: kind(dataset, worker_init_fn=reseed, **options), limits=(99, 99))


BATCHINGS = [{"batch_size": 3}, {"batch_size": None}, {"batch_size": 3, "collate_fn": list}]


@pytest.fixture(scope="module")
def has_graphs():
    """Imports PyG before any fork."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            graph(1)
        except (ImportError, AttributeError):  # It is missing, or does not work with this torch.
            LEAVES["graph"] = LEAVES["none"]
            return False
    return True


@pytest.mark.last
@pytest.mark.usefixtures("has_graphs")
@pytest.mark.filterwarnings("ignore::UserWarning")
@seeded(50)
@given(plans(LEAVES), st.sampled_from(BATCHINGS))
def test_any_nesting_of_batch_types_arrives_the_same(plan, batching):
    assert_same(lambda kind: kind(Built(plan), num_workers=2, **batching))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("leaf", [pytest.param(leaf, marks=[pytest.mark.last] * (leaf == "graph")) for leaf in LEAVES])
def test_every_kind_of_leaf_arrives_the_same(leaf, request):
    if leaf == "graph" and not request.getfixturevalue("has_graphs"):
        pytest.skip("needs torch_geometric")
    for batching in BATCHINGS:
        assert_same(lambda kind, b=batching: kind(Built(("list", [(leaf, s) for s in SIDES])), num_workers=1, **b))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_arrives_bit_for_bit(dtype):
    def bits(tensor):
        return (
            tensor.dtype,
            tensor.shape,
            bytes(torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()),
        )

    dataset = [[filled(dtype, (side, side)) for side in (0, 3, 300)] for _ in range(2)]
    loaded = list(rollcage.DataLoader(dataset, batch_size=None, num_workers=1))
    assert [list(map(bits, sample)) for sample in loaded] == [list(map(bits, sample)) for sample in dataset]
    (stacked,) = rollcage.DataLoader(dataset, batch_size=2, num_workers=1)
    for column, (first, second) in zip(stacked, zip(*dataset, strict=True), strict=True):
        assert bits(column) == (dtype, (2, *first.shape), bits(first)[2] + bits(second)[2])


@pytest.mark.last
def test_graph_batches_arrive_the_same(has_graphs):
    if not has_graphs:
        pytest.skip("needs torch_geometric")
    from torch_geometric.data import Batch

    assert_same(lambda kind: kind(Built(("graph", 150)), 3, num_workers=2, collate_fn=Batch.from_data_list))


@pytest.mark.parametrize("persistent", [False, True])
def test_datapipes_are_sharded_and_shuffled_the_same(persistent):
    from torch.utils.data.datapipes.iter import IterableWrapper

    def build(kind):
        pipe = IterableWrapper(range(30)).shuffle().sharding_filter()
        return kind(pipe, batch_size=4, shuffle=True, num_workers=2, persistent_workers=persistent)

    assert_same(build, limits=(99, 99))


@pytest.mark.parametrize("dataset", [Augmented(40), Stream(40)], ids=["map", "iterable"])
def test_out_of_order_delivery_loses_nothing(dataset):
    def keys(kind, **options):
        return sorted(key for batch in kind(dataset, 3, num_workers=3, **options) for key in batch[0].tolist())

    assert keys(rollcage.DataLoader, in_order=False) == keys(stock.DataLoader)


class Whereabouts(stock.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        info, process = stock.get_worker_info(), multiprocessing.current_process()
        return info.id, info.dataset is self, process.daemon, torch.get_num_threads(), process._identity[-1]


@pytest.mark.parametrize("method", ["fork", "forkserver", thorough("spawn")])
def test_a_worker_sees_itself_as_one_of_torchs(method):
    loader = rollcage.DataLoader(Whereabouts(), None, num_workers=2, multiprocessing_context=method)
    seen = [*loader, *loader]
    assert [row[:4] for row in seen] == [[0, True, True, 1], [1, True, True, 1]] * 2
    assert [row[4] - seen[0][4] for row in seen] == [0, 1, 2, 3]


class NeedsTwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(first, second)


def raise_awkward_error():
    raise NeedsTwoArguments(1, 2)


def test_an_exception_arrives_with_torchs_type_and_text():
    batches = iter(rollcage.DataLoader(Augmented(6, [3], raise_key_error), 2, num_workers=2))
    next(batches)
    with pytest.raises(
        KeyError, match=r"(?s)Caught KeyError in DataLoader worker process 1.\nOriginal Traceback.*label"
    ):
        next(batches)
    assert next(batches)[0].tolist() == [4, 5]


@pytest.mark.parametrize("fault", [raise_awkward_error, iter(()).__next__], ids=["two arguments", "StopIteration"])
def test_awkward_exceptions_behave_as_in_torch(fault):
    assert_same(lambda kind: kind(Augmented(8, [3], fault), 2, num_workers=2))


def test_an_exception_of_a_local_class_arrives_as_runtime_error():
    class Local(Exception):
        pass

    def fault():
        raise Local("details")

    with pytest.raises(RuntimeError, match="Local: details"):
        list(rollcage.DataLoader(Augmented(4, [0], fault), num_workers=1))


def test_an_error_in_worker_init_fn_takes_the_place_of_that_workers_batches():
    loader = rollcage.DataLoader(Augmented(4), num_workers=2, worker_init_fn=lambda worker: 1 / worker)
    batches = iter(loader)
    assert [outcome(lambda: next(batches)[0].item()) for _ in range(4)] == [
        ZeroDivisionError,
        (int, 1),
        ZeroDivisionError,
        (int, 3),
    ]


@pytest.mark.parametrize("part", [threading.Lock(), lambda: 0, torch.ones(1, requires_grad=True) * 2], ids=type)
def test_a_batch_that_cannot_be_pickled_raises_and_the_next_arrives(part):
    batches = iter(rollcage.DataLoader([part, 7], None, num_workers=1))
    with pytest.raises(pickle.PicklingError, match="cannot be sent to the training process"):
        next(batches)
    assert next(batches) == 7


def test_a_key_that_cannot_be_pickled_raises():
    with pytest.raises(TypeError, match="keys must pickle"):
        list(rollcage.DataLoader(Augmented(), sampler=[threading.Lock()], num_workers=1))


def test_timeout_keeps_torchs_meaning(monkeypatch):
    monkeypatch.setattr("rollcage.supervisor.pool.GRACE_SECONDS", 0.1)
    with pytest.raises(RuntimeError, match=r"DataLoader timed out after 0.3 seconds"):
        list(rollcage.DataLoader(Augmented(4, [1], hang), num_workers=1, timeout=0.3))


def test_tasks_larger_than_a_socket_get_through():
    tasks = [list(range(start, start + 300_000)) for start in range(4)]
    loader = rollcage.DataLoader(range(400_000), batch_sampler=tasks, num_workers=1, collate_fn=list)
    assert list(loader) == tasks


def test_several_iterators_can_be_alive_together():
    loader = rollcage.DataLoader(Augmented(), 4, num_workers=2)
    assert [(a[0].tolist(), b[0].tolist()) for a, b in zip(loader, loader, strict=True)] == [
        (list(range(start, start + 4)),) * 2 for start in range(0, 24, 4)
    ]


def test_the_loader_object_behaves_as_torchs():
    ours, theirs = (inspect.signature(kind).parameters for kind in LOADERS[::-1])
    assert [(p.name, p.kind, p.default) for p in theirs.values()] == [
        (p.name, p.kind, p.default) for p in ours.values() if p.name in theirs
    ]
    loader = rollcage.DataLoader[tuple](Augmented(), 5, num_workers=1, policy=rollcage.Policy(max_retries=1))
    assert isinstance(loader, stock.DataLoader)
    assert isinstance(iter(loader), stock.dataloader._MultiProcessingDataLoaderIter)
    assert len(loader) == len(iter(loader)) == 5
    for clone in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert clone.policy == loader.policy
        assert epochs(clone) == epochs(loader)
    with pytest.raises(NotImplementedError):
        pickle.dumps(iter(loader))
    with pytest.raises(TypeError, match=r"must be a rollcage\.Policy"):
        rollcage.DataLoader([], policy="skip")


def test_pin_memory_pins_or_warns_as_torch_does():
    def outcome(kind):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            pinned = [batch[1].is_pinned() for batch in kind(Augmented(), 4, num_workers=1, pin_memory=True)]
        return pinned, [str(warning.message) for warning in caught if "pin_memory" in str(warning.message)]

    assert outcome(rollcage.DataLoader) == outcome(stock.DataLoader)


def test_each_next_is_a_span_for_the_profiler():
    batches = iter(rollcage.DataLoader(Augmented(), 4, num_workers=1))
    with torch.autograd.profiler.profile() as profile:
        next(batches)
    assert any(event.name.startswith("enumerate(DataLoader)#") for event in profile.function_events)


def test_a_stream_longer_than_its_length_warns():
    class Understated(Stream):
        def __len__(self):
            return 23

    loader = rollcage.DataLoader(Understated(), num_workers=1)
    assert len(loader) == 23
    with pytest.warns(UserWarning, match="was reported to be 23"):
        assert len(list(loader)) == 24
