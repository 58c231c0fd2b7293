"""Saves where a `StatefulDataLoader` is in an epoch, and gets there again in another process."""
