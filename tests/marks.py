"""Marks for single cases of a parametrized test."""

import pytest


def thorough(*values):
    """Return a case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.thorough)
