"""A generator that wraps its source in `rollcage.samples` has its bad records named and stepped over, and no others."""

import itertools
import multiprocessing
import random
import threading

import pytest
from torch.utils.data import IterableDataset, get_worker_info

import rollcage
from rollcage import WorkerError
from rollcage.records import quarantine
from tests.datasets import Passing, hang, hard_exit, segfault, unreadable
from tests.marks import thorough
from tests.streams import Faults, Tally, actions, loader_of, names, resumed_rows, rows
from tests.support import run_rollcage

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("no_pauses")]
SKIP = {"on_bad_sample": "skip", "skip_exceptions": (OSError,)}
quick = pytest.mark.usefixtures("no_snapshots")


class Marked(IterableDataset):
    def __init__(self, faults, name="all"):
        self.faults, self.name = faults, name

    def records(self):
        info = get_worker_info()
        return [{"n": number} for number in range(60)[info.id :: info.num_workers]]

    def __iter__(self):
        for record in rollcage.samples(self.records(), key=lambda record: record["n"]):
            yield self.faults(record["n"])


def all_but(*numbers):
    return [number for number in range(60) if number not in numbers]


def test_outside_a_worker_it_only_yields_the_records():
    assert list(rollcage.samples(range(3), key=str)) == [0, 1, 2]
    with pytest.raises(TypeError, match="key must be a function"):
        rollcage.samples([], key="path")


@quick
@pytest.mark.parametrize("fault", [segfault, unreadable, thorough(hard_exit), thorough(hang)])
def test_every_other_record_comes_once(fault):
    bad = [0, 25, 27, 59]
    loader = loader_of(Marked(Faults(bad=bad, fault=fault)), hang_timeout=1 if fault is hang else None, **SKIP)
    assert sorted(rows(loader)) == all_but(*bad)
    assert names("skipped") == [f"key={number}" for number in bad] and loader.statistics().samples_left_out == 4


@pytest.mark.thorough
def test_spawned_workers_step_over_a_record():
    loader = loader_of(Marked(Faults(bad=[25], fault=segfault)), start_method="spawn", on_bad_sample="replace")
    assert sorted(rows(loader)) == all_but(25)


@quick
@pytest.mark.parametrize(
    ("policy", "reason"),
    [({}, "--on-bad-sample skip"), ({"on_bad_sample": "skip", "max_bad_samples": 0}, "than the 0 allowed")],
)
def test_the_job_stops_with_the_name_unless_the_policy_allows_the_loss(policy, reason):
    with pytest.raises(WorkerError, match=f"(?s)key=25.*3 times of 3.*{reason}"):
        rows(loader_of(Marked(Faults(bad=[25], fault=segfault)), **policy))


@quick
def test_a_record_that_crashes_twice_by_chance_is_not_left_out(tmp_path):
    twice = Passing(segfault, tmp_path, times=2)
    with pytest.raises(WorkerError, match="It loads in a fresh worker, so it was not blamed"):
        rows(loader_of(Marked(Faults(bad=[25], fault=twice)), **SKIP))


@quick
def test_a_crash_that_depends_on_the_random_draws_blames_no_record():
    def crash_on_one_draw(number):
        return segfault() if (draw := random.random()) == fatal else (number, draw)

    fatal = None
    fatal = rows(loader_of(Marked(crash_on_one_draw), workers=1))[25][1]
    with pytest.raises(WorkerError, match="was not blamed"):
        rows(loader_of(Marked(crash_on_one_draw), workers=1, **SKIP))


@pytest.mark.parametrize("spared", [0, 25], ids=["of everything", "behind a cache"])
def test_an_outage_costs_no_record(spared):
    state = multiprocessing.Array("b", 2, lock=False)

    def load(number):
        state[0] |= number == 25
        if state[0] and not state[1] and number >= spared:
            unreadable()
        return number

    def end_outage(incident):
        state[1] = len(rollcage.incidents()) >= 2

    assert rows(loader_of(Marked(load), workers=1, on_incident=end_outage, **SKIP)) == list(range(60))
    assert set(actions()) == {"retried"}


def test_an_outage_that_lasts_into_every_replay_stops_the_job():
    is_away = multiprocessing.Value("b", lock=False)

    def load(number):
        is_away.value |= number == 25
        return unreadable() if is_away.value else number

    with pytest.raises(WorkerError, match="still raises after every retry"):
        rows(loader_of(Marked(load), workers=1, retry_exceptions=(OSError,), max_retries=2))


def test_a_type_in_both_lists_is_retried_and_then_left_out(tmp_path):
    passing, broken = Passing(unreadable, tmp_path), Faults(bad=[25], fault=unreadable)
    stream = Marked(lambda number: (number == 9 and passing()) or broken(number))
    assert sorted(rows(loader_of(stream, retry_exceptions=(OSError,), max_retries=3, **SKIP))) == all_but(25)
    assert actions() == ["retried"] * 3 + ["skipped"]


@quick
@pytest.mark.parametrize("wrap", [int, lambda offset: [offset, threading.Lock()]], ids=["numbers", "unpicklable"])
def test_an_equal_record_in_another_file_is_kept(wrap):
    class Archives(IterableDataset):
        def __iter__(self):
            for archive in range(3):
                for record in rollcage.samples(map(wrap, range(20))):
                    yield Faults(bad=[25], fault=segfault)(20 * archive + (record if wrap is int else record[0]))

    assert rows(loader_of(Archives(), workers=1, **SKIP)) == all_but(25)
    assert [incident.quarantine for incident in rollcage.incidents()] == [[], []]


@quick
def test_a_record_of_which_a_part_was_delivered_stops_the_job():
    class Clips(IterableDataset):
        def __iter__(self):
            for video in rollcage.samples(["a.mp4", "b.mp4"]):
                yield from (segfault() if (video, clip) == ("b.mp4", 7) else clip for clip in range(10))

    with pytest.raises(WorkerError, match=r"(?s)path='b\.mp4'.*may have been delivered"):
        rows(loader_of(Clips(), workers=1, **SKIP))


@quick
@pytest.mark.parametrize("persistent", [False, True])
def test_each_epoch_tries_the_record_again(tmp_path, persistent):
    tally = Tally(tmp_path)
    stream = Marked(Faults(bad=[25], fault=lambda: (tmp_path / "repaired").exists() or tally() or segfault()))
    loader = loader_of(stream, options={"persistent_workers": persistent}, max_bad_samples=1, **SKIP)
    assert sorted(rows(loader)) == all_but(25)
    before = tally.count
    assert sorted(rows(loader)) == all_but(25) and tally.count == before + 1
    (tmp_path / "repaired").touch()
    assert sorted(rows(loader)) == all_but()


@quick
def test_a_later_death_and_a_resume_replay_the_stream_without_the_record(tmp_path):
    faults = Faults(tmp_path, bad=[5], fault=segfault, once=[57])
    assert sorted(resumed_rows(lambda: Marked(faults), 8, **SKIP)) == all_but(5)
    assert actions() == ["retried", "skipped", "retried"]


@quick
def test_without_the_wrapper_the_message_names_the_file_and_shows_the_line(tmp_path):
    class Plain(IterableDataset):
        def __iter__(self):
            for path in paths:
                yield Faults(bad=paths[5:6], fault=segfault)(path)

    paths = [str(tmp_path / f"{number}.raw") for number in range(8)]
    (tmp_path / "5.raw").touch()
    with pytest.raises(WorkerError, match=r"(?s)5\.raw.*for path in rollcage\.samples\(paths\):"):
        rows(loader_of(Plain(), workers=1, **SKIP))


@quick
def test_the_quarantine_from_incidents_applies_to_that_stream_alone(tmp_path, caplog):
    faults, path = Faults(bad=[25], fault=segfault), tmp_path / "bad.csv"
    rows(loader_of(Marked(faults), **SKIP))
    assert run_rollcage("show", "--quarantine", path).returncode == 0
    assert [entry.key for entry in quarantine.read(str(path))] == ["key 'key=25'"]
    assert sorted(rows(loader_of(Marked(faults), quarantine=path))) == all_but(25) and len(actions()) == 2
    assert sorted(rows(loader_of(Marked(Faults(), "validation"), quarantine=path))) == all_but()
    assert "1 entry of the quarantine not applied" in caplog.text


@quick
def test_a_scan_lists_every_bad_record_of_a_shuffled_stream(tmp_path):
    class Shuffled(Marked):
        def records(self):
            return random.Random().sample(super().records(), 60)

    crashes, raises = Faults(bad=[7, 25], fault=segfault), Faults(bad=[40], fault=unreadable)
    stream, path = Shuffled(lambda number: raises(crashes(number))), tmp_path / "bad.csv"
    result = rollcage.scan(stream, out=path)
    assert sorted(finding["name"] for finding in result.findings) == ["key=25", "key=40", "key=7"]
    assert (result.complete, result.scanned) == (True, 57)
    assert sorted(rows(loader_of(stream, workers=1, quarantine=path))) == all_but(7, 25, 40)


@quick
@pytest.mark.thorough
def test_an_interrupted_scan_goes_on_past_the_records_that_it_had_found():
    from rollcage.scanner.scan import run

    def interrupt(found):
        if found.findings and found.scanned > 10:
            raise KeyboardInterrupt

    stream = Marked(Faults(bad=[7, 55], fault=segfault))
    options = {"workers": None, "limit": None, "out": None, "ray": None, "hang_timeout": "auto", "start_method": None}
    with pytest.raises(KeyboardInterrupt):
        run(stream, restart=False, guard=False, on_progress=interrupt, **options)
    assert [finding["name"] for finding in rollcage.scan(stream).findings] == ["key=7", "key=55"]


class Labelled(Marked):
    def __iter__(self):
        for record, label in zip(rollcage.samples(self.records(), key=lambda one: one["n"]), range(60), strict=True):
            yield self.faults(record["n"]), label


@quick
@pytest.mark.parametrize("fault", [segfault, unreadable])
def test_no_record_is_left_out_where_that_would_shift_the_labels(fault, caplog):
    batches = iter(loader_of(Labelled(Faults(bad=[25], fault=fault)), workers=1, **SKIP))
    assert rows(next(batches) for _ in range(6)) == [(number, number) for number in range(24)]
    assert "a bad record will stop the job, because zip() on line" in caplog.text
    with pytest.raises((WorkerError, OSError), match=r"(?s)key=25.*Put that inside the call"):
        next(batches)


@quick
@pytest.mark.parametrize("key", [None, lambda record: record["n"]], ids=["nameless", "named"])
@pytest.mark.parametrize("bad", [0, thorough(25)])
def test_a_seed_that_is_worked_out_from_a_bad_record_goes_to_no_other(bad, key, tmp_path):
    faults = Faults(tmp_path, bad=[bad], fault=segfault, once=[41])

    class Seeded(Marked):
        def __iter__(self):
            for record in rollcage.samples(self.records(), key):
                yield random.Random(record["n"]).random(), faults(record["n"])

    found = rows(loader_of(Seeded(faults), workers=1, **SKIP))
    assert found == [(random.Random(number).random(), number) for number in all_but(bad)]


@quick
@pytest.mark.parametrize("fault", [segfault, thorough(unreadable)])
def test_a_bad_record_of_another_source_does_not_spoil_the_trials(fault):
    class Mixed(Marked):
        def __iter__(self):
            first = rollcage.samples(range(30))
            second = rollcage.samples(range(30, 60))
            for number in first:
                yield self.faults(number)
                yield from map(self.faults, itertools.islice(second, 1))

    assert sorted(rows(loader_of(Mixed(Faults(bad=[0, 30], fault=fault)), workers=1, **SKIP))) == all_but(0, 30)
