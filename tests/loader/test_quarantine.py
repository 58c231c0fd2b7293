import csv
import io
import re
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

import rollcage
from rollcage import DataLoader, Policy, StatefulDataLoader, WorkerError
from rollcage.dataset.labels import entry_for
from rollcage.records import quarantine
from rollcage.records.quarantine import Entry, key_cell
from tests.datasets import Augmented, Stream
from tests.scanner.targets import Files, make_files
from tests.support import keys_in, run_job, run_rollcage

SAMPLE = Path(__file__).parents[1] / "samples" / "quarantine-v1.csv"
AWKWARD = [
    "=cmd|' /C calc'!A0",
    "@SUM(1)",
    "-2+3",
    "00123",
    "1-2",
    'a,"b";c\td',
    "new\nline",
    "é中\udce9",
    ("a", 1),
    2**70,
    -4,
]


def listing(path, dataset, keys):
    quarantine.write(path, [entry_for(dataset, key, None, "crashed") for key in keys])
    return path


def delivered(dataset, path):
    loader = DataLoader(dataset, 4, policy=Policy(quarantine=path, on_bad_sample="skip"))
    return [key for batch in loader for key in batch[1].tolist()]


@pytest.mark.processes
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("mode", "size"), [("skip", 4), ("replace", 4), ("replace", 1)])
def test_a_sample_in_quarantine_is_never_loaded_and_uses_up_no_budget(kind, workers, mode, size):
    bad = [0, 1, 2, 3, 9, 10, 23]
    policy = Policy(quarantine=bad, on_bad_sample=mode, max_bad_samples=0)
    loader = kind(Augmented(bad=bad), size, num_workers=workers, policy=policy)
    assert loader.bad_samples == bad
    for _ in range(2):
        keys = [key for batch in keys_in(loader) for key in batch]
        assert (set(keys), len(keys)) == (set(range(24)) - set(bad), 24 if mode == "replace" else 17)
    assert (rollcage.incidents(), loader.statistics().samples_left_out) == ([], 14)


@pytest.mark.processes
@pytest.mark.parametrize("workers", [0, 1])
def test_where_position_may_be_identity_it_raises(workers):
    with pytest.raises(
        WorkerError, match=r"the quarantine has sample 5\n  Stopped: this loader is not known to shuffle"
    ):
        list(DataLoader(Augmented(bad=[5]), 4, num_workers=workers, policy=Policy(quarantine=[5])))


def test_entries_reach_through_subsets_and_spare_the_validation_set(tmp_path, caplog):
    train, validation = make_files(tmp_path / "train", 8, crash=[2]), make_files(tmp_path / "val", 8)
    path = listing(tmp_path / "bad.csv", Subset(train, [5, 2]), [1])
    assert delivered(Subset(ConcatDataset([validation, train]), [2, 10, 11]), path) == [2, 3]
    assert delivered(validation, path) == list(range(8))
    assert re.search("1 entry of the quarantine not applied .* key 2 is now '.*/val/0002.clip'", caplog.text)


def test_a_changed_dataset_loses_only_samples_that_are_still_the_same(tmp_path, caplog):
    path = listing(tmp_path / "bad.csv", make_files(tmp_path / "data", 8), [1, 6])
    (tmp_path / "data" / "0003.clip").unlink()
    assert delivered(Files(tmp_path / "data"), path) == [0, 2, 3, 4, 5, 6]
    assert "key 6 is now" in caplog.text


def test_without_names_a_dataset_is_told_by_its_attributes(tmp_path, caplog):
    train, validation = Augmented(8), Augmented(8)
    train.split, validation.split = "train", "val"
    policy = Policy(quarantine=listing(tmp_path / "bad.csv", train, [3]))
    assert [DataLoader(dataset, policy=policy).bad_samples for dataset in (train, validation)] == [[3], []]
    assert "not applied" in caplog.text


def holding(**attributes):
    dataset = Augmented(8)
    vars(dataset).update(attributes)
    return dataset


@pytest.mark.parametrize(
    "table",
    [
        lambda start: [{"text": f"line {start + row}"} for row in range(8)],
        lambda start: {"tokens": [[start, row] for row in range(8)]},
        lambda start: np.arange(100, 116)[start : start + 8],
        lambda start: [("/data/all.h5", start + row) for row in range(8)],
        lambda start: [f"{'' if start else '1' * (row == 3)}{row}.jpg" for row in range(8)],
    ],
    ids=["records", "columns", "a slice of an array", "one file for all", "a name within another"],
)
def test_another_dataset_of_the_same_class_and_length_keeps_its_sample(table, tmp_path):
    policy = Policy(quarantine=listing(tmp_path / "bad.csv", holding(table=table(0)), [3]))
    assert [DataLoader(holding(table=table(start)), policy=policy).bad_samples for start in (0, 8)] == [[3], []]


def test_a_file_that_is_mapped_late_or_a_cache_that_fills_does_not_lift_the_quarantine(tmp_path):
    dataset = holding(mapped=None, cache=[None] * 8)
    path = listing(tmp_path / "bad.csv", dataset, [3])
    dataset.mapped = np.memmap(tmp_path / "data", mode="w+", shape=8)
    assert 3 not in delivered(dataset, path)
    dataset.cache[0] = torch.zeros(2)
    assert 3 not in delivered(dataset, path)


@pytest.mark.processes
def test_what_training_blames_is_exported_and_then_never_loaded(tmp_path):
    dataset = make_files(tmp_path / "data", 12, crash=[7])
    list(DataLoader(dataset, 4, shuffle=True, num_workers=1))
    assert "Wrote 1 entry" in run_rollcage("show", "--quarantine", tmp_path / "bad.csv").stdout
    code = "import sys, torch; from tests.scanner.targets import Files; "
    code += "print(len(list(torch.utils.data.DataLoader(Files(sys.argv[1])))))"
    job = run_job(
        sys.executable,
        "-c",
        code,
        tmp_path / "data",
        flags=["--quarantine", tmp_path / "bad.csv", "--on-bad-sample", "skip"],
    )
    assert (job.returncode, job.stdout) == (0, "11\n")


def through_a_spreadsheet(text, delimiter, quoting):
    rows, out = list(csv.reader(io.StringIO(text.lstrip("\ufeff")))), io.StringIO()
    assert not [cell for row in rows for cell in row if re.match(r"[=+@\t\r]|-(?!\d+$)", cell)]
    csv.writer(out, delimiter=delimiter, quoting=quoting).writerows(
        [*row, *[""] * (5 - len(row))] for row in [*rows, []]
    )
    return out.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_the_file_survives_a_spreadsheet_and_merging(delimiter, quoting, encoding, tmp_path):
    entries = [Entry("Clips of 1,200 samples #0123abcd", key_cell(key), f"path={key!r}", "crashed") for key in AWKWARD]
    quarantine.write(path := tmp_path / "bad.csv", entries)
    text = through_a_spreadsheet(path.read_text("utf-8"), delimiter, quoting)
    path.write_bytes((text + "\n  # checked by hand\n").encode(encoding) * 2)
    assert [entry[:2] for entry in quarantine.read(str(path))] == [entry[:2] for entry in entries] * 2


def rewritten(path, edit, encoding="utf-8", **dialect):
    rows = list(csv.reader(io.StringIO(path.read_text("utf-8-sig"))))
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(edit(rows))
    return path


def reordered(*columns):
    return lambda rows: [[[*row, "", "", "", ""][column] for column in columns] for row in rows]


EDITS = {
    "key first": reordered(1, 3, 0, 2),
    "reason first": reordered(3, 2, 1, 0),
    "a new first column, and no reason": reordered(4, 0, 1, 2),
    "titles": lambda rows: [["Bad clips", "March"], [], ["checked\nby hand"], ["Exported: 2024-03-01"], *rows],
    "two files with titles": lambda rows: [["One"], *rows[:3], ["Two"], *reordered(1, 0, 2)([rows[1], rows[3]])],
    "line breaks": lambda rows: [*rows[:2], *([*row[:3], 'torn\r\n# "again"\n\n7\n'] for row in rows[2:])],
    "a comment of two lines": lambda rows: [*rows[:3], ["# one\n7"], rows[3]],
    "separate accents": lambda rows: [[unicodedata.normalize("NFD", cell) for cell in row] for row in rows],
    "no-break spaces": lambda rows: [[cell.replace(" ", "\xa0") for cell in row] for row in rows],
    "a code fence": lambda rows: [["```csv"], *rows, ["```"]],
    "lost letters": lambda rows: [[cell.replace("é", "\ufffd") for cell in row] for row in rows],
}


@pytest.mark.parametrize("delimiter", ",;")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_file_marks_the_same_samples(edit, encoding, delimiter, tmp_path):
    dataset = type("Cafés", (Augmented,), {})(8)
    dataset.paths = [f"café/{index}.mp4" for index in range(8)]
    path = rewritten(listing(tmp_path / "bad.csv", dataset, [3, 5]), EDITS[edit], encoding, delimiter=delimiter)
    assert DataLoader(dataset, policy=Policy(quarantine=path)).bad_samples == [3, 5]


def test_names_with_combining_marks_are_read_as_they_were_written(tmp_path):
    dataset = type("डेटा", (Augmented,), {})(8)
    dataset.paths = [f"/cafe\u0301/{index}.mp4" for index in range(8)]
    policy = Policy(quarantine=listing(tmp_path / "bad.csv", dataset, [3]))
    assert DataLoader(dataset, policy=policy).bad_samples == [3]
    dataset.split = "another mark, so that only the path can match"
    assert DataLoader(dataset, policy=policy).bad_samples == [3]


def test_another_encoding_spoils_no_name_and_is_refused_in_a_key(tmp_path):
    dataset = holding(paths=[f"café/{index}.mp4" for index in range(8)])
    path = rewritten(listing(tmp_path / "bad.csv", dataset, [3]), list, "cp1252")
    assert DataLoader(dataset, policy=Policy(quarantine=path)).bad_samples == [3]
    dataset.paths[3] = "thé/3.mp4"
    assert DataLoader(dataset, policy=Policy(quarantine=path)).bad_samples == []
    with pytest.raises(ValueError, match="line 3: its key is not UTF-8"):
        quarantine.read(str(rewritten(listing(path, {"é": 0}, ["é"]), list, "cp1252")))


def test_a_quote_that_is_never_closed_hides_no_entry(tmp_path):
    (path := tmp_path / "bad.csv").write_text('# a 3" disk,"\nClips,1,,"torn\nClips,2,,\nClips,3,,"cut, short"\n')
    assert [entry.key for entry in quarantine.read(str(path))] == ["1", "2", "3"]


def test_a_key_that_python_cannot_parse_matches_nothing(tmp_path):
    keys = ["-" * 19_000 + "1", "(" * 5000 + ")" * 5000, "1+" * 9000 + "1"]
    (path := tmp_path / "bad.csv").write_text("".join(f"Augmented,key {key}\n" for key in keys))
    loader = DataLoader(Augmented(8), 8, policy=Policy(quarantine=path, on_bad_sample="skip"))
    assert keys_in(loader) == [list(range(8))]


@pytest.mark.parametrize("change", [r" #\w+", r" of 8 samples #\w+", None], ids=["no mark", "class", "as written"])
@pytest.mark.parametrize("folder", ["/data", "data"])
def test_each_part_of_a_concatenation_is_looked_at_only_for_its_own_entries(folder, change, tmp_path, caplog):
    class Paths(list):
        reads = 0

        def __getitem__(self, index):
            Paths.reads += 1
            return super().__getitem__(index)

    parts = [holding(paths=Paths(f"{folder}/{part}/{row}.png" for row in range(8))) for part in range(200)]
    bad = [8 * part + part % 3 for part in range(200)]
    path = listing(tmp_path / "bad.csv", dataset := ConcatDataset(parts), bad)
    path.write_text(re.sub(change or "$^", "", path.read_text()).partition("\n")[2])
    Paths.reads = 0
    assert DataLoader(dataset, policy=Policy(quarantine=path)).bad_samples == bad
    assert Paths.reads < 30 * len(parts)
    assert "not applied" not in caplog.text


def test_an_index_past_the_end_of_a_part_marks_no_sample_of_the_next(tmp_path):
    (path := tmp_path / "bad.csv").write_text("Augmented,5\n")
    assert DataLoader(ConcatDataset([Augmented(4), Augmented(8)]), policy=Policy(quarantine=path)).bad_samples == [9]


def test_keys_of_any_kind_are_matched(tmp_path):
    dataset = dict.fromkeys([*AWKWARD, "good", 123], 0)
    policy = Policy(quarantine=listing(tmp_path / "bad.csv", dataset, AWKWARD), on_bad_sample="skip")
    assert len(list(DataLoader(dataset, None, sampler=list(dataset), policy=policy))) == 2


@pytest.mark.processes
@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("3\n\nclips/0412.mp4\n", "line 3: it is no entry"),
        ("3\n4 5\n", "line 2: it is no entry"),
        ("3,4,5\n", "line 1: it is no entry"),
        ("Clips of 9 samples,1.6E+06\n", "line 1: it is no entry"),
        ("Clips of 9 samples,x\ndataset,key\n", "line 1: it is no entry"),
        ('Clips,1,,"a\nb"\nClips,x\ndataset,key\n', "line 3: it is no entry"),
        ("Title\nClips,1\ndataset,key\n", "line 1: it is no entry"),
        ('Clips,"1,000"\n', "line 1: it is no entry. Its key is '1,000'"),
        ("Clips;12.000\n", "line 1: it is no entry. Its key is '12.000'"),
        ("3\n1.000\n", "line 2: it is no entry"),
        ("Clips,,path='a.mp4'\n", "line 1: it is no entry. Its key is empty"),
        ("Clips,key 'a'\x1b\n", "line 1: its key has a line break or another control character"),
        ("index,remark\n3,torn\n", "line 1: it is no entry.* any remark after a #"),
        ("dataset,name,reason\nClips,,hung\n", "line 1: this header has no column named key"),
        ("key,dataset,key\n", "line 1: two columns are named key"),
        (",,# rollcage quarantine version 2,\n", "line 1: it has format version 2; upgrade"),
        ("# rollcage quarantine version 2\n", "line 1: it has format version 2; upgrade"),
        ("24\n", "lists index 24, which Augmented of 24 samples.* does not have"),
    ],
)
def test_any_other_line_is_an_error_with_its_number(text, complaint, tmp_path):
    (tmp_path / "bad.txt").write_text(text)
    with pytest.raises(ValueError, match=complaint):
        iter(DataLoader(Augmented(), num_workers=1, policy=Policy(quarantine=tmp_path / "bad.txt")))


@pytest.mark.processes
def test_bare_indices_work_only_where_there_is_no_doubt_whose_they_are(tmp_path):
    (path := tmp_path / "bad.txt").write_text("index\r\n3  # torn\r\n5,,\r\n7.0\r\n")
    assert DataLoader(Augmented(), policy=Policy(quarantine=path)).bad_samples == [3, 5, 7]
    assert DataLoader(Augmented(), policy=Policy(quarantine=torch.tensor([4]))).bad_samples == [4]
    assert "line 2: a bare index could mean" in run_job("true", flags=["--quarantine", path]).stderr
    with pytest.raises(ValueError, match="Give it to one loader"):
        rollcage.install(Policy(quarantine=[3]))
    with pytest.raises(ValueError, match="is iterable"):
        iter(DataLoader(Stream(), policy=Policy(quarantine=[3])))


def test_the_saved_file_of_version_1_still_marks_the_same_samples():
    dataset = Augmented(8)
    dataset.paths = [f"clips/{index}.mp4" for index in range(8)]
    assert DataLoader(dataset, policy=Policy(quarantine=SAMPLE)).bad_samples == [3, 5]
