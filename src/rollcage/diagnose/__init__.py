"""Runs trials to find the sample that is to blame for a failure, or the failure's cause."""
