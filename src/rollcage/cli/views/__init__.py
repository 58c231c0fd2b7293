"""Views of stored incidents."""
