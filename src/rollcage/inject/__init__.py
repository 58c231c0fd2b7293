"""Puts rollcage into an unmodified job, through `rollcage run` or `install()`."""
