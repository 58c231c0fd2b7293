"""Finds, by experiment, the faults of a data pipeline that give no error."""
