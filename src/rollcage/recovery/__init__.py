"""Decides what to do after a failure. Nothing here uses a process, a file, a clock, the log or torch."""
