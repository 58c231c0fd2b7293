"""Moves tasks to the workers and batches back to the training process."""
