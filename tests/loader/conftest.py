import pytest


@pytest.fixture(autouse=True)
def only_recovery(request, monkeypatch):
    """Turn off investigations, and snapshots except under forkserver. tests/diagnose and tests/capture cover them."""
    monkeypatch.setattr("rollcage.records.settings._installed", {"investigate": "never"})
    if "forkserver" not in request.node.name:
        request.getfixturevalue("no_snapshots")
