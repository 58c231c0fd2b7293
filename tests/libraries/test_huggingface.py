"""The row of Hugging Face's streams in the table of docs/libraries.md."""

import io
import json

import pytest
import torch

import rollcage
from rollcage import WorkerError
from tests.datasets import hang, segfault, sigkill, unreadable
from tests.marks import thorough
from tests.streams import Faults, Tally, actions, loader_of, names, resumed_rows, rows

pytestmark = [pytest.mark.processes, pytest.mark.last, pytest.mark.usefixtures("no_snapshots", "no_pauses")]
SKIP = {"on_bad_sample": "skip", "skip_exceptions": (OSError,)}
ALL = list(range(80))


@pytest.fixture(scope="module")
def hf():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        import datasets
        import datasets.distributed
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # Otherwise each worker that has read Parquet waits 5 s.
    return datasets


def picture(number):
    from PIL import Image

    Image.new("L", (8, 8), number).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue()[: 20 if number == 45 else None], "path": f"{number}.png"}


@pytest.fixture(scope="module")
def load(hf, tmp_path_factory):
    """Return a function that opens four files of 20 rows as a stream. Row 45 of "pictures" has a broken one."""
    folder = tmp_path_factory.mktemp("rows")
    for shard in range(4):
        ids = ALL[20 * shard : 20 * shard + 20]
        (folder / f"{shard}.json").write_text("".join(json.dumps({"id": number}) + "\n" for number in ids))
        hf.Dataset.from_dict({"id": ids}).to_parquet(folder / f"{shard}.parquet", batch_size=7)
        pictures = hf.Dataset.from_dict({"id": ids, "image": list(map(picture, ids))})
        pictures.cast_column("image", hf.Image()).to_parquet(folder / f"{shard}.pictures", batch_size=7)

    def load(kind, shards=range(4)):
        files = [str(folder / f"{shard}.{kind}") for shard in shards]
        builder = "json" if kind == "json" else "parquet"
        return hf.load_dataset(builder, data_files=files, split="train", streaming=True, cache_dir=folder / "cache")

    return load


def mapped(stream, faults):
    return stream.map(lambda row: {"twice": 2 * faults(row["id"])})


PIPELINES = {
    "json": lambda hf, load, faults: mapped(load("json"), faults),
    "parquet": lambda hf, load, faults: mapped(load("parquet"), faults),
    "filter": lambda hf, load, faults: load("json").filter(lambda row: faults(row["id"]) >= 0),
    "shuffle first": lambda hf, load, faults: mapped(load("parquet").shuffle(1, buffer_size=9), faults),
    "shuffle last": lambda hf, load, faults: mapped(load("json"), faults).shuffle(1, buffer_size=9),
    "interleaved": lambda hf, load, faults: hf.interleave_datasets(
        [mapped(load("json", half), faults) for half in ([0, 1], [2, 3])],
        stopping_strategy="all_exhausted_without_replacement",
    ),
    "shard": lambda hf, load, faults: mapped(load("json"), faults).shard(2, 0, contiguous=False),
    "node": lambda hf, load, faults: hf.distributed.split_dataset_by_node(mapped(load("json"), faults), 0, 2),
    "rows by node": lambda hf, load, faults: mapped(hf.distributed.split_dataset_by_node(load("json"), 0, 3), faults),
}


def torchs(stream):
    return rows(torch.utils.data.DataLoader(stream, 4, num_workers=2, collate_fn=list))


def ids(found):
    return sorted(int(row["id"]) for row in found)


@pytest.mark.parametrize("death", [sigkill, thorough(segfault), thorough(hang)])
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_death_leaves_the_batches_as_torch_gives_them(hf, load, tmp_path, pipeline, death):
    stream = PIPELINES[pipeline](hf, load, Faults(tmp_path, once=[55], death=death))
    found = rows(loader_of(stream, hang_timeout=2 if death is hang else None))
    assert found == torchs(PIPELINES[pipeline](hf, load, Faults())) and actions() == ["retried"]


def test_a_stream_with_no_shuffle_is_not_replayed_from_its_start(hf, load, tmp_path, monkeypatch):
    monkeypatch.setattr("rollcage.worker.serve._CHEAP_SAVE", 100)
    tally, faults = Tally(tmp_path), Faults(tmp_path, once=[75])
    found = rows(loader_of(mapped(load("parquet"), lambda number: tally() or faults(number)), workers=1))
    assert ids(found) == ALL and tally.count <= 80 + 16
    assert names("retried")[0].endswith("3.parquet', row=15, id=75")


@pytest.mark.parametrize("fault", [segfault, unreadable])
@pytest.mark.parametrize(
    "pipeline", ["json", "parquet", thorough("filter"), "shuffle first", "shuffle last", thorough("interleaved")]
)
def test_a_bad_row_is_named_and_stepped_over(hf, load, pipeline, fault):
    stream = PIPELINES[pipeline](hf, load, Faults(bad=[13, 55], fault=fault))
    assert ids(rows(loader_of(stream, **SKIP))) == [number for number in ALL if number not in (13, 55)]
    kind = "parquet" if pipeline == "parquet" else "json"
    expected = [f"0.{kind}', row=13, id=13", f"2.{kind}', row=15, id=55"]
    assert [name.rpartition("/")[2] for name in names("skipped")] == (
        ["id=13", "id=55"] if pipeline == "shuffle first" else expected
    )


@pytest.mark.parametrize("pipeline", ["parquet", "filter", "shuffle last", "shard"])
def test_a_policy_that_skips_changes_no_sound_row(hf, load, pipeline):
    stream = PIPELINES[pipeline](hf, load, Faults()).map(lambda row, at: {"at": at}, with_indices=True)
    stream = stream.map(
        lambda id, more: {"n": id + more}, input_columns="id", remove_columns="id", fn_kwargs={"more": 1}
    )
    assert rows(loader_of(stream, **SKIP)) == torchs(stream)


@pytest.mark.parametrize("form", [None, "numpy"])
def test_a_picture_that_cannot_be_decoded_is_stepped_over(load, form):
    stream = load("pictures").with_format(form)
    assert ids(rows(loader_of(stream, **SKIP))) == [number for number in ALL if number != 45]
    assert names("skipped")[0].endswith("2.pictures', row=5, id=45, image='45.png'")


def test_a_batched_map_stops_at_a_bad_row(load):
    faults = Faults(bad=[55], fault=segfault)
    stream = load("json").map(lambda batch: {"id": list(map(faults, batch["id"]))}, batched=True, batch_size=5)
    with pytest.raises(WorkerError, match="failed twice at the same place"):
        rows(loader_of(stream, **SKIP))


@pytest.mark.parametrize("pipeline", ["parquet", "shuffle first"])
def test_an_epoch_resumes_from_a_state(hf, load, pipeline):
    found = resumed_rows(lambda: PIPELINES[pipeline](hf, load, Faults()), 9)
    assert found == torchs(PIPELINES[pipeline](hf, load, Faults()))


def test_a_scan_writes_a_quarantine_that_fits_the_shuffled_stream(hf, load, tmp_path):
    crashes, raises = Faults(bad=[13], fault=segfault), Faults(bad=[55], fault=unreadable)
    path, both = tmp_path / "bad.csv", lambda number: raises(crashes(number))
    assert len(rollcage.scan(PIPELINES["parquet"](hf, load, both), out=path).findings) == 2
    found = rows(loader_of(PIPELINES["shuffle first"](hf, load, both), quarantine=path))
    assert ids(found) == [number for number in ALL if number not in (13, 55)]


BY_POSITION = {
    "add_column": lambda hf, load, stream: stream.add_column("label", ALL),
    "axis=1": lambda hf, load, stream: hf.concatenate_datasets(
        [stream, load("json").rename_column("id", "label")], axis=1
    ),
}


@pytest.mark.parametrize("fault", [segfault, unreadable])
@pytest.mark.parametrize("join", BY_POSITION)
def test_no_row_is_left_out_where_that_would_shift_the_labels(hf, load, join, fault):
    stream, found = BY_POSITION[join](hf, load, mapped(load("json"), Faults(bad=[13], fault=fault))), []
    with pytest.raises((WorkerError, OSError), match=f"(?s)id=13.*{join}.* goes by the rows' positions"):
        for batch in loader_of(stream, workers=1, **SKIP):
            found += [(row["id"], row["label"]) for row in batch]
    assert found == [(number, number) for number in range(12)]


def test_a_column_of_any_type_may_look_like_a_name(hf, tmp_path):
    columns = {"file": [{"size": 1}] * 8, "id": [[1.5]] * 8, "image": list(map(picture, range(8)))}
    hf.Dataset.from_dict(columns).cast_column("image", hf.Image()).to_parquet(path := str(tmp_path / "rows.parquet"))
    stream = hf.load_dataset("parquet", data_files=path, split="train", streaming=True, cache_dir=tmp_path)
    assert [row["file"] for row in rows(loader_of(stream, workers=1))] == columns["file"]


def test_a_filter_that_drops_what_it_has_seen_loses_no_good_row(load):
    seen, faults = set(), Faults(bad=[13], fault=unreadable)
    stream = load("json").filter(lambda row: not (faults(row["id"]) in seen or seen.add(row["id"])))
    assert ids(rows(loader_of(stream, workers=1, **SKIP))) == [number for number in ALL if number != 13]
