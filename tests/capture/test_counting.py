"""Code that goes by the positions of a step's records is recognised, and other code is not."""

import runpy

import pytest

from rollcage.capture import counting

LOOP = "for x in {0}:\n        "
COUNTED = "n = -1\n    for x in {0}:\n        n += 1\n        "
NUMBERED = "for n, x in enumerate({0}):\n        "
CASES = {
    "for x, y in zip({0}, labels): yield x, y": "zip()",
    "found = map(decode, {0})\n    yield from itertools.zip_longest(labels, found)": "zip_longest()",
    "yield from map(decode, islice({0}, worker, None, workers))": "islice()",
    NUMBERED + "if n % workers != worker: continue\n        yield x": "`n`",
    NUMBERED + "if (n + worker) % workers == 0: yield x": "`n`",
    NUMBERED + "label = labels[n]\n        yield x, label": "`n`",
    COUNTED + "yield n, x": "`n`",
    LOOP + "self.at += 1\n        if self.at % workers == worker: yield x": "`self.at`",
    "return (decode(x) for n, x in enumerate({0}) if n % workers == worker)": "`n`",
    LOOP + "yield decode(x)": None,
    LOOP + "if x % workers == worker: yield x": None,
    LOOP + "yield from zip(x.frames, x.times)": None,
    NUMBERED + "if n % every == offset: print(n)\n        yield x": None,
    COUNTED + "batch[n] = x\n        if n % 8 == 0: yield batch": None,
    "found = iter({0})\n    while batch := list(islice(found, 8)): yield zip(*batch)": None,
}


def function_of(folder, body):
    (path := folder / "stream.py").write_text(f"def stage(source):\n    {body}\n")
    return runpy.run_path(path)["stage"].__code__, path.read_text().splitlines()


def agrees(found, expected):
    return found is None if expected is None else expected in found


@pytest.mark.parametrize(("body", "expected"), CASES.items())
def test_after_a_call_of_samples(tmp_path, body, expected):
    code, lines = function_of(tmp_path, body.format("rollcage.samples(source)"))
    line = next(number for number, text in enumerate(lines, 1) if "samples" in text)
    assert agrees(counting.after_samples(code, line), expected)


@pytest.mark.parametrize(("body", "expected"), CASES.items())
def test_in_a_stage(tmp_path, body, expected):
    assert agrees(counting.in_stage(function_of(tmp_path, body.format("source"))[0]), expected)


@pytest.mark.parametrize("inner", ["enumerate(source)", "zip(source, labels)"])
def test_what_is_inside_the_call_may_go_by_position(tmp_path, inner):
    code, _ = function_of(tmp_path, f"for n, x in rollcage.samples({inner}):\n        yield labels[n], x")
    assert counting.after_samples(code, 2) is None


def test_code_without_a_source_is_taken_as_it_is():
    assert counting.in_stage(eval("lambda source: zip(source, source)").__code__) is None
