"""Implements `rollcage.scan`, which loads every sample with the user's own code in isolated workers."""
