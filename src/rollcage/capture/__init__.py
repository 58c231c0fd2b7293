"""Evidence from a process that is dying or stuck."""

INSPECTOR_OPTION = "rollcage_inspector"
"""With `python -X`, it marks a process of our own, which is no part of the job."""
