"""Describes a machine, finds what is wrong with it, and compares it with other machines."""
