"""Implements torch's loader, and carries out what the package `recovery` decides."""
