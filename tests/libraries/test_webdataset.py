"""WebDataset's row of the table in docs/libraries.md."""

import gc
import itertools
import json
import os
import random
import subprocess
import sys

import pytest
import torch
import webdataset as wds

import rollcage
from rollcage import WorkerError, _libraries
from rollcage.libraries.webdataset import _shard_of
from tests.datasets import hang, segfault, sigkill, unreadable
from tests.marks import thorough
from tests.streams import Faults, actions, loader_of, names, resumed_rows, rows
from tests.support import PROGRAMS, run_program

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("no_snapshots", "no_pauses")]
SKIP = {"on_bad_sample": "skip", "skip_exceptions": (OSError,)}
ALL = list(range(80))


@pytest.fixture
def urls(tmp_path):
    for shard in range(4):
        with open(tmp_path / f"{shard}.tar", "wb") as file, wds.TarWriter(file) as writer:
            for number in range(20 * shard, 20 * shard + 20):
                writer.write({"__key__": f"k{number}", "cls": number})
    return f"{tmp_path}/{{0..3}}.tar"


def decoded(source, faults):
    return source.decode().to_tuple("cls").map_tuple(faults)


def numbers(found):
    return sorted(row[0] for row in found)


PIPELINES = {
    "plain": lambda urls, faults: decoded(wds.WebDataset(urls, shardshuffle=False), faults),
    "seeded": lambda urls, faults: decoded(wds.WebDataset(urls, shardshuffle=4, seed=1).shuffle(9, seed=2), faults),
    "shuffled": lambda urls, faults: decoded(wds.WebDataset(urls, shardshuffle=4).shuffle(9), faults),
    "shuffled last": lambda urls, faults: decoded(wds.WebDataset(urls, shardshuffle=4), faults).shuffle(9),
    "pipe": lambda urls, faults: decoded(wds.WebDataset(f"pipe:cat {urls}", shardshuffle=4).shuffle(9), faults),
    "mixed": lambda urls, faults: wds.RandomMix(
        [PIPELINES["shuffled"](urls.replace("0..3", half), faults) for half in ("0..1", "2..3")], longest=True
    ),
    "own stage": lambda urls, faults: wds.DataPipeline(
        wds.SimpleShardList(urls),
        wds.split_by_worker,
        lambda shards: wds.tariterators.tarfile_samples(shards),
        lambda samples: ((faults(int(sample["cls"])),) for sample in samples),
    ),
}


@pytest.mark.parametrize("pipeline", ["plain", "seeded"])
def test_a_death_leaves_the_batches_as_torch_gives_them(urls, tmp_path, pipeline):
    expected = rows(torch.utils.data.DataLoader(PIPELINES[pipeline](urls, Faults()), 4, num_workers=2, collate_fn=list))
    assert rows(loader_of(PIPELINES[pipeline](urls, Faults(tmp_path, once=[13, 70])))) == expected
    assert actions() == ["retried"] * 2


@pytest.mark.parametrize("death", [sigkill, thorough(segfault), thorough(hang)])
@pytest.mark.parametrize("pipeline", ["shuffled", "shuffled last", "pipe", "mixed"])
def test_an_unseeded_pipeline_loses_no_sample_and_repeats_none(urls, tmp_path, pipeline, death):
    stream = PIPELINES[pipeline](urls, Faults(tmp_path, once=[13, 70], death=death))
    assert numbers(rows(loader_of(stream, hang_timeout=1 if death is hang else None))) == ALL
    assert actions() == ["retried"] * 2


@pytest.mark.parametrize("prefix", ["", "pipe:cat "])
def test_a_resampled_epoch_keeps_its_length_and_reads_each_shard_to_its_end(urls, tmp_path, prefix):
    calls, faults = itertools.count(), Faults(tmp_path, once=[50])

    def load(number):
        faults(next(calls))
        return number

    stream = decoded(wds.WebDataset(prefix + urls, resampled=True, shardshuffle=False), load).with_epoch(100)
    assert [row[0] % 20 for row in rows(loader_of(stream, workers=1))] == [*range(20)] * 5
    assert actions() == ["retried"]


def test_webloader_is_protected_under_install(urls, tmp_path):
    job = run_program("web_loader.py", urls, tmp_path)
    assert json.loads(job.stdout) == [[n for n in ALL if n != 45], ["retried", "retried", "skipped"]], job.stderr


@pytest.mark.parametrize("fault", [segfault, unreadable])
@pytest.mark.parametrize("pipeline", ["shuffled", "shuffled last", thorough("pipe"), thorough("mixed"), "own stage"])
def test_a_bad_sample_is_named_and_stepped_over(urls, tmp_path, pipeline, fault):
    stream = PIPELINES[pipeline](urls, Faults(bad=[13, 45], fault=fault))
    assert numbers(rows(loader_of(stream, **SKIP))) == [number for number in ALL if number not in (13, 45)]
    assert names("skipped") == [f"shard='{tmp_path}/0.tar', key='k13'", f"shard='{tmp_path}/2.tar', key='k45'"]


def test_by_default_a_bad_sample_stops_the_job_with_a_verdict(urls):
    with pytest.raises(WorkerError, match=r"(?s)2\.tar', key='k45'.*--on-bad-sample skip") as raised:
        rows(rollcage.DataLoader(PIPELINES["shuffled"](urls, Faults(bad=[45], fault=segfault)), 4, num_workers=2))
    assert (raised.value.incident.verdict.cause, raised.value.incident.verdict.confidence) == ("bad-sample", "proven")


@pytest.mark.parametrize("fault", [thorough(segfault), unreadable])
def test_why_blames_the_sample_of_a_stream_that_shuffles_by_chance(urls, fault):
    loader = loader_of(PIPELINES["shuffled"](urls, Faults(bad=[45], fault=fault)))
    with pytest.raises((OSError, WorkerError)):
        rows(loader)
    verdict = rollcage.why(loader, rollcage.incidents()[0], budget=60)
    assert (verdict.cause, verdict.confidence) == ("bad-sample", "proven") and "key='k45'" in verdict.summary


def test_a_resampled_stream_pays_for_a_bad_sample_once(urls):
    source = wds.WebDataset(urls.replace("{0..3}", "0"), resampled=True, shardshuffle=False)
    found = rows(loader_of(decoded(source, Faults(bad=[13], fault=segfault)).with_epoch(60), workers=1, **SKIP))
    assert len(found) == 60 and actions() == ["retried", "skipped"]


def test_a_handler_that_stops_the_stream_still_does(urls):
    stream = wds.WebDataset(urls, shardshuffle=False).decode().to_tuple("cls")
    stream = stream.map_tuple(Faults(bad=[13], fault=unreadable), handler=wds.ignore_and_stop)
    assert numbers(rows(loader_of(stream, workers=1, **SKIP))) == ALL[:13]


def test_a_failure_in_collating_blames_no_sample(urls):
    stream = PIPELINES["plain"](urls, Faults()).batched(4, collation_fn=lambda batch: unreadable())
    with pytest.raises(OSError, match="truncated"):
        rows(loader_of(stream, **SKIP))
    assert names("raised") == [None]


def test_a_shuffled_epoch_resumes_from_a_state(urls):
    found = resumed_rows(lambda: decoded(wds.WebDataset(urls, shardshuffle=False).shuffle(9), Faults()), 7)
    assert numbers(found) == ALL


def test_a_scan_writes_a_quarantine_that_fits_another_pipeline(urls, tmp_path):
    crashes, raises = Faults(bad=[13], fault=segfault), Faults(bad=[45, 79], fault=unreadable)
    path, both = tmp_path / "bad.csv", lambda number: raises(crashes(number))
    assert len(rollcage.scan(PIPELINES["shuffled"](urls, both), out=path).findings) == 3
    found = rows(loader_of(PIPELINES["pipe"](urls, both), quarantine=path))
    assert numbers(found) == [number for number in ALL if number not in (13, 45, 79)]


@pytest.mark.parametrize(
    "url", ["pipe:curl -s -L https://host/a.tar -H 'Authorization:Bearer secret'", "https://host/a.tar?token=secret"]
)
def test_a_name_has_no_token(url):
    assert _shard_of(url) == "'https://host/a.tar'"


def test_an_unknown_version_gets_a_warning_and_is_only_replayed(urls, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(_libraries, "_version", lambda distribution: "99")
    assert numbers(rows(loader_of(PIPELINES["shuffled"](urls, Faults(tmp_path, once=[13]))))) == ALL
    assert caplog.text.count("webdataset 99 is not one that rollcage knows") == 1 and names("retried") == [None]


def test_no_rank_is_left_waiting(urls, tmp_path):
    command = [sys.executable, PROGRAMS / "stream_ranks.py", urls, tmp_path / "rendezvous"]
    options = {"stdout": subprocess.PIPE, "text": True, "env": {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}}
    with subprocess.Popen([*command, "0"], **options) as first, subprocess.Popen([*command, "1"], **options) as second:
        (good, bad) = (json.loads(rank.communicate(timeout=120)[0]) for rank in (first, second))
    assert good[:4] == [[40, 40]] * 4 and bad[:4] == [[40, 39]] * 4
    assert "the other ranks would wait" in bad[4] and "--on-bad-sample replace" in bad[4]
    assert "Connection" in good[4]


def plain(urls):
    return wds.WebDataset(urls, shardshuffle=False).decode()


def failing_on(faults):
    return lambda sample: sample | {"cls": faults(sample["cls"])}


@pytest.mark.parametrize("is_first", [True, False])
def test_a_filter_that_drops_what_it_has_seen_loses_no_good_sample(urls, tmp_path, is_first):
    seen, faults = set(), Faults(tmp_path, bad=[25], fault=unreadable, once=[50], death=unreadable)
    stages = [wds.select(lambda sample: not (sample["cls"] in seen or seen.add(sample["cls"])))]
    stages.insert(is_first, wds.map(failing_on(faults)))
    stream = plain(urls).compose(*stages).to_tuple("cls")
    found = numbers(rows(loader_of(stream, workers=1, retry_exceptions=(OSError,), **SKIP)))
    assert found == [number for number in ALL if number != 25]


def test_a_function_that_changes_the_values_inside_does_not_look_like_an_outage(urls):
    faults = Faults(bad=[25], fault=unreadable)
    stream = plain(urls).map(lambda sample: sample | {"json": {"n": sample["cls"]}}).shuffle(2)
    stream = stream.map(lambda sample: (faults(sample["cls"]), sample["json"].pop("n")))
    assert numbers(rows(loader_of(stream, workers=1, **SKIP))) == [number for number in ALL if number != 25]


def test_seeds_from_the_samples_are_right_after_a_passing_error_and_a_death(urls, tmp_path):
    passing, dying = Faults(tmp_path, once=[10], death=unreadable), Faults(tmp_path, once=[41])
    bad = Faults(bad=[20], fault=unreadable)
    stream = plain(urls).map(lambda one: (random.Random(one["cls"]).random(), bad(dying(passing(one["cls"])))))
    found = rows(loader_of(stream, workers=1, **SKIP))
    assert found == [(random.Random(number).random(), number) for number in ALL if number != 20]


def test_a_seed_for_each_sample_leaves_room_in_the_log_for_the_shuffle(urls, tmp_path):
    calls, faults = itertools.count(), Faults(tmp_path, once=[370])
    stream = wds.WebDataset(f"pipe:cat {urls}", shardshuffle=False).shuffle(9).decode()
    stream = stream.map(lambda one: (one["cls"], random.Random(one["cls"]).random(), faults(next(calls)))).repeat(5)
    assert numbers(rows(loader_of(stream, workers=1))) == sorted(ALL * 5)


def test_an_own_stage_gets_what_it_expects_of_its_input(urls):
    def first_ten(samples):
        yield from itertools.islice(samples, 10)
        samples.close()

    stream = plain(urls).compose(first_ten, list, lambda samples: iter(samples[::2])).to_tuple("cls")
    assert numbers(rows(loader_of(stream, workers=1, **SKIP))) == [0, 2, 4, 6, 8]


def test_an_own_stage_that_divides_the_samples_by_position_stops_at_a_bad_one(urls):
    faults = Faults(bad=[24], fault=segfault)

    def every_other(samples, share=0):
        for number, sample in enumerate(samples):
            if number % 2 == share:
                yield (faults(sample["cls"]),)

    with pytest.raises(WorkerError, match=r"(?s)key='k24'.*the counter `number`.*into a map\(\) after it"):
        rows(loader_of(plain(urls).compose(every_other), workers=1, **SKIP))


def test_a_pipeline_that_is_dropped_lets_go_of_its_source_at_once(urls, tmp_path):
    def noting_the_end(samples):
        try:
            yield from samples
        finally:
            (tmp_path / "closed").touch()

    class Twice(torch.utils.data.IterableDataset):
        def __iter__(self):
            gc.disable()
            source = wds.SimpleShardList(urls), noting_the_end, wds.tarfile_to_samples(), wds.decode()
            next(iter(wds.DataPipeline(*source)))
            yield (tmp_path / "closed").exists()

    assert rows(loader_of(Twice(), workers=1, **SKIP)) == [True]
