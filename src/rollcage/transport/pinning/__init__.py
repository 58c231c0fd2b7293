"""Puts batches into page-locked memory for `pin_memory=True`, in place where possible and otherwise by copy."""
