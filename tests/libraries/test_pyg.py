"""PyG's loaders of whole graphs and of sampled neighbours."""

import pytest

from tests.libraries.cases import check, needs

NEIGHBORS = [pytest.param(kind, marks=needs("torch_sparse")) for kind in ("neighbors", "neighbors-filtered-late")]

pytestmark = [
    pytest.mark.processes,
    pytest.mark.thorough,
    needs("torch_geometric"),
    pytest.mark.parametrize("kind", ["graphs", *NEIGHBORS]),
]


def test_the_batches_are_the_same_after_a_death_and_there_is_no_state_to_resume(kind, tmp_path):
    assert "left alone" not in check("with_pyg.py", f"survives:{kind}", folder=tmp_path)


def test_a_bad_sample_is_named_and_replaced(kind, tmp_path):
    check("with_pyg.py", f"replaces:{kind}", folder=tmp_path)
