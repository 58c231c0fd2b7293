"""Defines the data that passes between packages, and how it is stored and worded. Nothing here imports torch."""
