"""Collects evidence from a process that is dying or stuck."""

INSPECTOR_OPTION = "rollcage_inspector"
"""Given to `python -X`, this option marks a helper process of rollcage's, which is not part of the user's job."""
