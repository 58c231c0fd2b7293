"""The samplers of the transformers library."""

import pytest

from tests.libraries.cases import check, needs

pytestmark = [pytest.mark.processes, pytest.mark.thorough, needs("transformers")]


def test_a_bad_sample_is_named_and_replaced_where_the_sampler_shuffles(tmp_path):
    check("with_transformers.py", "knows_samplers", "replaces", folder=tmp_path)
