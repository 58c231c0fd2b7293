import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from rollcage.dataset import odd_sample

COLOUR, GREY = torch.zeros(3, 8, 8), torch.zeros(1, 8, 8)


def found(samples, collate_fn=default_collate):
    with pytest.raises(Exception) as caught:
        collate_fn(samples)
    return odd_sample.find(samples, f"{caught.typename}: {caught.value}")


def padding(samples):
    return pad_sequence([sample["x"] for sample in samples]), torch.tensor([sample["y"] for sample in samples])


@pytest.mark.parametrize("position", [0, 2, 4])
@pytest.mark.parametrize(
    ("usual", "odd", "text"),
    [
        ((COLOUR, 1), None, "sample is None"),
        ((COLOUR, 1), (COLOUR, None), "sample[1] is None"),
        ((COLOUR, 1), (GREY, 1), "sample[0] has shape (1, 8, 8), where the others have (3, 8, 8)"),
        (np.zeros((8, 8, 3)), np.zeros((8, 8)), "sample has shape (8, 8)"),
        ({"x": [1, 2]}, {"x": [1]}, "sample['x'] has length 1"),
    ],
)
def test_odd_sample_is_found_wherever_it_stands(usual, odd, text, position):
    samples = [odd if at == position else usual for at in range(5)]
    difference = found(samples)
    assert difference.position == position
    assert text in difference.text


def test_missing_key_and_dtype_are_found():
    assert found([{"x": 1, "y": 2}, {"x": 1}, {"x": 1, "y": 2}]) == (
        1,
        "sample lacks the key 'y', which the others have",
    )
    samples = [COLOUR.byte(), COLOUR.byte(), COLOUR]
    assert "dtype torch.float32" in found(samples, lambda batch: torch.stack(batch, out=torch.empty(0).byte())).text


def test_lengths_that_are_padded_do_not_hide_the_odd_sample():
    samples = [{"x": torch.zeros(length, 80), "y": 1} for length in (5, 5, 7, 5)]
    assert found([*samples, {"x": torch.zeros(5, 80), "y": None}], padding).position == 4
    assert found([*samples, {"x": torch.zeros(6, 40), "y": 1}], padding).position == 4


@pytest.mark.parametrize(
    "samples",
    [
        [COLOUR, GREY],
        [COLOUR, GREY, GREY, COLOUR, COLOUR],
        [torch.zeros(length) for length in (1, 2, 3, 4)],
        [([0] * length, [0] * (1 + (length == 2))) for length in (1, 2, 3, 4)],
        [(torch.zeros(length), GREY if length == 2 else COLOUR) for length in (1, 2, 3, 4)],
    ],
)
def test_no_sample_is_named_where_several_differ(samples):
    assert found(samples) is None


def test_no_sample_is_named_for_a_difference_that_the_exception_is_not_about():
    samples = [{"x": torch.zeros(length), "note": None if length == 7 else "a"} for length in (5, 5, 7, 5)]
    assert found(samples, padding) is None


def test_keys_that_collate_fn_has_removed_make_no_sample_odd():
    assert found([{"y": 1}, {"y": 1}, {}, {"y": 1}], lambda batch: [sample.pop("y") for sample in batch]) is None
