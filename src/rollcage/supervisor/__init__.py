"""Starts, watches and ends the child processes of a loader, a scan or an investigation."""
