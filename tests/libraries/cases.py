"""Runs the cases of one of the programs that compare a library with and without rollcage."""

import importlib.util
import os

import pytest

from tests.support import run_program

OFFLINE = {
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def needs(*modules):
    absent = [module for module in modules if importlib.util.find_spec(module) is None]
    return pytest.mark.skipif(bool(absent), reason=f"needs {' and '.join(absent)}")


def assert_held(job, *cases):
    assert {f"held {case}" for case in cases} <= set(job.stdout.splitlines()), job.stdout + job.stderr


def check(program, *cases, folder):
    """Run the cases, assert that they have held, and return what was logged."""
    assert_held(job := run_program(program, *cases, cwd=folder, env=os.environ | OFFLINE), *cases)
    return job.stderr
