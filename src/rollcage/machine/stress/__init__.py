"""A test of the hardware: work that checks itself, pinned to each CPU."""
