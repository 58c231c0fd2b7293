"""Tests the hardware by running work that checks its own results, pinned to each CPU."""
