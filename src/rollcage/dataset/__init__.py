"""Inspects the user's datasets, samplers and random generators."""
